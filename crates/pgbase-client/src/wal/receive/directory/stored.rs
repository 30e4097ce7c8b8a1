//! A segment's file as it was found, and which of its bytes may have been acknowledged.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use astreamer::Collect;
use pgbase_core::check::SegmentCheck;
use pgbase_core::{CancelToken, Error, Result};
use pgbase_format::{Lsn, WalSegment};

use super::claim::{CODECS, SegmentFile, WalDirectory};

/// No record is this short, so a search in such steps misses none.
const SEARCH_STEP: usize = 16;

/// A name says little: a partial file may have been copied to its final name, and a crash may have
/// torn either. Records that pass their CRCs are what must not change.
pub(super) struct StoredFile {
    pub name: SegmentFile,
    pub path: PathBuf,
    /// As far as they can be read.
    pub bytes: Vec<u8>,
    /// Whether it has its final name and its full size, and is sound to its end.
    pub is_complete: bool,
    /// Where its last sound record ends, or zero.
    pub sound_end: usize,
    /// Its length without the zeros at its end.
    pub unpadded: usize,
    check: SegmentCheck,
}

impl StoredFile {
    /// Every file that `segment` has, the one with the most WAL first.
    pub fn all(directory: &WalDirectory, segment: WalSegment) -> Result<Vec<Self>> {
        let mut files = Vec::new();
        for is_whole in [false, true] {
            for codec in CODECS {
                let name = SegmentFile { segment, codec, is_whole };
                let path = directory.join(name);
                if path.try_exists().map_err(|cause| Error::file("examine", &path, cause))? {
                    files.push(Self::read(name, path)?);
                }
            }
        }
        files.sort_by_key(|it| std::cmp::Reverse((it.is_complete, it.sound_end, it.unpadded)));
        Ok(files)
    }

    fn read(name: SegmentFile, path: PathBuf) -> Result<Self> {
        let segment = name.segment;
        let (bytes, has_full_size) = decode(&path, name)?;
        let mut check = SegmentCheck::new(segment, None);
        check.feed(&bytes);
        let is_complete = name.is_whole && has_full_size && check.is_whole();
        let unpadded = bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1);
        let mut file = Self { name, path, bytes, is_complete, sound_end: 0, unpadded, check };
        file.sound_end =
            if is_complete { file.check.sound_length() as usize } else { file.find_sound_end() };
        Ok(file)
    }

    /// There may be sound records beyond a damaged one, and the last may end in zeros.
    fn find_sound_end(&self) -> usize {
        let mut offsets = (0..self.unpadded).rev().step_by(SEARCH_STEP);
        let Some(mut sound) = offsets.find(|offset| self.is_in_sound_record(*offset)) else {
            return 0;
        };
        let mut beyond = self.bytes.len();
        while sound + 1 < beyond {
            let middle = sound.midpoint(beyond);
            if self.is_in_sound_record(middle) {
                sound = middle;
            } else {
                beyond = middle;
            }
        }
        beyond
    }

    fn is_in_sound_record(&self, offset: usize) -> bool {
        self.check.is_in_sound_record(offset as u64)
    }

    pub fn lsn_at(&self, offset: usize) -> Lsn {
        Lsn(self.name.segment.start().0 + offset as u64)
    }

    /// How far it holds anything, sound or not.
    pub fn extent(&self) -> usize {
        if self.is_complete { self.bytes.len() } else { self.sound_end.max(self.unpadded) }
    }

    /// The first sound byte that writing `new` at `offset` would change.
    pub fn first_conflict(&self, offset: usize, new: &[u8]) -> Option<Lsn> {
        let old = self.bytes.get(offset..self.sound_end)?;
        let mut changed = (offset..).zip(old.iter().zip(new)).filter(|(_, (old, new))| old != new);
        // A complete file may begin with the rest of a record, which cannot be checked alone.
        let conflict = changed.find(|(offset, (old, _))| {
            (self.is_complete && **old != 0) || self.is_in_sound_record(*offset)
        });
        conflict.map(|(offset, _)| self.lsn_at(offset))
    }

    /// The cluster that the first page names, if the page starts with such a header.
    pub fn system_identifier(&self) -> Option<u64> {
        self.check.system_identifier()
    }
}

/// Reads no more than a segment, and keeps what comes before any damage. Also says whether that is
/// a whole segment, and all that the file holds.
fn decode(path: &Path, name: SegmentFile) -> Result<(Vec<u8>, bool)> {
    let size = name.segment.size().bytes() as usize;
    let file = File::open(path).map_err(|cause| Error::file("open", path, cause))?;
    let Some(codec) = name.codec else {
        let mut bytes = Vec::with_capacity(size + 1);
        let read = file.take(size as u64 + 1).read_to_end(&mut bytes);
        let has_full_size = read.map_err(|cause| Error::file("read", path, cause))? == size;
        bytes.truncate(size);
        return Ok((bytes, has_full_size));
    };
    let (sink, collected) = Collect::new(size);
    let mut chain = astreamer::decompress(codec, Box::new(sink))?;
    let outcome = astreamer::pump(file, &mut *chain, &CancelToken::new());
    let outcome = outcome.and_then(|_| chain.finish());
    if let Err(Error::Io { cause, .. }) = outcome {
        return Err(Error::file("read", path, cause));
    }
    let bytes = collected.take();
    let has_full_size = outcome.is_ok() && bytes.len() == size;
    Ok((bytes, has_full_size))
}
