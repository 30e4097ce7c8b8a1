//! The stretches of time to which a repository can recover.

use std::fmt;

use jiff::Timestamp;
use pgbase_core::{CancelToken, ErrorKind, Result};
use pgbase_format::{Lsn, WalSegment};

use super::format_time;
use super::inventory::Inventory;
use super::marks::{Marks, time_of};
use super::route::Span;
use crate::{BackupId, Catalog, Repository};

/// How far back from a range's end a record with a time is looked for.
const MOST_FILES: usize = 16;

/// A stretch of one timeline's history, to any time of which a restore can recover.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecoverableRange {
    /// The timeline. Until it forks, the range runs along its ancestors.
    pub timeline: u32,
    /// The backup at whose end the range starts.
    pub backup: BackupId,
    /// The first time.
    pub start_time: Timestamp,
    /// The last time that the WAL records.
    pub end_time: Timestamp,
    /// Whether the WAL could be read for that. If not, as without a key, the end is when the last
    /// segment was stored, which is somewhat later.
    pub is_exact: bool,
    /// The first position.
    pub start_lsn: Lsn,
    /// The last position.
    pub end_lsn: Lsn,
    /// The segment whose absence ends the range, if the archive goes on after it.
    pub missing: Option<WalSegment>,
}

impl fmt::Display for RecoverableRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timeline {}: {}", self.timeline, format_time(self.start_time))?;
        if self.start_lsn == self.end_lsn {
            write!(f, " (backup {} alone)", self.backup)?;
        } else {
            let about = if self.is_exact { "" } else { "about " };
            let (end, first, last) = (format_time(self.end_time), self.start_lsn, self.end_lsn);
            write!(f, " to {about}{end} (LSN {first} to {last})")?;
        }
        self.missing.map_or(Ok(()), |segment| write!(f, ", then {segment} is missing"))
    }
}

impl Inventory {
    /// The range of `span`, as far as the listing tells.
    fn estimate(&self, timeline: u32, span: &Span<'_>) -> RecoverableRange {
        let Span { first, route, .. } = span;
        let last_file = route.files.last().and_then(|file| self.segments.get(&file.segment()?));
        RecoverableRange {
            timeline,
            backup: first.id.clone(),
            start_time: first.end_time,
            end_time: last_file.map_or(first.end_time, |it| it.modified.max(first.end_time)),
            is_exact: last_file.is_none(),
            start_lsn: first.end_lsn,
            end_lsn: route.end,
            missing: route.has_hole.then_some(route.next),
        }
    }
}

impl Repository {
    /// The ranges of each timeline, lowest timeline and oldest range first. It lists the WAL, and
    /// reads the last segments of each range if it has the key.
    pub fn recoverable_ranges(
        &self,
        catalog: &Catalog,
        cancel: &CancelToken,
    ) -> Result<Vec<RecoverableRange>> {
        self.ranges_of(&self.inventory_of(catalog.clone(), cancel)?.0, cancel)
    }

    pub(super) fn ranges_of(
        &self,
        inventory: &Inventory,
        cancel: &CancelToken,
    ) -> Result<Vec<RecoverableRange>> {
        let mut ranges = Vec::new();
        for timeline in inventory.timelines() {
            let spans = inventory.spans(timeline);
            for (index, span) in spans.iter().enumerate() {
                // What ends before the fork is listed under the ancestor.
                if span.route.fork.is_some() && index + 1 < spans.len() {
                    continue;
                }
                let mut range = inventory.estimate(timeline, span);
                let marks = Marks { repository: self, route: &span.route, cancel };
                let mut latest = range.start_time;
                let searched = marks.search_backward(MOST_FILES, |mark| {
                    time_of(mark).inspect(|time| latest = latest.max(*time)).is_some()
                });
                match searched {
                    Ok(true) => (range.end_time, range.is_exact) = (latest, true),
                    Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
                    // Without the key, or with a damaged segment, the estimate still helps.
                    Ok(false) | Err(_) => {}
                }
                ranges.push(range);
            }
        }
        Ok(ranges)
    }
}
