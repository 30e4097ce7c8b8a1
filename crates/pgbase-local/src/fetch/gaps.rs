//! Fills a batch's buffer: from what the target already has, where digests show that to be right,
//! and the gaps from the cluster.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use pgbase_core::{Error, Result};

use super::batch::Part;
use crate::copy::PIECE_SIZE;
use crate::data_dir::DataDir;
use crate::files::{FileRange, RangeDigests, RangeRead};
use crate::read;

/// Opens what the target has at a member's path.
pub(super) type Existing<'a> = &'a (dyn Fn(&Path) -> Result<Option<File>> + Sync);

/// What is known of one part.
pub(super) struct Contents {
    /// How much of the range the file has; `None` if it is gone.
    pub length: Option<usize>,
    /// What has to be fetched, counted from the part's start.
    pub gaps: Vec<Range<usize>>,
}

impl Contents {
    fn unknown(part: &Part<'_>) -> Self {
        let length = part.place.len();
        Self { length: Some(length), gaps: Vec::from_iter((length > 0).then_some(0..length)) }
    }

    /// `ours` is of the bytes in the part's place.
    fn compared(part: &Part<'_>, ours: &RangeDigests, theirs: &RangeDigests) -> Self {
        if part.file.is_snapshot && ours != theirs {
            return Self::unknown(part);
        }
        let mut gaps = Vec::<Range<usize>>::new();
        for (index, digest) in theirs.pieces.iter().enumerate() {
            let piece = index * PIECE_SIZE..theirs.length.min((index + 1) * PIECE_SIZE);
            match gaps.last_mut() {
                _ if ours.pieces.get(index) == Some(digest) => {}
                Some(gap) if gap.end == piece.start => gap.end = piece.end,
                _ => gaps.push(piece),
            }
        }
        Self { length: Some(theirs.length), gaps }
    }

    /// How many bytes of the first `size` have to be fetched.
    pub fn missing_of(&self, size: usize) -> u64 {
        self.gaps.iter().map(|gap| (gap.end.min(size) - gap.start.min(size)) as u64).sum()
    }
}

/// Reads into `buffer` what the target has of `parts`, and finds what differs on the cluster.
pub(super) fn find(
    data_dir: &DataDir,
    existing: Option<Existing<'_>>,
    parts: &[Part<'_>],
    buffer: &mut [u8],
) -> Result<Vec<Contents>> {
    let mut contents: Vec<_> = parts.iter().map(Contents::unknown).collect();
    let Some(existing) = existing else { return Ok(contents) };
    let (mut held, mut file) = (Vec::new(), None);
    for (index, part) in parts.iter().enumerate() {
        let name = part.file.member.as_path();
        if index == 0 || part.is_first {
            let goes_on = |last: &Part<'_>| !last.is_last && Arc::ptr_eq(&last.file, &part.file);
            let is_shared = !part.is_first || parts.last().is_some_and(goes_on);
            file = open(existing, part, is_shared)?;
        }
        let Some(file) = &file else { continue };
        let bytes = &mut buffer[part.place.clone()];
        let length = read::fill(bytes, part.offset, |bytes, at| file.read_at(bytes, at));
        let length = length.map_err(|cause| Error::file("read", name, cause))?;
        if length > 0 {
            held.push((index, part, RangeDigests::of(&bytes[..length], PIECE_SIZE)));
        }
    }

    let ranges = held.iter().map(|(_, part, _)| FileRange {
        path: part.file.path,
        offset: part.offset,
        length: part.place.len(),
    });
    let theirs = data_dir.digest(&Vec::from_iter(ranges), PIECE_SIZE)?;
    for ((index, part, ours), theirs) in held.into_iter().zip(theirs) {
        contents[index] = match theirs {
            Some(theirs) => Contents::compared(part, &ours, &theirs),
            None => Contents { length: None, gaps: Vec::new() },
        };
        buffer[part.place.clone()][contents[index].length.unwrap_or(0)..].fill(0);
    }
    Ok(contents)
}

/// The target may replace a file once its member has begun, so batches that share a file use the one
/// that was opened first. Others are not kept open, since a batch can have hundreds.
fn open(existing: Existing<'_>, part: &Part<'_>, is_shared: bool) -> Result<Option<Arc<File>>> {
    if !part.file.header.is_empty() || part.place.is_empty() {
        return Ok(None);
    }
    if let Some(opened) = part.file.existing.get() {
        return Ok(opened.clone());
    }
    let opened = existing(part.file.member.as_path())?.map(Arc::new);
    Ok(if is_shared { part.file.existing.get_or_init(|| opened).clone() } else { opened })
}

/// Fetches the gaps into `buffer`, and returns how many bytes came.
pub(super) fn fill(
    data_dir: &DataDir,
    parts: &[Part<'_>],
    contents: &mut [Contents],
    mut buffer: &mut [u8],
) -> Result<usize> {
    let (mut ranges, mut passed) = (Vec::new(), 0);
    for (part, contents) in parts.iter().zip(&*contents) {
        for gap in &contents.gaps {
            let bytes;
            (bytes, buffer) =
                buffer[part.place.start + gap.start - passed..].split_at_mut(gap.len());
            passed = part.place.start + gap.end;
            let (path, offset) = (part.file.path, part.offset + gap.start as u64);
            ranges.push(RangeRead { path, offset, buffer: bytes });
        }
    }
    let lengths = data_dir.read(&mut ranges)?;
    let mut rest = &lengths[..];
    for (part, contents) in parts.iter().zip(contents) {
        let own;
        (own, rest) = rest.split_at(contents.gaps.len());
        // Where pieces were kept, a file that has shrunk since is padded instead.
        if let ([gap], &[length]) = (&contents.gaps[..], own)
            && gap.len() == part.place.len()
        {
            contents.length = length;
        }
    }
    Ok(lengths.into_iter().flatten().sum())
}
