//! All that a recovery or an expiry is planned from.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::sync::Mutex;

use astreamer::lock;
use jiff::Timestamp;
use pgbase_core::{CancelToken, ErrorKind, Result, workers};
use pgbase_format::{TimelineHistory, WalCheck, WalRange, WalSegment};

use crate::{ArchivedFile, BackupId, BackupRecord, Catalog, Repository, WalFile, WalListing};

const FETCHES: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// The records, the timeline histories and the WAL's listing. Its methods do no I/O.
#[derive(Debug)]
pub(crate) struct Inventory {
    pub catalog: Catalog,
    /// Those that can be read. Timeline 1 has none.
    pub histories: BTreeMap<u32, TimelineHistory>,
    /// When each history file was stored, whether it can be read or not.
    pub history_times: BTreeMap<u32, Timestamp>,
    /// The longest copy of each segment.
    pub segments: BTreeMap<WalSegment, ArchivedFile>,
    /// When each timeline last got a file or a backup.
    pub activity: BTreeMap<u32, Timestamp>,
    /// The backups that hold all of their last segment, as far as that matters and is known.
    pub with_whole_tail: BTreeSet<BackupId>,
    /// The segments that have proved damaged, each with what is wrong.
    pub damaged: BTreeMap<WalSegment, String>,
    /// Positions in the catalog of the backups whose chains are whole.
    usable: Vec<usize>,
}

impl Inventory {
    pub fn new(catalog: Catalog, files: &[ArchivedFile], histories: Vec<TimelineHistory>) -> Self {
        let (mut history_times, mut activity) = (BTreeMap::new(), BTreeMap::new());
        let mut segments = BTreeMap::<WalSegment, ArchivedFile>::new();
        let mut touch = |timeline: u32, time: Timestamp| {
            let last = activity.entry(timeline).or_insert(time);
            *last = time.max(*last);
        };
        for archived in files {
            if let WalFile::History(timeline) = archived.file {
                history_times.insert(timeline, archived.modified);
                touch(timeline, archived.modified);
            }
            let Some((segment, rank)) = archived.file.segment().zip(rank(archived.file)) else {
                continue;
            };
            touch(segment.timeline(), archived.modified);
            if segments.get(&segment).is_none_or(|other| self::rank(other.file) < Some(rank)) {
                segments.insert(segment, *archived);
            }
        }
        let backups = catalog.backups();
        backups.iter().for_each(|backup| touch(backup.end_timeline, backup.end_time));
        let usable: Vec<_> =
            (0..backups.len()).filter(|&it| catalog.chain(&backups[it].id).is_ok()).collect();
        let histories = histories.into_iter().map(|it| (it.timeline(), it)).collect();
        Self {
            catalog,
            histories,
            history_times,
            segments,
            activity,
            with_whole_tail: BTreeSet::new(),
            damaged: BTreeMap::new(),
            usable,
        }
    }

    /// The backups whose chains are whole, oldest first.
    pub fn usable(&self) -> impl DoubleEndedIterator<Item = &BackupRecord> {
        self.usable.iter().map(|&position| &self.catalog.backups()[position])
    }

    /// Those of them from which `timeline` descends.
    pub fn usable_for(&self, timeline: u32) -> impl DoubleEndedIterator<Item = &BackupRecord> {
        self.usable().filter(move |backup| self.leads_to(backup, timeline))
    }

    /// Whether `timeline` goes on from the state that `backup` restores.
    pub fn leads_to(&self, backup: &BackupRecord, timeline: u32) -> bool {
        let mut ancestors = self.histories.get(&timeline).into_iter().flat_map(|it| it.ancestors());
        backup.end_timeline == timeline
            || ancestors.any(|it| it.timeline == backup.end_timeline && backup.end_lsn <= it.end)
    }

    /// Every timeline that has a file or a backup, lowest first.
    pub fn timelines(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.activity.keys().copied()
    }

    /// The timeline that was written to last.
    pub fn last_written(&self) -> Option<u32> {
        self.timelines().max_by_key(|timeline| (self.activity[timeline], *timeline))
    }

    /// The timeline that a restore follows unasked: the highest that a backup leads to.
    ///
    /// One that only backups know of counts if the newest backup is on it, since a cluster that
    /// does not archive may use a number twice.
    pub fn default_timeline(&self) -> Option<u32> {
        let backups = self.catalog.backups();
        let is_reached = |timeline: &u32| backups.iter().any(|it| self.leads_to(it, *timeline));
        let highest = self.histories.keys().copied().rfind(is_reached);
        highest.max(backups.last().map(|backup| backup.end_timeline))
    }

    pub fn has_archive(&self) -> bool {
        !self.segments.is_empty() || !self.history_times.is_empty()
    }
}

/// Orders the copies of one segment by how much they hold. Other files have no rank.
fn rank(file: WalFile) -> Option<u32> {
    match file {
        WalFile::Segment(_) => Some(u32::MAX),
        WalFile::Partial(_) => Some(u32::MAX - 1),
        WalFile::Snapshot { length, .. } => Some(length),
        _ => None,
    }
}

impl Repository {
    pub(crate) fn inventory(&self, cancel: &CancelToken) -> Result<(Inventory, WalListing)> {
        self.inventory_of(self.catalog(cancel)?, cancel)
    }

    /// The WAL is listed after the backups, so that it reaches at least as far.
    pub(crate) fn inventory_of(
        &self,
        catalog: Catalog,
        cancel: &CancelToken,
    ) -> Result<(Inventory, WalListing)> {
        let listing = self.list_wal(cancel)?;
        let timelines: BTreeSet<u32> = (listing.files().iter())
            .filter_map(|archived| match archived.file {
                WalFile::History(timeline) => Some(timeline),
                _ => None,
            })
            .collect();
        let (histories, cancel) = (Mutex::new(Vec::new()), cancel.child());
        let fetch = |(): &mut (), timeline| {
            match self.timeline_history(timeline, &cancel) {
                // One damaged history must not stand in the way of the other timelines.
                Err(error) if error.kind() == ErrorKind::Corrupt => {}
                history => lock(&histories).extend(history?),
            }
            Ok(())
        };
        workers::for_each(FETCHES, &cancel, timelines.into_iter(), || (), fetch)?;
        let histories = std::mem::take(&mut *lock(&histories));
        let mut inventory = Inventory::new(catalog, listing.files(), histories);
        let is_bridged = |backup: &&BackupRecord| {
            let at =
                |lsn| WalSegment::containing(backup.end_timeline, lsn, backup.wal_segment_size);
            let (tail, has) = (at(backup.end_lsn), |it| inventory.segments.contains_key(&it));
            // Without the key this cannot be known, and the segment counts as missing.
            !has(tail)
                && has(at(tail.end()))
                && self.holds_whole(backup, tail, &cancel).unwrap_or(false)
        };
        inventory.with_whole_tail =
            inventory.usable().filter(is_bridged).map(|it| it.id.clone()).collect();
        cancel.check()?;
        Ok((inventory, listing))
    }

    /// Archiving that is turned on just after a backup begins with the segment after its `tail`.
    fn holds_whole(
        &self,
        backup: &BackupRecord,
        tail: WalSegment,
        cancel: &CancelToken,
    ) -> Result<bool> {
        let mut bytes = Vec::new();
        self.stored(backup).open(cancel)?.read_file(format!("pg_wal/{tail}"), &mut bytes)?;
        let mut check = WalCheck::new(tail.size(), Some(backup.system_identifier));
        check.begin_segment(tail);
        check.feed(&bytes);
        Ok(check.verdict(&WalRange::new(tail.timeline(), backup.end_lsn, tail.end())).is_ok())
    }
}
