//! Chooses the timeline and the backup for a target.

mod locate;
mod parted;

use pgbase_core::{CancelToken, Result};
use pgbase_format::WalSegment;

use super::inventory::Inventory;
use super::marks::Marks;
use super::route::Route;
use super::{Recovery, RecoveryPlan, RecoveryTarget, TargetAction, format_time};
use crate::{BackupRecord, Repository, RepositoryError, WalFile};

pub(super) struct Planner<'a> {
    pub repository: &'a Repository,
    pub inventory: &'a Inventory,
    pub recovery: &'a Recovery,
    pub cancel: &'a CancelToken,
}

/// One way to the target.
struct Way<'a> {
    backup: &'a BackupRecord,
    route: Route,
    stop: RecoveryTarget,
}

/// Why a timeline does not reach the target.
struct Miss {
    reason: String,
    /// The target may lie behind a hole, so no other timeline may stand in.
    is_final: bool,
}

impl Miss {
    fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), is_final: false }
    }
}

type Attempt<'a> = Result<std::result::Result<Way<'a>, Miss>>;

impl<'a> Planner<'a> {
    pub fn plan(&self) -> Result<RecoveryPlan> {
        let (catalog, recovery) = (&self.inventory.catalog, self.recovery);
        let is_by_age = matches!(recovery.target, RecoveryTarget::End | RecoveryTarget::Immediate);
        if let Some(id) = &recovery.backup {
            catalog.chain(id)?;
        } else if is_by_age || catalog.backups().is_empty() {
            catalog.choose(None)?;
        }
        let mut first_miss = None;
        for timeline in self.timelines()? {
            let attempt = match &recovery.target {
                RecoveryTarget::End | RecoveryTarget::Immediate => self.to_end(timeline),
                RecoveryTarget::Time(time) => self.to_time(timeline, *time),
                RecoveryTarget::Lsn(lsn) => self.to_lsn(timeline, *lsn),
                RecoveryTarget::Xid(_) | RecoveryTarget::Name(_) => self.to_record(timeline),
            };
            match attempt? {
                Ok(way) => return self.describe(timeline, way),
                Err(miss) if miss.is_final => return self.refuse(miss.reason),
                Err(miss) => drop(first_miss.get_or_insert(miss.reason)),
            }
        }
        self.refuse(first_miss.unwrap_or_else(|| "no backup has a whole chain".into()))
    }

    fn refuse<T>(&self, reason: String) -> Result<T> {
        let ranges = self.repository.ranges_of(self.inventory, self.cancel)?;
        let target = self.recovery.target.clone();
        Err(RepositoryError::Unreachable { target, reason, ranges }.into())
    }

    /// The backups from which `timeline` may be recovered, newest first.
    fn backups(&self, timeline: u32) -> impl Iterator<Item = &'a BackupRecord> + use<'a> {
        let chosen = self.recovery.backup.as_ref();
        let backups = self.inventory.usable_for(timeline).rev();
        backups.filter(move |backup| chosen.is_none_or(|id| backup.id == *id))
    }

    fn marks<'r>(&self, route: &'r Route) -> Marks<'r>
    where
        'a: 'r,
    {
        Marks { repository: self.repository, route, cancel: self.cancel }
    }

    /// The timelines to try, in order.
    fn timelines(&self) -> Result<Vec<u32>> {
        let (inventory, recovery) = (self.inventory, self.recovery);
        if let Some(timeline) = recovery.timeline {
            if !inventory.activity.contains_key(&timeline) {
                return self.refuse(format!("the repository has no timeline {timeline}"));
            }
            return Ok(vec![timeline]);
        }
        let mut timelines: Vec<u32> = inventory.timelines().rev().collect();
        timelines.retain(|timeline| self.backups(*timeline).next().is_some());
        match recovery.target {
            RecoveryTarget::End | RecoveryTarget::Immediate if recovery.backup.is_some() => {
                timelines.truncate(1);
            }
            RecoveryTarget::End | RecoveryTarget::Immediate => {
                timelines = inventory.default_timeline().into_iter().collect();
            }
            RecoveryTarget::Time(time) => return self.by_age(timelines, time),
            _ => {}
        }
        Ok(timelines)
    }

    fn to_end(&self, timeline: u32) -> Attempt<'a> {
        let (inventory, recovery) = (self.inventory, self.recovery);
        let is_immediate = recovery.target == RecoveryTarget::Immediate;
        let usable = self.backups(timeline).next();
        let way = usable.map(|backup| (backup, inventory.route(backup, timeline)));
        if recovery.backup.is_none() {
            // An older backup stands in for a broken one only if the WAL makes up the difference.
            let all = inventory.catalog.backups();
            if let Some(newest) = all.iter().rfind(|it| inventory.leads_to(it, timeline)) {
                let reach = way
                    .as_ref()
                    .map(|(it, route)| if is_immediate { it.end_lsn } else { route.end });
                if reach < Some(newest.end_lsn) {
                    inventory.catalog.chain(&newest.id)?;
                }
            }
        }
        let Some((backup, route)) = way else { return Ok(Err(self.no_backup(timeline))) };
        if is_immediate {
            return Ok(Ok(Way { backup, route, stop: RecoveryTarget::Immediate }));
        }
        if route.has_hole {
            let mut miss = self.short(&route, "");
            miss.reason +=
                "; name a target before it, or take the backup alone with --target-immediate";
            return Ok(Err(miss));
        }
        if recovery.backup.is_none()
            && recovery.timeline.is_none()
            && let Some(orphan) = inventory.last_written().filter(|it| *it > timeline)
        {
            return Ok(Err(Miss::new(format!(
                "no backup is known to lead to timeline {orphan}, which was written last; to go \
                 without it, name another with --target-timeline"
            ))));
        }
        if recovery.standby.is_some() && self.runs_past_fork(&route) {
            return Ok(Err(Miss::new(format!(
                "the archive has no segment of timeline {timeline} yet, so a standby would go on \
                 along timeline {}; have the primary end one, as `pgbase repo check -d` does",
                route.timeline
            ))));
        }
        // A server takes an action only at a target, and does not stop at a fork by itself.
        let waits = recovery.action.is_some_and(|action| action != TargetAction::Promote);
        let stop = if recovery.standby.is_none() && (waits || route.fork.is_some()) {
            self.last_stop(backup, &route)?
        } else {
            RecoveryTarget::End
        };
        Ok(Ok(Way { backup, route, stop }))
    }

    /// Whether a server that has no target would replay WAL that the next timeline has left behind.
    fn runs_past_fork(&self, route: &Route) -> bool {
        let Some(fork) = route.fork else { return false };
        let segment = WalSegment::containing(route.timeline, fork, route.next.size());
        match self.inventory.segments.get(&segment).map(|it| it.file) {
            Some(WalFile::Segment(_)) => true,
            Some(WalFile::Snapshot { length, .. }) => {
                u64::from(length) > fork.0 - segment.start().0
            }
            _ => false,
        }
    }

    /// The target that replays all of `route`.
    fn last_stop(&self, backup: &BackupRecord, route: &Route) -> Result<RecoveryTarget> {
        let last = self.marks(route).last_record()?.filter(|lsn| *lsn >= backup.end_lsn);
        Ok(last.map_or(RecoveryTarget::Immediate, RecoveryTarget::Lsn))
    }

    /// For a route that ends short of the target, which `reason` explains unless a hole does.
    fn short(&self, route: &Route, reason: impl Into<String>) -> Miss {
        let reason = match self.inventory.damaged.get(&route.next) {
            Some(damage) => damage.clone(),
            None if route.has_hole => {
                format!("the archive has a hole: segment {} is missing", route.next)
            }
            None => return Miss::new(reason),
        };
        Miss { reason, is_final: true }
    }

    fn no_backup(&self, timeline: u32) -> Miss {
        Miss::new(match &self.recovery.backup {
            Some(id) => format!("timeline {timeline} does not descend from backup {id}"),
            None => format!("no backup leads to timeline {timeline}"),
        })
    }

    fn describe(&self, asked: u32, way: Way<'_>) -> Result<RecoveryPlan> {
        let Way { backup, route, stop } = way;
        let has_other_history = self.has_other_history(backup)?;
        if self.recovery.target != RecoveryTarget::Immediate
            && (has_other_history || self.has_other_wal(backup)?)
        {
            return self.refuse(format!(
                "backup {} and the archive are of two servers that both wrote a timeline {}; take \
                 that backup alone with --target-immediate, or follow the archive from another \
                 with --backup",
                backup.id, backup.end_timeline
            ));
        }
        let is_open = stop == RecoveryTarget::End;
        let (timeline, wal) = match stop {
            RecoveryTarget::Immediate => (backup.end_timeline, Vec::new()),
            RecoveryTarget::End => (asked, route.files),
            _ => (route.timeline, route.files),
        };
        Ok(RecoveryPlan {
            chain: self.inventory.catalog.chain(&backup.id)?.into_iter().cloned().collect(),
            timeline,
            asked_timeline: asked,
            fork: route.fork,
            timeline_setting: self.timeline_setting(backup, timeline, is_open),
            stop,
            wal,
            has_archive: self.inventory.has_archive(),
            has_other_history,
            warnings: self.warnings(backup, asked),
        })
    }

    fn timeline_setting(&self, backup: &BackupRecord, timeline: u32, is_open: bool) -> String {
        let archived = &self.inventory.history_times;
        // A standby should follow later failovers. The server finds the latest by counting upward.
        let counted = (backup.end_timeline..u32::MAX).find(|it| !archived.contains_key(&(it + 1)));
        let follows =
            is_open && self.recovery.standby.is_some() && self.recovery.timeline.is_none();
        if follows && counted == Some(timeline) {
            "latest".into()
        } else if timeline == backup.end_timeline && !archived.contains_key(&timeline) {
            "current".into()
        } else {
            timeline.to_string()
        }
    }

    fn warnings(&self, backup: &BackupRecord, timeline: u32) -> Vec<String> {
        let (inventory, recovery) = (self.inventory, self.recovery);
        let mut warnings = Vec::new();
        if recovery.target != RecoveryTarget::End || recovery.backup.is_some() {
            return warnings;
        }
        let newer = inventory.catalog.backups().iter().filter(|it| it.end_time > backup.end_time);
        let passed_over = newer.filter(|it| inventory.leads_to(it, timeline));
        let broken = passed_over.filter_map(|it| inventory.catalog.chain(&it.id).err());
        warnings.extend(broken.map(|error| format!("{error}; an older one and more WAL are used")));
        if let Some(other) = inventory.last_written().filter(|it| *it != timeline)
            && recovery.timeline.is_none()
        {
            warnings.push(format!(
                "timeline {timeline} is the highest, but timeline {other} was written later, at {}; \
                 --target-timeline {other} recovers that one",
                format_time(inventory.activity[&other])
            ));
        }
        warnings
    }
}
