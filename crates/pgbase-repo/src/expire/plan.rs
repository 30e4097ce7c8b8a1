//! Decides what an expiry removes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use pgbase_format::Lsn;

use super::Retention;
use crate::lease::Removal;
use crate::recovery::inventory::Inventory;
use crate::{ArchivedFile, BackupId, BackupRecord, Needs};

/// How long the highest timeline stays recoverable once the cluster is written only on others. It
/// may be the true one, with an old primary still running, or one that a test left behind.
const IDLE_TIMELINE_LIMIT: Duration = Duration::from_secs(30 * 24 * 3600);

/// What the leases say.
#[derive(Debug, Clone, Default)]
pub(crate) struct Leased {
    pub needs: Needs,
    /// When the oldest backup that is still running began, by the storage's clock.
    pub running_since: Option<Timestamp>,
    /// Whether a lease cannot be read, and so may need anything.
    pub is_unknown: bool,
}

/// What an expiry removes. See [`Expire`](crate::Expire).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ExpiryPlan {
    pub(super) backups: Vec<BackupId>,
    pub(super) leftovers: Vec<BackupId>,
    pub(super) wal: Vec<ArchivedFile>,
    pub(super) kept: Vec<BackupId>,
    pub(super) leased: Vec<BackupId>,
    pub(super) bytes: u64,
}

impl ExpiryPlan {
    /// The backups that go, children before their parents.
    pub fn backups(&self) -> &[BackupId] {
        &self.backups
    }

    /// The backups that were never finished, or never fully removed, and whose objects go.
    pub fn leftovers(&self) -> &[BackupId] {
        &self.leftovers
    }

    /// The WAL that goes.
    pub fn wal(&self) -> &[ArchivedFile] {
        &self.wal
    }

    /// The backups that stay, oldest first.
    pub fn kept(&self) -> &[BackupId] {
        &self.kept
    }

    /// Those of them that stay only because another run is using them.
    pub fn leased(&self) -> &[BackupId] {
        &self.leased
    }

    /// About how much room the backups and the WAL that go take. Leftovers are not counted.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(crate) fn removal(&self) -> Removal {
        Removal {
            backups: self.backups.iter().chain(&self.leftovers).cloned().collect(),
            wal_before: self.wal.iter().filter_map(|it| Some(it.file.segment()?.end())).max(),
        }
    }
}

pub(crate) struct Planner<'a> {
    pub inventory: &'a Inventory,
    /// Every file of the archive.
    pub wal: &'a [ArchivedFile],
    pub leased: &'a Leased,
    pub retention: Retention,
    pub now: Timestamp,
}

impl Planner<'_> {
    /// Removes nothing that is outside `announced`.
    pub fn plan(&self, announced: Option<&Removal>) -> ExpiryPlan {
        let catalog = &self.inventory.catalog;
        let is_spared = |id: &&BackupId| {
            self.leased.is_unknown
                || self.leased.needs.backups.contains(*id)
                || announced.is_some_and(|removal| !removal.backups.contains(*id))
        };
        let readable = || catalog.backups().iter().map(|backup| &backup.id);
        let unreadable = || catalog.unreadable().iter().map(|backup| &backup.id);
        let wanted = self.with_parents(self.wanted());
        let spared = readable().chain(unreadable()).filter(is_spared);
        let mut kept = self.with_parents(wanted.iter().copied().chain(spared));
        // A damaged record says nothing of its age, but its id does.
        let oldest = readable().filter(|id| kept.contains(id)).min();
        kept.extend(unreadable().filter(|id| oldest.is_none_or(|oldest| *id > oldest)));

        let mut backups: Vec<_> =
            readable().chain(unreadable()).filter(|id| !kept.contains(id)).cloned().collect();
        backups.sort_by_cached_key(|id| Reverse(self.with_parents([id]).len()));
        let unfinished = catalog.unfinished().iter().map(|backup| &backup.id);
        let records: Vec<_> = catalog.backups().iter().filter(|it| kept.contains(&it.id)).collect();
        let wal = self.unneeded_wal(&records, announced);
        let sizes = backups.iter().filter_map(|id| Some(catalog.get(id).ok()?.stored_size()));
        ExpiryPlan {
            bytes: sizes.chain(wal.iter().map(|it| it.stored_size)).fold(0, u64::saturating_add),
            backups,
            leftovers: unfinished.filter(|id| !is_spared(id)).cloned().collect(),
            wal,
            kept: records.iter().map(|backup| backup.id.clone()).collect(),
            leased: (records.iter().map(|it| &it.id).filter(|id| !wanted.contains(id)).cloned())
                .collect(),
        }
    }

    fn with_parents<'a>(
        &'a self,
        ids: impl IntoIterator<Item = &'a BackupId>,
    ) -> BTreeSet<&'a BackupId> {
        let mut all = BTreeSet::new();
        for id in ids {
            let mut next = Some(id);
            while let Some(id) = next.filter(|id| all.insert(*id)) {
                next =
                    self.inventory.catalog.get(id).ok().and_then(|backup| backup.parent.as_ref());
            }
        }
        all
    }

    /// The backups that the policy asks for.
    fn wanted(&self) -> Vec<&BackupId> {
        let inventory = self.inventory;
        let all = inventory.catalog.backups();
        let fulls: Vec<_> = inventory.usable().rev().filter(|it| it.parent.is_none()).collect();
        let Some(&newest_full) = fulls.first() else {
            return all.iter().map(|backup| &backup.id).collect();
        };
        let mut wanted = vec![newest_full];
        let cutoff = match self.retention {
            Retention::FullBackups(count) => {
                wanted.extend(fulls.iter().take(count as usize));
                let roots: BTreeSet<_> = wanted.iter().map(|full| &full.id).collect();
                let oldest = wanted.last().map_or(newest_full.end_time, |full| full.end_time);
                // Hosts' clocks differ, so a child may seem older than its parent.
                wanted.extend(
                    all.iter().filter(|it| !self.with_parents([&it.id]).is_disjoint(&roots)),
                );
                oldest
            }
            Retention::Window(window) => {
                let cutoff = self.now.checked_sub(window).unwrap_or(Timestamp::MIN);
                for (&timeline, _) in inventory.activity.iter().filter(|it| *it.1 >= cutoff) {
                    wanted.extend(inventory.usable_for(timeline).rfind(|it| it.end_time <= cutoff));
                }
                cutoff
            }
        };
        wanted.extend(all.iter().filter(|backup| backup.end_time > cutoff));
        wanted.extend(inventory.usable().next_back());
        for timeline in self.live_timelines() {
            wanted.extend(inventory.usable_for(timeline).next_back());
        }
        wanted.into_iter().map(|backup| &backup.id).collect()
    }

    /// The timelines on which the cluster may be, even if the newest backups lead elsewhere.
    fn live_timelines(&self) -> Vec<u32> {
        let inventory = self.inventory;
        let Some(last) = inventory.last_written() else { return Vec::new() };
        let since =
            inventory.activity[&last].checked_sub(IDLE_TIMELINE_LIMIT).unwrap_or(Timestamp::MIN);
        let highest = inventory.default_timeline().filter(|it| inventory.activity[it] >= since);
        highest.into_iter().chain([last]).collect()
    }

    fn unneeded_wal(
        &self,
        kept: &[&BackupRecord],
        announced: Option<&Removal>,
    ) -> Vec<ArchivedFile> {
        if self.leased.is_unknown || self.inventory.usable().next().is_none() {
            return Vec::new();
        }
        let announced_end = announced.map(|removal| removal.wal_before.unwrap_or(Lsn(0)));
        let limit = self.leased.needs.wal_from.into_iter().chain(announced_end).min();
        let segments = || self.wal.iter().filter_map(|it| Some((it, it.file.segment()?)));
        // Each timeline loses only its beginning, so that no hole opens.
        let mut needed_from = BTreeMap::new();
        for (archived, segment) in segments() {
            let first =
                || self.first_needed(kept, segment.timeline()).min(limit.unwrap_or(Lsn(u64::MAX)));
            let from = needed_from.entry(segment.timeline()).or_insert_with(first);
            // A running backup does not know yet where, or on which timeline, it will end.
            if self.leased.running_since.is_some_and(|since| archived.modified >= since) {
                *from = segment.start().min(*from);
            }
        }
        let unneeded = segments().filter(|(_, it)| it.end() <= needed_from[&it.timeline()]);
        unneeded.map(|(archived, _)| *archived).collect()
    }

    fn first_needed(&self, kept: &[&BackupRecord], timeline: u32) -> Lsn {
        let is_known = self.inventory.histories.contains_key(&timeline);
        let follows = |backup: &&&BackupRecord| {
            self.inventory.leads_to(backup, timeline)
                || (backup.start_timeline..=backup.end_timeline).contains(&timeline)
                // The history may yet arrive.
                || (!is_known && timeline > backup.end_timeline)
        };
        kept.iter().filter(follows).map(|backup| backup.start_lsn).min().unwrap_or(Lsn(u64::MAX))
    }
}
