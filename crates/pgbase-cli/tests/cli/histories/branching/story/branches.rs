//! Where a history forks: promotions, and restores that become the source.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use pgbase_format::Lsn;
use pgbase_testkit::Change;

use super::{Backup, Story};

/// The WAL segments of a history are 1 MiB.
const SEGMENT_BITS: u32 = 20;

impl Story<'_> {
    /// Replaces the primary by its standby. With `splits`, the old one is first changed and backed
    /// up once more, on a branch that ends there.
    pub(super) fn promote(&mut self, splits: bool) {
        self.happens(if splits { "promotion while the old primary goes on" } else { "promotion" });
        let standby = self.standby.take().unwrap();
        standby.catch_up_with(&self.primary);
        standby.promote();
        if splits {
            let shared = self.past.len();
            self.change_a_few_things();
            let parent = self.choose_parent();
            self.back_up(parent);
            self.past.truncate(shared);
            self.steps.note("the promoted standby becomes the source");
        }
        let old = std::mem::replace(&mut self.primary, standby);
        self.retire(old);
        self.note_new_timeline();
    }

    fn note_new_timeline(&mut self) {
        self.is_newly_promoted = true;
        // A server never summarizes the header of the WAL page with which a timeline starts, and
        // takes that for a gap.
        if self.primary.timeline_starts_a_page() {
            self.primary.unsummarized = self.past.len();
        }
    }

    /// Goes on in a restore of an earlier backup. May return a backup that this abandons, to be
    /// offered as the next one's parent.
    pub(super) fn go_back(&mut self) -> Option<Rc<Backup>> {
        let backup = Rc::clone(self.dice.pick(&self.backups));
        let on_new_timeline = self.dice.chance(35);
        self.go_on_in(&backup, on_new_timeline);
        // Two restores of one backup are the branches that are hardest to tell apart.
        if self.has_incrementals() && self.dice.chance(30) {
            self.change_a_few_things();
            let parent = self.dice.chance(50).then(|| Rc::clone(&backup));
            self.back_up(parent);
            self.go_on_in(&backup, on_new_timeline);
        }

        let abandoned: Vec<_> =
            self.backups.iter().filter(|it| !self.past.contains(&it.number)).cloned().collect();
        if abandoned.is_empty() || !self.has_incrementals() || self.dice.chance(25) {
            return None;
        }
        let abandoned = Rc::clone(self.dice.pick(&abandoned));
        self.overtake(&abandoned);
        Some(abandoned)
    }

    fn go_on_in(&mut self, backup: &Backup, on_new_timeline: bool) {
        let timeline = if on_new_timeline { "a new" } else { "the same" };
        self.happens(&format!("a restore becomes the source, on {timeline} timeline"));
        self.standby = None;
        wait_for_next_second();
        let restored = self.restore(backup, on_new_timeline);
        let old = std::mem::replace(&mut self.primary, restored);
        self.retire(old);
        self.past.clone_from(&backup.past);
        if on_new_timeline {
            self.note_new_timeline();
        }
    }

    /// Moves the WAL past a backup of another branch, often with a checkpoint or a backup at the very
    /// place where that one started.
    fn overtake(&mut self, abandoned: &Backup) {
        let (start, end) = abandoned.wal();
        self.steps.note(format!("the WAL passes backup {}, {start} to {end}", abandoned.number));
        self.workload.apply(&self.primary.cluster, Change::Update);
        if self.advance_wal_to(Lsn(start.0 - (1 << SEGMENT_BITS))) {
            match self.dice.below(4) {
                0 => self.back_up(self.newest_ancestor()),
                1 | 2 => {
                    self.happens("a checkpoint where an abandoned backup starts");
                    self.advance_wal_to(start);
                    self.workload.apply(&self.primary.cluster, Change::Checkpoint);
                }
                _ => {}
            }
        }
        self.advance_wal_to(end);
        // The server then no longer knows where its recovery ended.
        if self.dice.chance(50) {
            self.restart();
        }
    }

    /// Switches WAL segments until the one that holds `goal`. False if the WAL is past that already.
    fn advance_wal_to(&self, goal: Lsn) -> bool {
        let (now, goal) = (self.primary.wal_position().0 >> SEGMENT_BITS, goal.0 >> SEGMENT_BITS);
        let mut client = self.primary.sql();
        for _ in now..goal {
            client.rows("SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()");
        }
        now <= goal
    }
}

/// Labels and manifests give times in whole seconds, and nobody restores a backup within the very
/// second of another.
fn wait_for_next_second() {
    let past = SystemTime::UNIX_EPOCH.elapsed().unwrap().subsec_millis();
    // The clock that dates files runs a few milliseconds behind.
    std::thread::sleep(Duration::from_millis(u64::from(1020 - past)));
}
