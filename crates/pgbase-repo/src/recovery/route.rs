//! The segments that a server reads, from a backup's end along one timeline's history.

use pgbase_format::{Lsn, WalSegment, WalSegmentSize};

use super::inventory::Inventory;
use crate::{BackupRecord, WalFile};

/// How far the archive carries one backup toward the end of one timeline.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Route {
    /// The timeline to follow. It is an ancestor of the one that was asked for, if the archive has
    /// nothing of that one on the way.
    pub timeline: u32,
    /// Where such an ancestor was left. What it holds from there on must not be replayed.
    pub fork: Option<Lsn>,
    /// One for each segment, from the first that the backup lacks some of. Only the last may be partial.
    pub files: Vec<WalFile>,
    /// The WAL up to here is surely there.
    pub end: Lsn,
    /// The first segment that is not among the files.
    pub next: WalSegment,
    /// Whether the archive has later WAL of this history, or `next` is damaged.
    pub has_hole: bool,
}

/// A stretch of one timeline's history in which the archive has no hole.
#[derive(Debug)]
pub(crate) struct Span<'a> {
    pub first: &'a BackupRecord,
    pub last: &'a BackupRecord,
    /// From the first backup.
    pub route: Route,
}

impl Inventory {
    /// The timeline from which a server that follows `timeline` reads the byte at `lsn`.
    fn timeline_at(&self, timeline: u32, lsn: Lsn) -> u32 {
        self.histories.get(&timeline).map_or(timeline, |history| history.timeline_at(lsn))
    }

    /// The segment that it reads for `lsn`. Where a timeline forks, that is the child's copy.
    pub fn segment_at(&self, timeline: u32, lsn: Lsn, size: WalSegmentSize) -> WalSegment {
        let last_byte = Lsn(lsn.0 | (size.bytes() - 1));
        WalSegment::containing(self.timeline_at(timeline, last_byte), lsn, size)
    }

    /// Each timeline in the history of `timeline`, oldest first, with where it begins and ends.
    pub fn legs(&self, timeline: u32) -> Vec<(u32, Lsn, Lsn)> {
        let ancestors = self.histories.get(&timeline).map_or(&[][..], |it| it.ancestors());
        let ends = ancestors.iter().map(|it| (it.timeline, it.end));
        let mut begin = Lsn(0);
        let leg = |(timeline, end)| (timeline, std::mem::replace(&mut begin, end), end);
        ends.chain([(timeline, Lsn(u64::MAX))]).map(leg).collect()
    }

    /// `backup` must [lead to](Self::leads_to) `timeline`.
    pub fn route(&self, backup: &BackupRecord, timeline: u32) -> Route {
        let size = backup.wal_segment_size;
        let file = |segment: &WalSegment| {
            self.segments
                .get(segment)
                .filter(|_| !self.damaged.contains_key(segment))
                .map(|it| it.file)
        };
        let mut files = Vec::new();
        let mut next = self.segment_at(timeline, backup.end_lsn, size);
        if self.with_whole_tail.contains(&backup.id) && next.timeline() == backup.end_timeline {
            next = self.segment_at(timeline, next.end(), size);
        }
        while let Some(whole @ WalFile::Segment(_)) = file(&next)
            && next.end() < Lsn(u64::MAX)
        {
            files.push(whole);
            next = self.segment_at(timeline, next.end(), size);
        }

        let legs = self.legs(timeline);
        let has_hole = self.damaged.contains_key(&next)
            || legs.iter().any(|&(leg, begin, end)| {
                let from = WalSegment::containing(leg, begin.max(next.end()), size);
                let later = self.segments.range(from..).next();
                begin < end && later.is_some_and(|(it, _)| it.timeline() == leg && it.start() < end)
            });
        let mut end = next.start();
        // If the child has no copy of the segment in which it forks, a parent's will do up to there.
        let within = |leg: &&(u32, Lsn, Lsn)| leg.1 < next.end() && next.start() < leg.2;
        let mut copies = legs.iter().rev().filter(within);
        let last = copies.find_map(|leg| file(&WalSegment::containing(leg.0, next.start(), size)));
        if let Some(last) = last.filter(|_| !has_hole) {
            files.push(last);
            end = match last {
                WalFile::Segment(segment) => segment.end(),
                WalFile::Snapshot { length, .. } => Lsn(end.0.saturating_add(length.into())),
                _ => end,
            };
            next = self.segment_at(timeline, next.end(), size);
        }

        let last_timeline = files.last().and_then(WalFile::segment).map(|it| it.timeline());
        let followed = last_timeline.unwrap_or(0).max(backup.end_timeline);
        let fork = legs.iter().find(|leg| leg.0 == followed && followed != timeline).map(|it| it.2);
        let end = fork.map_or(end, |fork| end.min(fork)).max(backup.end_lsn);
        Route { timeline: followed, fork, files, end, next, has_hole }
    }

    /// The spans of `timeline`, oldest first. Each usable backup that leads to it is in one.
    pub fn spans(&self, timeline: u32) -> Vec<Span<'_>> {
        let mut backups: Vec<_> = self.usable_for(timeline).collect();
        backups.sort_by_key(|backup| backup.end_lsn);
        let mut spans = Vec::<Span<'_>>::new();
        for backup in backups {
            match spans.last_mut() {
                Some(span) if backup.end_lsn < span.route.next.start() => span.last = backup,
                _ => spans.push(Span {
                    first: backup,
                    last: backup,
                    route: self.route(backup, timeline),
                }),
            }
        }
        spans
    }
}
