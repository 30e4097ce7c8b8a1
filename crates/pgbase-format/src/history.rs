use crate::error::quote;
use crate::native::digits;
use crate::{Error, Lsn, Result, WalRange};

const WHAT: &str = "timeline history";

/// Where a timeline was left for the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TimelineEnd {
    /// The timeline that was left.
    pub timeline: u32,
    /// The switch point: just past the last record that the next timeline took over.
    pub end: Lsn,
}

/// A timeline's ancestry, from its `.history` file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TimelineHistory {
    timeline: u32,
    ancestors: Vec<TimelineEnd>,
}

impl TimelineHistory {
    /// The name of the history file of `timeline`. Timeline 1 has none: parse empty text for it.
    pub fn file_name(timeline: u32) -> String {
        format!("{timeline:08X}.history")
    }

    /// Reads the history file of `timeline`, skipping blank lines and comments.
    ///
    /// Fails on a line without a timeline and an LSN, and unless timelines ascend and stay below `timeline`.
    pub fn parse(timeline: u32, text: &[u8]) -> Result<Self> {
        let mut ancestors = Vec::<TimelineEnd>::new();
        for line in text.split(|&byte| byte == b'\n') {
            let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
            let Some(first) = words.next().filter(|word| !word.starts_with(b"#")) else { continue };
            let invalid = |reason| Error::invalid(WHAT, format!("line {} {reason}", quote(line)));
            let (Some(parent), Some(Ok(end))) = (digits(first, 10), words.next().map(Lsn::parse))
            else {
                return Err(invalid("does not start with a timeline and an LSN"));
            };
            if parent <= ancestors.last().map_or(0, |last| last.timeline) || parent >= timeline {
                return Err(invalid("names a timeline that is out of order"));
            }
            ancestors.push(TimelineEnd { timeline: parent, end });
        }
        Ok(Self { timeline, ancestors })
    }

    /// The timeline whose history this is.
    pub fn timeline(&self) -> u32 {
        self.timeline
    }

    /// The timelines that led to it, oldest first.
    pub fn ancestors(&self) -> &[TimelineEnd] {
        &self.ancestors
    }

    /// The timeline that holds the byte at `lsn`.
    pub fn timeline_at(&self, lsn: Lsn) -> u32 {
        let ancestor = self.ancestors.iter().find(|ancestor| lsn < ancestor.end);
        ancestor.map_or(self.timeline, |ancestor| ancestor.timeline)
    }

    /// Splits the WAL from `start` on `start_timeline` to `end` on this timeline at the switch points, newest first,
    /// as a manifest lists it.
    ///
    /// Fails if that WAL does not lie along this history.
    pub fn ranges(&self, start_timeline: u32, start: Lsn, end: Lsn) -> Result<Vec<WalRange>> {
        let mut ranges = Vec::new();
        let mut range = WalRange::new(self.timeline, start, end);
        for ancestor in
            self.ancestors.iter().rev().take_while(|ancestor| ancestor.timeline >= start_timeline)
        {
            ranges.push(WalRange { start: ancestor.end, ..range });
            range = WalRange::new(ancestor.timeline, start, ancestor.end);
        }
        ranges.push(range);
        if range.timeline != start_timeline || ranges.iter().any(|range| range.start > range.end) {
            let reason = format!(
                "{start} on timeline {start_timeline} does not lead to {end} on timeline {}",
                self.timeline
            );
            return Err(Error::invalid(WHAT, reason));
        }
        Ok(ranges)
    }
}
