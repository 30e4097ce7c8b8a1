//! All that the archive holds, as values.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use pgbase_core::{CancelToken, Result};
use pgbase_format::{WalSegment, WalSegmentSize};

use super::batch::{Batch, MAX_SEGMENTS};
use super::file::{self, Directory};
use super::{WAL, WalFile};
use crate::Repository;

/// A file in a [`WalListing`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArchivedFile {
    /// Which file it is.
    pub file: WalFile,
    /// The room that it takes.
    pub stored_size: u64,
    /// When it was stored, by the storage's clock.
    pub modified: Timestamp,
}

impl ArchivedFile {
    /// Describes a file.
    pub fn new(file: WalFile, stored_size: u64, modified: Timestamp) -> Self {
        Self { file, stored_size, modified }
    }
}

/// The files of an archive, from [`Repository::list_wal`].
#[derive(Debug, Clone, Default)]
pub struct WalListing {
    files: Vec<ArchivedFile>,
    pending: Vec<ArchivedFile>,
    pub(super) index: BTreeSet<Directory>,
    pub(super) batches: Vec<Batch>,
}

impl WalListing {
    /// A listing of these files.
    pub fn new(mut files: Vec<ArchivedFile>) -> Self {
        files.sort_by_key(|it| it.file);
        Self { files, ..Self::default() }
    }

    /// The size of the archive's segments, if it has any.
    pub fn segment_size(&self) -> Option<WalSegmentSize> {
        self.files.iter().chain(&self.pending).find_map(|it| Some(it.file.segment()?.size()))
    }

    /// The files, sorted by kind and then by name.
    pub fn files(&self) -> &[ArchivedFile] {
        &self.files
    }

    /// The files beyond a segment that is still on its way, or was when its server died. The archive
    /// ends before that segment, and has no hole there. They are not among the [`files`](Self::files).
    pub fn pending(&self) -> &[ArchivedFile] {
        &self.pending
    }

    /// The segments of which it has any WAL, each with whether it has all.
    pub(super) fn segments(&self) -> BTreeMap<WalSegment, bool> {
        let mut segments = BTreeMap::new();
        for ArchivedFile { file, .. } in &self.files {
            if let Some(segment) = file.wal() {
                *segments.entry(segment).or_default() |= matches!(file, WalFile::Segment(_));
            }
        }
        segments
    }

    /// The first and the last segment of each run that is not whole, between WAL of one timeline.
    pub(crate) fn gaps(&self) -> Vec<(WalSegment, WalSegment)> {
        let segments: Vec<_> = self.segments().into_iter().collect();
        let mut gaps = Vec::<(WalSegment, WalSegment)>::new();
        for (&(segment, is_whole), &(later, _)) in segments.iter().zip(segments.iter().skip(1)) {
            let first = if is_whole { file::next(segment) } else { segment };
            let last = file::previous(later).filter(|_| later.timeline() == segment.timeline());
            match (last.filter(|last| first <= *last), gaps.last_mut()) {
                (Some(last), Some(gap)) if file::next(gap.1) == first => gap.1 = last,
                (Some(last), _) => gaps.push((first, last)),
                (None, _) => {}
            }
        }
        gaps
    }

    /// The last segment of each timeline of which it has any WAL.
    pub(super) fn newest(&self) -> BTreeMap<u32, WalSegment> {
        self.segments().into_keys().map(|segment| (segment.timeline(), segment)).collect()
    }

    fn set_aside_after(&mut self, missing: WalSegment) {
        let is_beyond = |it: &mut ArchivedFile| {
            it.file.wal().is_some_and(|it| it.timeline() == missing.timeline() && it > missing)
        };
        self.pending.extend(self.files.extract_if(.., is_beyond));
    }
}

impl Repository {
    /// Lists the archive. It needs no key, and fails if it cannot see all of it. WAL that arrives
    /// meanwhile may be left out, but never shows as a gap.
    pub fn list_wal(&self, cancel: &CancelToken) -> Result<WalListing> {
        let origin = self.wal_origin(cancel)?;
        let size = origin.map(|origin| origin.segment_size);
        let (mut files, mut index) = (Vec::new(), BTreeSet::new());
        for entry in self.storage().list(WAL, cancel)? {
            let entry = entry?;
            index.extend(Directory::of_index_entry(&entry.name));
            let file = self.wal_file(&entry.name, size.unwrap_or_default());
            if let Some(file) = file.filter(|file| size.is_some() || file.segment().is_none()) {
                let modified = Timestamp::try_from(entry.modified).unwrap_or(Timestamp::MAX);
                files.push(ArchivedFile::new(file, entry.stored_size, modified));
            }
        }
        let mut listing = WalListing { index, ..WalListing::new(files) };
        let Some(size) = size else { return Ok(listing) };

        // In this order: a batch whose marker is gone by now has stored all its segments.
        listing.batches = self.unfinished_batches(size, cancel)?;
        let newest = listing.newest();
        for (missing, _) in listing.gaps() {
            let Some(&newest) = newest.get(&missing.timeline()) else { continue };
            let distance = newest.start().0.saturating_sub(missing.start().0) / size.bytes();
            let is_recent = distance < 16 * MAX_SEGMENTS;
            if listing.batches.iter().any(|batch| batch.excuses(missing, newest))
                || (is_recent && self.has_wal(WalFile::Segment(missing), cancel)?)
            {
                listing.set_aside_after(missing);
            }
        }
        Ok(listing)
    }

    /// Whether the archive has `file`. This takes one request, and no key.
    pub fn has_wal(&self, file: WalFile, cancel: &CancelToken) -> Result<bool> {
        Ok(super::open(self.storage(), &self.wal_object(file), 0, cancel)?.is_some())
    }
}

#[cfg(test)]
mod tests {
    use pgbase_format::Lsn;

    use super::*;

    fn segment(timeline: u32, number: u64) -> WalSegment {
        WalSegment::containing(timeline, Lsn(number << 24), WalSegmentSize::default())
    }

    #[test]
    fn a_gap_lies_between_wal_of_one_timeline_and_a_partial_file_does_not_fill_it() {
        let whole = [(1, 1), (1, 2), (1, 7), (1, 255), (1, 256), (2, 300), (2, 301)];
        let partial = [(1, 2), (1, 4), (1, 257), (2, 303)];
        let files = (whole.map(|it| WalFile::Segment(segment(it.0, it.1))).into_iter())
            .chain(partial.map(|it| WalFile::Partial(segment(it.0, it.1))))
            .chain([WalFile::BackupHistory { segment: segment(2, 400), offset: 40 }]);
        let listing =
            WalListing::new(files.map(|it| ArchivedFile::new(it, 0, Timestamp::MAX)).collect());
        let expected = [(1, 3, 6), (1, 8, 254), (2, 302, 302)];
        assert_eq!(listing.gaps(), expected.map(|it| (segment(it.0, it.1), segment(it.0, it.2))));
    }
}
