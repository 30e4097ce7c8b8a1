//! Plays seeded histories of backups, failovers, kills and expiries against the plan.
//!
//! The judge shares no code with it: each timeline is a plain list of the segments in its history.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use pgbase_format::{Lsn, TimelineHistory, WalSegment, WalSegmentSize};

use super::Retention;
use super::plan::{Leased, Planner};
use crate::recovery::inventory::Inventory;
use crate::{ArchivedFile, BackupId, BackupRecord, Catalog, Needs, WalFile};

const SIZE: u64 = 16 << 20;
const HOUR: i64 = 3600;

#[derive(Clone, Default)]
struct Timeline {
    history: String,
    /// The segment at each position, and when it was written.
    segments: Vec<(WalSegment, Timestamp)>,
}

#[derive(Default)]
struct World {
    clock: i64,
    /// Timeline 1 is first.
    timelines: Vec<Timeline>,
    current: usize,
    files: Vec<ArchivedFile>,
    backups: Vec<BackupRecord>,
    /// Backups that have begun, and whose leases hold.
    running: Vec<BackupRecord>,
}

/// A timeline's index, and a position in it.
type Point = (usize, usize);

impl World {
    fn now(&self) -> Timestamp {
        Timestamp::from_second(self.clock).unwrap()
    }

    fn write_segment(&mut self) {
        self.clock += HOUR;
        let (now, timeline) = (self.now(), &mut self.timelines[self.current]);
        let start = Lsn(timeline.segments.len() as u64 * SIZE);
        let segment =
            WalSegment::containing(self.current as u32 + 1, start, WalSegmentSize::default());
        timeline.segments.push((segment, now));
        self.files.push(ArchivedFile::new(WalFile::Segment(segment), 1, now));
    }

    /// Whether the state of `backup` is one that the timeline went through.
    fn is_on(&self, backup: &BackupRecord, timeline: usize) -> bool {
        let at = self.timelines[timeline].segments.get((backup.end_lsn.0 / SIZE) as usize);
        at.is_some_and(|(segment, _)| segment.timeline() == backup.end_timeline)
    }

    fn begin_backup(&mut self, is_full: bool) {
        let parent = self.backups.iter().rfind(|it| !is_full && self.is_on(it, self.current));
        let parent = parent.map(|parent| parent.id.clone());
        let (start_time, timeline) = (self.now(), self.current as u32 + 1);
        let start = self.timelines[self.current].segments.len() as u64 * SIZE;
        self.write_segment();
        self.running.push(BackupRecord {
            parent,
            start_time,
            end_time: self.now(),
            start_lsn: Lsn(start + 40),
            end_lsn: Lsn(start + 400),
            start_timeline: timeline,
            end_timeline: timeline,
            ..BackupRecord::example(&format!("{:012}", self.clock))
        });
    }

    /// Begins a timeline in the middle of the segment at `position`.
    fn fork(&mut self, position: usize) {
        let mut segments = self.timelines[self.current].segments[..=position].to_vec();
        let parent = segments.pop().unwrap().0;
        let earlier = &self.timelines[parent.timeline() as usize - 1].history;
        let history = format!("{earlier}{}\t{}\n", parent.timeline(), Lsn(parent.start().0 + 80));
        self.timelines.push(Timeline { history, segments });
        self.current = self.timelines.len() - 1;
        self.files.push(ArchivedFile::new(
            WalFile::History(self.current as u32 + 1),
            1,
            self.now(),
        ));
        self.write_segment();
    }

    fn has_chain(&self, id: &BackupId) -> bool {
        let backup = self.backups.iter().find(|backup| backup.id == *id);
        backup.is_some_and(|it| it.parent.as_ref().is_none_or(|parent| self.has_chain(parent)))
    }

    fn stored(&self) -> BTreeSet<WalFile> {
        self.files.iter().map(|archived| archived.file).collect()
    }

    fn points_from(&self, backup: &BackupRecord, stored: &BTreeSet<WalFile>) -> BTreeSet<Point> {
        let mut points = BTreeSet::new();
        for timeline in (0..self.timelines.len()).filter(|it| self.is_on(backup, *it)) {
            let segments = self.timelines[timeline].segments.iter().enumerate();
            let later = segments.skip((backup.end_lsn.0 / SIZE) as usize);
            let whole = later.take_while(|(_, it)| stored.contains(&WalFile::Segment(it.0)));
            points.extend(whole.map(|(position, _)| (timeline, position)));
        }
        points
    }

    fn points(&self, is_counted: impl Fn(&BackupRecord) -> bool) -> BTreeSet<Point> {
        let (stored, counted) = (self.stored(), self.backups.iter().filter(|it| is_counted(it)));
        counted.flat_map(|backup| self.points_from(backup, &stored)).collect()
    }

    fn inventory(&self) -> Inventory {
        let parse = |(it, number): (&Timeline, u32)| {
            TimelineHistory::parse(number, it.history.as_bytes()).unwrap()
        };
        let histories = self.timelines.iter().zip(1..).skip(1).map(parse).collect();
        Inventory::new(Catalog::new(self.backups.clone()), &self.files, histories)
    }

    fn promised(&self, retention: Retention) -> BTreeSet<Point> {
        let all = self.points(|_| true);
        let mut promised = match retention {
            Retention::Window(window) => {
                let since = self.now().checked_sub(window).unwrap();
                let is_recent =
                    |(timeline, at): &Point| self.timelines[*timeline].segments[*at].1 >= since;
                all.iter().copied().filter(is_recent).collect()
            }
            Retention::FullBackups(count) => {
                let fulls = self.backups.iter().filter(|it| it.parent.is_none());
                let mut ends: Vec<_> = fulls.map(|full| full.end_time).collect();
                ends.sort();
                let since = ends.get(ends.len().saturating_sub(count as usize));
                self.points(|backup| Some(&backup.end_time) >= since)
            }
        };
        promised.extend(all.get(&(self.current, self.timelines[self.current].segments.len() - 1)));
        promised
    }

    /// Returns how much was removed.
    fn expire(&mut self, random: &mut fastrand::Rng) -> usize {
        let retention = match random.bool() {
            true => Retention::FullBackups(random.u32(1..4)),
            false => Retention::Window(Duration::from_secs(random.u64(1..30 * HOUR as u64))),
        };
        let restoring = random.choice(self.backups.clone()).filter(|_| random.u8(..4) == 0);
        let mut promised = self.promised(retention);
        let mut needs = Needs::new();
        for backup in self.running.iter().chain(&restoring) {
            needs = needs.backup(backup.id.clone());
            needs = backup.parent.iter().cloned().fold(needs, Needs::backup);
        }
        promised.extend(self.points(|it| Some(it) == restoring.as_ref()));
        let running_since = self.running.iter().map(|backup| backup.start_time).min();
        let leased = Leased { needs, running_since, is_unknown: false };
        let (inventory, before) = (self.inventory(), self.stored());
        let planner = Planner {
            inventory: &inventory,
            wal: &self.files,
            leased: &leased,
            retention,
            now: self.now(),
        };
        let plan = planner.plan(None);
        assert_eq!(planner.plan(Some(&plan.removal())), plan);

        // It may be killed after any deletion.
        let total = plan.backups.len() + plan.wal.len();
        let steps = if random.bool() { total } else { random.usize(..=total) };
        for id in plan.backups.iter().take(steps) {
            self.backups.retain(|backup| backup.id != *id);
            assert!(self.backups.iter().all(|backup| self.has_chain(&backup.id)));
        }
        for gone in plan.wal.iter().take(steps.saturating_sub(plan.backups.len())) {
            assert!(gone.file.segment().is_some());
            self.files.retain(|archived| archived != gone);
        }
        let left = self.points(|_| true);
        assert!(promised.is_subset(&left), "{retention:?} lost {:?}", promised.difference(&left));
        let after = self.stored();
        for backup in self.backups.iter().chain(&self.running) {
            assert_eq!(self.points_from(backup, &before), self.points_from(backup, &after));
        }
        if let (Retention::FullBackups(count), 1, true) =
            (retention, self.timelines.len(), leased.needs.backups.is_empty() && steps == total)
        {
            let parents: BTreeSet<_> = self.backups.iter().flat_map(|it| &it.parent).collect();
            let spare =
                self.backups.iter().filter(|it| it.parent.is_none() && !parents.contains(&it.id));
            assert!(spare.count() <= count as usize);
            let first = self.backups.iter().map(|backup| backup.start_lsn).min();
            assert!(
                after
                    .iter()
                    .all(|file| first.is_none() || file.segment().map(|it| it.end()) > first)
            );
        }
        steps
    }

    /// The routes that a restore would take reach just what the judge says.
    fn compare_routes(&self) {
        let (inventory, stored) = (self.inventory(), self.stored());
        for backup in &self.backups {
            let mut reached = BTreeSet::new();
            for timeline in inventory.timelines().filter(|it| inventory.leads_to(backup, *it)) {
                let index = timeline as usize - 1;
                for file in inventory.route(backup, timeline).files {
                    let segment = file.segment().unwrap();
                    let position = (segment.start().0 / SIZE) as usize;
                    assert_eq!(self.timelines[index].segments[position].0, segment);
                    reached.insert((index, position));
                }
            }
            assert_eq!(reached, self.points_from(backup, &stored));
        }
    }
}

fn play(seed: u64) -> usize {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut world = World { timelines: vec![Timeline::default()], ..World::default() };
    world.write_segment();
    let mut removed = 0;
    for _ in 0..80 {
        let length = world.timelines[world.current].segments.len();
        match random.u8(..40) {
            0..=13 => world.write_segment(),
            14..=22 => world.begin_backup(random.bool()),
            23..=30 => {
                let finished = world.running.drain(..).filter(|_| random.u8(..5) > 0);
                world.backups.extend(finished);
                assert!(world.backups.iter().all(|backup| world.has_chain(&backup.id)));
            }
            31 => world.fork(length - 1),
            // A restore to an earlier point, and then an old primary that goes on.
            32 => {
                let points = world.points(|_| true).into_iter().filter(|it| it.0 == world.current);
                if let Some((_, position)) = random.choice(points.collect::<Vec<_>>()) {
                    world.fork(position);
                }
            }
            33 => {
                world.current = random.usize(..world.timelines.len());
                world.write_segment();
            }
            _ => removed += world.expire(&mut random),
        }
    }
    world.compare_routes();
    removed
}

#[test]
fn every_promised_point_outlives_any_history() {
    let mut removed = 0;
    for seed in 0..300 * pgbase_testkit::effort() as u64 {
        let outcome = std::panic::catch_unwind(|| play(seed));
        removed += outcome.unwrap_or_else(|_| panic!("seed {seed}"));
    }
    assert!(removed > 0);
}
