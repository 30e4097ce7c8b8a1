//! Reads the whole archive, and finds its holes and its damage.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use astreamer::lock;
use pgbase_core::check::SegmentCheck;
use pgbase_core::{CancelToken, Context, ErrorKind, Result, workers};
use pgbase_format::{TimelineHistory, WalSegment};

use super::file::{self, Directory};
use super::origin::Origin;
use super::{WalFile, WalListing};
use crate::Repository;

/// A job reads a run of segments in order, and the one before them again. A small archive has short
/// runs, so that it too is shared among the threads.
const SHORTEST_RUN: usize = 8;
const LONGEST_RUN: usize = 32;
/// Each job holds a segment in memory.
const MEMORY: u64 = 256 << 20;

/// Something in the archive at which a recovery would stop.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum WalArchiveProblem {
    /// Segments are missing, and later WAL of their timeline is there.
    #[error("the WAL archive has a hole: {}", describe_hole(first, last))]
    #[non_exhaustive]
    Hole { first: WalSegment, last: WalSegment },
    /// A file cannot be decoded, fails a check, or does not continue the segment before it.
    #[error("{reason}")]
    #[non_exhaustive]
    Damaged { file: WalFile, reason: String },
    /// Recovery cannot get from an older timeline to this one.
    #[error("the WAL archive has segments of timeline {timeline}, but not its history file")]
    #[non_exhaustive]
    NoHistory { timeline: u32 },
    /// Without this object, a hole before its directory may pass for the archive's end.
    #[error("the empty object {object:?} is missing from the WAL archive's index")]
    #[non_exhaustive]
    NotIndexed { object: String },
}

fn describe_hole(first: &WalSegment, last: &WalSegment) -> String {
    if first == last {
        return format!("segment {first} is missing");
    }
    format!("segments {first} to {last} are missing")
}

/// What [`Repository::verify_wal`] found.
#[derive(Debug, Clone, Default)]
pub struct WalVerification {
    problems: Vec<WalArchiveProblem>,
    files: u64,
    bytes: u64,
}

impl WalVerification {
    /// What is missing, and then what is damaged.
    pub fn problems(&self) -> &[WalArchiveProblem] {
        &self.problems
    }

    /// How many files were read and found sound.
    pub fn files(&self) -> u64 {
        self.files
    }

    /// Their bytes, uncompressed.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Repository {
    /// Reads every file of the archive, and checks each record and each link between segments.
    ///
    /// Holes and damage are in the result. It fails if it cannot tell, as in an outage or with a
    /// wrong key. A file that expires meanwhile is no problem.
    pub fn verify_wal(&self, context: &Context) -> Result<WalVerification> {
        let cancel = context.cancel_token().child();
        let (listing, origin) = (self.list_wal(&cancel)?, self.wal_origin(&cancel)?);
        let reader = Reader {
            repository: self,
            origin,
            cancel: &cancel,
            damage: Mutex::default(),
            histories: Mutex::default(),
            files: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
        };
        let mut files: Vec<_> =
            listing.files().iter().chain(listing.pending()).map(|it| it.file).collect();
        files.sort();
        let fitting = MEMORY / listing.segment_size().unwrap_or_default().bytes();
        let threads = NonZeroUsize::new(fitting.min(16) as usize).unwrap_or(NonZeroUsize::MIN);
        let run = files.len().div_ceil(threads.get()).clamp(SHORTEST_RUN, LONGEST_RUN);
        let read_run = |(): &mut (), start: usize| {
            let before = start.checked_sub(1).map(|index| files[index]);
            reader.read_run(before, &files[start..files.len().min(start + run)])
        };
        workers::for_each(threads, &cancel, (0..files.len()).step_by(run), || (), read_run)?;

        let mut problems = self.find_missing(&listing, &lock(&reader.histories), &cancel)?;
        let damage = std::mem::take(&mut *lock(&reader.damage)).into_iter();
        problems.extend(damage.map(|(file, reason)| WalArchiveProblem::Damaged { file, reason }));
        let (files, bytes) = (reader.files.into_inner(), reader.bytes.into_inner());
        Ok(WalVerification { problems, files, bytes })
    }

    fn find_missing(
        &self,
        listing: &WalListing,
        histories: &BTreeMap<u32, TimelineHistory>,
        cancel: &CancelToken,
    ) -> Result<Vec<WalArchiveProblem>> {
        let (segments, mut gaps, mut problems) = (listing.segments(), listing.gaps(), Vec::new());
        let oldest: BTreeMap<_, _> = segments.keys().rev().map(|it| (it.timeline(), *it)).collect();
        for (&timeline, &first) in oldest.iter().skip(1) {
            if !self.has_wal(WalFile::History(timeline), cancel)? {
                problems.push(WalArchiveProblem::NoHistory { timeline });
            }
            let parent = histories.get(&timeline).and_then(|history| history.ancestors().last());
            let Some(parent) = parent else { continue };
            let fork = WalSegment::containing(parent.timeline, parent.end, first.size());
            let start = WalSegment::containing(timeline, parent.end, first.size());
            let mut leading_here = [Some(fork), file::previous(fork)].into_iter().flatten();
            if leading_here.any(|segment| segments.get(&segment) == Some(&true)) && start < first {
                gaps.extend(file::previous(first).map(|last| (start, last)));
            }
        }
        gaps.sort();
        problems.extend(gaps.iter().map(|&(first, last)| WalArchiveProblem::Hole { first, last }));
        let directories: BTreeSet<_> = segments.into_keys().map(Directory::of).collect();
        for directory in directories.difference(&listing.index) {
            // The listing may have passed the index before the directory was begun.
            if !self.is_indexed(*directory, cancel)? {
                let object = self.describe(&directory.index_entry());
                problems.push(WalArchiveProblem::NotIndexed { object });
            }
        }
        Ok(problems)
    }
}

struct Reader<'a> {
    repository: &'a Repository,
    origin: Option<Origin>,
    cancel: &'a CancelToken,
    damage: Mutex<BTreeMap<WalFile, String>>,
    histories: Mutex<BTreeMap<u32, TimelineHistory>>,
    files: AtomicU64,
    bytes: AtomicU64,
}

impl Reader<'_> {
    fn read_run(&self, before: Option<WalFile>, run: &[WalFile]) -> Result<()> {
        let mut chain = None;
        if let (Some(WalFile::Segment(before)), WalFile::Segment(first)) = (before, run[0])
            && file::next(before) == first
        {
            self.read(WalFile::Segment(before), &mut chain)?;
        }
        for &file in run {
            if let Some(length) = self.read(file, &mut chain)? {
                self.files.fetch_add(1, Ordering::Relaxed);
                self.bytes.fetch_add(length, Ordering::Relaxed);
            }
        }
        Ok(())
    }

    /// Gives the length of a sound file. `chain` is the check of the segment that may come next.
    fn read(
        &self,
        file: WalFile,
        chain: &mut Option<(WalSegment, SegmentCheck)>,
    ) -> Result<Option<u64>> {
        let expected = chain.take();
        let damaged = |reason: String| {
            lock(&self.damage).insert(file, reason);
            Ok(None)
        };
        let bytes = match self.repository.read_wal_of(self.origin, file, self.cancel) {
            Ok(Some(bytes)) => bytes,
            Ok(None) => return Ok(None),
            Err(error) if error.kind() == ErrorKind::Corrupt => return damaged(error.to_string()),
            Err(error) => return Err(error),
        };
        match file {
            WalFile::History(timeline) => match TimelineHistory::parse(timeline, &bytes) {
                Ok(history) => drop(lock(&self.histories).insert(timeline, history)),
                Err(cause) => return damaged(format!("{file} is damaged: {cause}")),
            },
            WalFile::Segment(segment) | WalFile::Snapshot { segment, .. } => {
                let mut check = match expected {
                    Some((next, check)) if file == WalFile::Segment(next) => check,
                    _ => SegmentCheck::new(segment, None),
                };
                check.feed(&bytes);
                if let Some(fault) = check.fault() {
                    return damaged(format!("the archived {file} cannot be replayed: {fault}"));
                }
                *chain = check.is_whole().then(|| (file::next(segment), check.into_next()));
            }
            WalFile::Partial(_) | WalFile::BackupHistory { .. } => {}
        }
        Ok(Some(bytes.len() as u64))
    }
}
