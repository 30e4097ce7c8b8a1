//! Checks that the WAL which a backup needs is there and can be replayed.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;

use astreamer::{CancelToken, Result, read_range};
use pgbase_format::{
    Lsn, WalCheck, WalFault, WalFaultKind, WalHazard, WalRange, WalSegment, WalSegmentSize,
};

use crate::CheckError;

/// Beyond this many, a segment of the wrong size is reported as missing.
const MAX_WRONG_SIZES: usize = 1024;

/// Why recovery would fail or go wrong.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum WalProblem {
    /// WAL that recovery needs is missing or damaged.
    Fault(WalFault),
    /// The segment of the fault is there with this size, at which a server refuses it.
    WrongSize(WalFault, u64),
    /// A command ran during the backup that recovery would replay wrongly.
    Hazard(WalHazard),
}

/// Takes the files of a backup's `pg_wal`, and says whether the backup can recover with them.
///
/// It picks the segments that recovery would read, and refuses those of the wrong size. Each
/// timeline's segments must come in the order of their names.
#[derive(Debug)]
pub struct RecoveryCheck {
    records: WalCheck,
    segment_size: WalSegmentSize,
    /// Oldest first, or `None` while the backup is still running.
    ranges: Option<Vec<WalRange>>,
    replays_past_end: bool,
    wrong_sizes: BTreeMap<WalSegment, u64>,
    is_in_segment: bool,
}

impl RecoveryCheck {
    /// The check of a backup whose manifest has `ranges`. Given a `system_identifier`, it accepts
    /// only that cluster's WAL.
    pub fn new(size: WalSegmentSize, system_identifier: Option<u64>, ranges: &[WalRange]) -> Self {
        let mut check = Self::of(WalCheck::new(size, system_identifier), size);
        check.set_ranges(ranges);
        if let Some((oldest, end)) = check.ranges().first().copied().zip(check.end()) {
            check.records = check.records.with_backup(oldest.timeline, oldest.start, Some(end));
        }
        check
    }

    /// The check of a backup that is still being taken. Call [`set_ranges`](Self::set_ranges) once
    /// it has ended.
    pub fn starting_at(
        size: WalSegmentSize,
        system_identifier: Option<u64>,
        timeline: u32,
        start: Lsn,
    ) -> Self {
        Self::of(WalCheck::new(size, system_identifier).with_backup(timeline, start, None), size)
    }

    fn of(records: WalCheck, segment_size: WalSegmentSize) -> Self {
        let (ranges, wrong_sizes, is_in_segment) = Default::default();
        Self { records, segment_size, ranges, replays_past_end: true, wrong_sizes, is_in_segment }
    }

    /// Sets whether the WAL past the backup's end counts. By default it does, since a restored server
    /// replays all that it finds in `pg_wal`. What follows the backup in a WAL archive does not.
    #[must_use]
    pub fn replays_past_end(self, replays_past_end: bool) -> Self {
        Self { replays_past_end, ..self }
    }

    /// Says which WAL the backup needs.
    pub fn set_ranges(&mut self, ranges: &[WalRange]) {
        self.ranges.insert(ranges.to_vec()).sort_by_key(|range| range.timeline);
    }

    fn ranges(&self) -> &[WalRange] {
        self.ranges.as_deref().unwrap_or_default()
    }

    fn end(&self) -> Option<Lsn> {
        self.ranges().last().map(|newest| newest.end)
    }

    /// The segment in the file called `name`, if recovery may read it.
    pub fn needed_segment(&self, name: &[u8]) -> Option<WalSegment> {
        let segment = WalSegment::parse(name, self.segment_size)?;
        let Some(ranges) = &self.ranges else { return Some(segment) };
        let is_in_range = ranges.iter().any(|range| {
            // Even for an empty range, a timeline's first segment holds the end of its parent.
            range.timeline == segment.timeline()
                && range.start < segment.end()
                && (segment.start() < range.end || segment.start() <= range.start)
        });
        let newest = ranges.last()?;
        let follows = newest.timeline <= segment.timeline() && newest.end < segment.end();
        (is_in_range || (self.replays_past_end && follows)).then_some(segment)
    }

    /// Starts on the file called `name`, of `size` bytes, and says whether its contents are wanted.
    pub fn begin(&mut self, name: &[u8], size: u64) -> bool {
        self.is_in_segment = false;
        let Some(segment) = self.needed_segment(name) else { return false };
        if size == self.segment_size.bytes() {
            self.records.begin_segment(segment);
            self.is_in_segment = true;
        } else if self.wrong_sizes.len() < MAX_WRONG_SIZES {
            self.wrong_sizes.insert(segment, size);
        }
        self.is_in_segment
    }

    /// Takes the next bytes of the file that was begun last.
    pub fn feed(&mut self, bytes: &[u8]) {
        if self.is_in_segment {
            self.records.feed(bytes);
        }
    }

    /// Takes all of the file called `name`, which is `range` of `file`. Blocks, and fails if a read does.
    pub fn read(
        &mut self,
        name: &[u8],
        file: &File,
        range: Range<u64>,
        cancel: &CancelToken,
    ) -> Result<()> {
        if !self.begin(name, range.end.saturating_sub(range.start)) {
            return Ok(());
        }
        read_range(file, range, |bytes| {
            self.feed(bytes);
            cancel.check()
        })
    }

    /// The first fault on each timeline, oldest first, and then any hazard.
    ///
    /// # Panics
    ///
    /// If the ranges were never set.
    pub fn problems(&self) -> Vec<WalProblem> {
        let ranges = self.ranges.as_ref().expect("the ranges are set before the verdict");
        let mut faults: Vec<_> =
            ranges.iter().filter_map(|range| self.records.verdict(range).err()).collect();
        // Two timelines can fail at one fault in the segment that they share.
        faults.dedup();
        let explain = |fault: WalFault| match self.wrong_sizes.get(&fault.segment()) {
            Some(&size) if lacks_segment(&fault) => WalProblem::WrongSize(fault, size),
            _ => WalProblem::Fault(fault),
        };
        faults.into_iter().map(explain).chain(self.hazard().map(WalProblem::Hazard)).collect()
    }

    /// Fails with the first of the [`problems`](Self::problems).
    pub fn require_sound(&self) -> Result<(), CheckError> {
        match self.problems().into_iter().next() {
            None => Ok(()),
            Some(WalProblem::Fault(it) | WalProblem::WrongSize(it, _)) => Err(CheckError::Wal(it)),
            Some(WalProblem::Hazard(hazard)) => Err(CheckError::Hazard(hazard)),
        }
    }

    fn hazard(&self) -> Option<WalHazard> {
        let end = self.end()?;
        match self.records.hazard(end)? {
            WalHazard::NewTablespace { lsn, .. } if lsn >= end && !self.replays_past_end => None,
            hazard => Some(hazard),
        }
    }
}

impl WalProblem {
    /// The segment that was needed and did not come, or not to its end, if that is the problem.
    pub fn missing_segment(&self) -> Option<WalSegment> {
        match self {
            Self::Fault(fault) if lacks_segment(fault) => Some(fault.segment()),
            _ => None,
        }
    }
}

fn lacks_segment(fault: &WalFault) -> bool {
    matches!(fault.kind(), WalFaultKind::MissingSegment | WalFaultKind::Truncated)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From the middle of segment 2 on timeline 1 to the middle of segment 4 on timeline 2.
    fn across_a_promotion() -> RecoveryCheck {
        let (start, switch, end) = (Lsn(0x280_0000), Lsn(0x380_0000), Lsn(0x480_0000));
        let ranges = [WalRange::new(2, switch, end), WalRange::new(1, start, switch)];
        RecoveryCheck::new(WalSegmentSize::default(), None, &ranges)
    }

    fn name(timeline: u32, number: u32) -> Vec<u8> {
        format!("{timeline:08X}00000000{number:08X}").into()
    }

    #[test]
    fn only_the_segments_that_recovery_reads_are_needed() {
        let needed = |check: RecoveryCheck| -> Vec<_> {
            let all = (1..=2).flat_map(|timeline| (1..=5).map(move |number| (timeline, number)));
            all.filter(|it| check.needed_segment(&name(it.0, it.1)).is_some()).collect()
        };
        let of_backup = [(1, 2), (1, 3), (2, 3), (2, 4)];
        assert_eq!(needed(across_a_promotion().replays_past_end(false)), of_backup);
        assert_eq!(needed(across_a_promotion()), [&of_backup[..], &[(2, 5)]].concat());
    }

    #[test]
    fn a_segment_of_the_wrong_size_is_refused_and_named() {
        let mut check = across_a_promotion();
        assert!(!check.begin(&name(1, 2), 5));
        let problems = check.problems();
        assert!(matches!(problems[..], [WalProblem::WrongSize(_, 5), WalProblem::Fault(_)]));
        assert!(matches!(check.require_sound(), Err(CheckError::Wal(_))));
    }
}
