//! Finds the segments that a backup needs, and has their records checked.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pgbase_core::{CancelToken, Error, Result};
use pgbase_format::{
    ControlFile, WalCheck, WalFaultKind, WalHazard, WalRange, WalSegment, WalSegmentSize,
};

use super::audit::Audit;
use super::contents::Buffer;
use super::{Problem, outage};
use crate::stored::open_regular;

/// A directory of whole, uncompressed segments.
#[derive(Clone, Copy)]
pub(crate) enum WalDirectory<'a> {
    /// The backup's `pg_wal`. A restored server replays all of it, even past the backup's end.
    Own(&'a Path),
    /// One that the user named, such as a WAL archive. What follows the backup is not its concern.
    Elsewhere(&'a Path),
}

impl<'a> WalDirectory<'a> {
    fn path(self) -> &'a Path {
        let (Self::Own(path) | Self::Elsewhere(path)) = self;
        path
    }
}

/// Whether a backup can be restored with the WAL in a directory.
#[derive(Debug)]
pub(crate) enum WalVerdict {
    Sound,
    /// There is no segment at all, or no `pg_wal`. The problem is the first thing missed.
    Absent(Problem),
    /// Every problem, oldest first. There is at least one.
    Faulty(Vec<Problem>),
}

/// What must be known of a cluster before its WAL can be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct WalOrigin {
    pub segment_size: WalSegmentSize,
    pub system_identifier: Option<u64>,
}

impl From<&ControlFile> for WalOrigin {
    fn from(control: &ControlFile) -> Self {
        Self {
            segment_size: control.wal_segment_size(),
            system_identifier: Some(control.system_identifier()),
        }
    }
}

impl WalOrigin {
    /// As the control file says. Without one, the manifest and a segment's size must do.
    pub(super) fn of(audit: &Audit, size_of_a_segment: impl FnOnce() -> Option<u64>) -> Self {
        match audit.control_file() {
            Some(control) => control.into(),
            None => Self {
                segment_size: size_of_a_segment()
                    .and_then(|bytes| WalSegmentSize::new(bytes).ok())
                    .unwrap_or_default(),
                system_identifier: audit.manifest.system_identifier(),
            },
        }
    }
}

/// Checks that `directory` has the WAL for a manifest's `ranges`, and that recovery can replay it.
///
/// Fails only if it is cancelled or the WAL cannot be read.
///
/// The records form one chain, so this takes one thread. Run it as one job beside others.
pub(crate) fn check_directory(
    directory: WalDirectory<'_>,
    ranges: &[WalRange],
    origin: WalOrigin,
    cancel: &CancelToken,
) -> Result<WalVerdict> {
    let is_own = matches!(directory, WalDirectory::Own(_));
    let (directory, need) = (directory.path(), Need { ranges: ranges.to_vec(), origin, is_own });
    let (segments, has_any) = match list(directory, &need) {
        Ok(listing) => listing,
        Err(cause) if !is_own => return Err(Error::file("read directory", directory, cause)),
        Err(cause) => {
            // A link that leads nowhere stands for WAL that the backup once had.
            let is_absent = cause.kind() == ErrorKind::NotFound && !directory.is_symlink();
            let problem = outage::dead_end(directory, directory, cause)?;
            if is_absent {
                return Ok(WalVerdict::Absent(problem));
            }
            return Ok(WalVerdict::Faulty(vec![problem]));
        }
    };
    let (mut replay, mut buffer) = (Replay::new(need), Buffer::new());
    for segment in segments {
        let path = directory.join(segment.to_string());
        let outcome = open_regular(&path).and_then(|file| {
            let length = file.metadata().map_err(|cause| Error::io("examine", cause))?.len();
            replay.read(segment, (&file, 0..length), &mut buffer, cancel)
        });
        if let Err(error) = outcome {
            let reason = outage::damage(&path, error)?;
            replay.unusable.insert(segment, Problem::Unreadable { path, reason });
        }
    }
    let mut problems = replay.conclude();
    Ok(if problems.is_empty() {
        WalVerdict::Sound
    } else if has_any {
        WalVerdict::Faulty(problems)
    } else {
        WalVerdict::Absent(problems.swap_remove(0))
    })
}

/// The segments to read, and whether there is any segment at all.
fn list(directory: &Path, need: &Need) -> io::Result<(BTreeSet<WalSegment>, bool)> {
    let (mut segments, mut has_any) = (BTreeSet::new(), false);
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        has_any |= is_segment_name(name.as_bytes());
        segments.extend(need.segment(name.as_bytes()));
    }
    Ok((segments, has_any))
}

/// Reports what [`check_directory`] finds.
pub(super) fn audit_directory(audit: &Audit, directory: WalDirectory<'_>) -> Result<()> {
    let origin = WalOrigin::of(audit, || {
        let mut entries = fs::read_dir(directory.path()).ok()?.flatten();
        let segment = entries.find(|entry| is_segment_name(entry.file_name().as_bytes()))?;
        Some(fs::metadata(segment.path()).ok()?.len())
    });
    match check_directory(directory, audit.manifest.wal_ranges(), origin, audit.cancel_token())? {
        WalVerdict::Sound => Ok(()),
        WalVerdict::Absent(problem) => audit.report(problem),
        WalVerdict::Faulty(problems) => problems.into_iter().try_for_each(|it| audit.report(it)),
    }
}

pub(super) fn is_segment_name(name: &[u8]) -> bool {
    name.len() == 24 && name.iter().all(u8::is_ascii_hexdigit)
}

/// Which WAL is to be checked.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Need {
    /// As the manifest lists them, newest first.
    pub ranges: Vec<WalRange>,
    pub origin: WalOrigin,
    /// Whether the WAL is part of the backup.
    pub is_own: bool,
}

impl Need {
    /// The segment called `name`, if a restored server would read it.
    pub fn segment(&self, name: &[u8]) -> Option<WalSegment> {
        let segment = WalSegment::parse(name, self.origin.segment_size)?;
        let is_needed = self.ranges.iter().any(|range| {
            // Even for an empty range, a timeline's first segment holds the end of its parent.
            range.timeline == segment.timeline()
                && range.start < segment.end()
                && (segment.start() < range.end || segment.start() <= range.start)
        });
        let newest = self.newest()?;
        let follows = newest.timeline <= segment.timeline() && newest.end < segment.end();
        (is_needed || (self.is_own && follows)).then_some(segment)
    }

    fn oldest(&self) -> Option<&WalRange> {
        self.ranges.iter().min_by_key(|range| range.timeline)
    }

    fn newest(&self) -> Option<&WalRange> {
        self.ranges.iter().max_by_key(|range| range.timeline)
    }
}

/// A check that is given segments in order.
pub(super) struct Replay {
    pub need: Need,
    check: WalCheck,
    /// Why segments that are there could not be used. It counts only if no other copy stands in.
    unusable: BTreeMap<WalSegment, Problem>,
}

impl Replay {
    pub fn new(need: Need) -> Self {
        let mut check = WalCheck::new(need.origin.segment_size, need.origin.system_identifier);
        if let Some((oldest, newest)) = need.oldest().zip(need.newest()) {
            check = check.with_backup(oldest.timeline, oldest.start, Some(newest.end));
        }
        Self { need, check, unusable: BTreeMap::new() }
    }

    /// Whether the segment's contents are wanted. A server refuses one of the wrong size.
    pub fn begin(&mut self, segment: WalSegment, actual: u64) -> bool {
        let expected = segment.size().bytes();
        if actual == expected {
            self.check.begin_segment(segment);
        } else {
            let problem = Problem::WalSize { segment: segment.to_string(), expected, actual };
            self.unusable.insert(segment, problem);
        }
        actual == expected
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.check.feed(bytes);
    }

    pub fn read(
        &mut self,
        segment: WalSegment,
        (file, range): (&File, Range<u64>),
        buffer: &mut Buffer,
        cancel: &CancelToken,
    ) -> Result<()> {
        if !self.begin(segment, range.end - range.start) {
            return Ok(());
        }
        buffer.read(file, range, cancel, |bytes| {
            self.feed(bytes);
            Ok(())
        })
    }

    /// The first fault on each timeline, oldest first, and then any hazard.
    pub fn conclude(mut self) -> Vec<Problem> {
        let (mut problems, mut reported) = (Vec::new(), None);
        for range in self.need.ranges.iter().rev() {
            let Err(fault) = self.check.verdict(range) else { continue };
            // Two timelines can fail at one fault in the segment that they share.
            if reported.replace(fault) == Some(fault) {
                continue;
            }
            let is_absent =
                matches!(fault.kind(), WalFaultKind::MissingSegment | WalFaultKind::Truncated);
            let reason = self.unusable.remove(&fault.segment()).filter(|_| is_absent);
            problems.push(reason.unwrap_or(Problem::Wal(fault)));
        }
        problems.extend(self.hazard().map(Problem::Hazard));
        problems
    }

    fn hazard(&self) -> Option<WalHazard> {
        let end = self.need.newest()?.end;
        match self.check.hazard(end)? {
            WalHazard::NewTablespace { lsn, .. } if lsn >= end && !self.need.is_own => None,
            hazard => Some(hazard),
        }
    }
}
