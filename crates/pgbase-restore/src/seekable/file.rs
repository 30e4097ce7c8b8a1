//! One file of a backup that is kept in frames.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use pgbase_core::Result;
use pgbase_core::names::as_path;

use super::deferred::Deferred;
use super::fetcher::{Decoded, Fetch};
use super::prefetch::LEAD_BYTES;
use super::runs::Run;
use super::{Frame, FramedBackup, Piece, Prefetch};
use crate::failure::mark_damage;
use crate::members::IndexedFile;
use crate::{CombineError, lock};

/// Small enough to stay in the CPU's cache on its way through the stages.
const STEP: u64 = 256 << 10;

pub(crate) struct FramedFile {
    pub(super) backup: Arc<FramedBackup>,
    pub entry: IndexedFile,
    pub pieces: Vec<Piece>,
    /// Where each piece ends in the file.
    ends: Vec<u64>,
    /// The piece that was read last, and those that have been asked for ahead of it.
    requests: Mutex<BTreeMap<usize, Request>>,
}

/// The two ways to the bytes of one piece.
#[derive(Clone)]
pub(super) struct Request {
    pub frame: Fetch,
    /// The piece as an existing file has it, if that matches the digest.
    pub existing: Option<Arc<Deferred<Option<Decoded>>>>,
}

impl Request {
    /// Waits for the comparison, if there is one.
    pub fn reused(&self) -> Result<Option<&Decoded>> {
        self.existing.as_ref().map_or(Ok(None), |existing| existing.get().map(Option::as_ref))
    }
}

impl FramedFile {
    pub(super) fn open(
        backup: &Arc<FramedBackup>,
        path: &[u8],
        entry: IndexedFile,
    ) -> Result<Arc<Self>> {
        let pieces = backup.layout.pieces(entry.place).map_err(mark_damage)?;
        let fits = |piece: &Piece| {
            let end = u64::from(piece.offset) + u64::from(piece.len);
            piece.len > 0 && end <= piece.frame.size.into() && piece.frame.size <= Frame::MAX_SIZE
        };
        let (mut ends, mut size) = (Vec::with_capacity(pieces.len()), 0);
        for piece in &pieces {
            size += u64::from(piece.len);
            ends.push(size);
        }
        if size != entry.size || !pieces.iter().all(fits) {
            let path = Path::new(&backup.layout.location()).join(as_path(path));
            let problem = "its pieces do not fit its size, their frames or the limit on a frame";
            return Err(mark_damage(CombineError::invalid(path, problem)));
        }
        let (backup, requests) = (Arc::clone(backup), Mutex::default());
        Ok(Arc::new(Self { backup, entry, pieces, ends, requests }))
    }

    pub fn is_in(&self, backup: &Arc<FramedBackup>) -> bool {
        Arc::ptr_eq(&self.backup, backup)
    }

    /// The index of the piece that holds the byte at `offset`.
    pub fn piece_at(&self, offset: u64) -> usize {
        self.ends.partition_point(|&end| end <= offset)
    }

    pub fn range_of(&self, index: usize) -> Range<u64> {
        self.ends[index] - u64::from(self.pieces[index].len)..self.ends[index]
    }

    /// Whether all of some piece lies within `range`.
    pub fn has_piece_within(&self, range: Range<u64>) -> bool {
        let first = self.piece_at(range.start);
        let mut candidates = (first..self.pieces.len()).take(2).map(|index| self.range_of(index));
        candidates.any(|piece| range.start <= piece.start && piece.end <= range.end)
    }

    /// Whether a piece's frame may be wanted by another reader: for another file in it, or for the
    /// header of an incremental file, which its visibility map consults.
    pub fn is_shared(&self, index: usize) -> bool {
        index == 0 || self.pieces[index].len < self.pieces[index].frame.size
    }

    /// The size of its frames after the first, if it is so short that a wait for them would count.
    pub(super) fn lead_bytes(&self) -> u64 {
        let further = self.pieces.iter().skip(1).map(|piece| u64::from(piece.frame.size)).sum();
        if further <= LEAD_BYTES { further } else { 0 }
    }

    pub(super) fn fetch(&self, index: usize) -> Fetch {
        self.backup.fetcher.fetch(&self.backup, self.pieces[index].frame, self.is_shared(index))
    }

    /// Starts getting a piece in the background: from the `ranges` of an existing file if those
    /// match, and otherwise, if it `fetches`, from its frame.
    pub(super) fn request(
        &self,
        index: usize,
        existing: Option<(Arc<File>, Vec<Range<u64>>)>,
        run: Option<Run>,
        fetches: bool,
    ) -> Request {
        if let Some(request) = lock(&self.requests).get(&index) {
            // The end of a header lies in it.
            return request.clone();
        }
        let (fetcher, queue) = (&self.backup.fetcher, &self.backup.fetcher.queue);
        let frame = match run {
            Some(run) => fetcher.fetch_from(&self.backup, self.pieces[index].frame, run),
            None => self.fetch(index),
        };
        let needed = fetches.then(|| Arc::clone(&frame));
        let existing = existing.map(|(file, ranges)| self.compare(index, file, ranges, needed));
        match &existing {
            Some(existing) => existing.submit(queue),
            None if fetches => frame.submit(queue),
            None => {}
        }
        let request = Request { frame, existing };
        if fetches {
            lock(&self.requests).insert(index, request.clone());
        }
        request
    }

    fn compare(
        &self,
        index: usize,
        file: Arc<File>,
        ranges: Vec<Range<u64>>,
        otherwise: Option<Fetch>,
    ) -> Arc<Deferred<Option<Decoded>>> {
        let FramedBackup { layout, fetcher, cancel, .. } = &*self.backup;
        let (layout, cancel) = (Arc::clone(layout), cancel.clone());
        let (buffers, queue) = (Arc::clone(&fetcher.buffers), fetcher.queue.clone());
        let (member, len) = (self.entry.place, self.pieces[index].len);
        Deferred::new(len, move || {
            cancel.check()?;
            let (mut buffer, mut filled) = (buffers.take(len as usize)?, 0);
            // A file that is short or unreadable just does not have the piece.
            let is_read = ranges.iter().all(|range| {
                let part = &mut buffer.bytes_mut()[filled..][..(range.end - range.start) as usize];
                filled += part.len();
                file.read_exact_at(part, range.start).is_ok()
            });
            if is_read && layout.matches(member, index, buffer.bytes()) {
                return Ok(Some(Decoded::InMemory(buffer)));
            }
            otherwise.iter().for_each(|frame| frame.submit(&queue));
            Ok(None)
        })
    }

    /// Shows `range` of the file, in one part for each piece, and lets go of the pieces before.
    fn show(&self, range: Range<u64>, mut show: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut offset = range.start;
        while offset < range.end {
            let index = self.piece_at(offset);
            let mut requests = lock(&self.requests);
            while requests.first_key_value().is_some_and(|(first, _)| *first < index) {
                requests.pop_first();
            }
            let new = || Request { frame: self.fetch(index), existing: None };
            let request = requests.entry(index).or_insert_with(new).clone();
            drop(requests);
            let (decoded, start) = match request.reused()? {
                Some(piece) => (piece, 0),
                None => (request.frame.get()?, self.pieces[index].offset as usize),
            };
            let piece = self.range_of(index);
            let len = piece.end.min(range.end) - offset;
            decoded.show((start + (offset - piece.start) as usize, len as usize), &mut show)?;
            offset += len;
        }
        Ok(())
    }

    /// Fills `buffer` from `offset`. The range lies within the file.
    pub fn read(&self, offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        self.show(offset..offset + buffer.len() as u64, |bytes| {
            buffer
                .split_off_mut(..bytes.len())
                .into_iter()
                .for_each(|it| it.copy_from_slice(bytes));
            Ok(())
        })
    }

    /// Gives `consume` the whole file, of which `prefetch` is.
    pub fn read_all(
        &self,
        mut prefetch: Prefetch,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        for start in (0..self.entry.size).step_by(STEP as usize) {
            let end = self.entry.size.min(start + STEP);
            self.backup.cancel.check()?;
            prefetch.reach(end)?;
            self.show(start..end, &mut consume)?;
        }
        Ok(())
    }
}
