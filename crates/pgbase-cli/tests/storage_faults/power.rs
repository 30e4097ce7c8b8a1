//! Power cuts, and the order of syncs that makes any of them harmless.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use pgbase_testkit::{FileSystem, effort};

use crate::calls::{CHANGES, Call, Step};
use crate::delta::check_first_steps;
use crate::operation::{Operation, Work};
use crate::sweep::{Sweep, seeded};

for_each_operation!(a_power_cut, a_power_cut_without_syncs, the_order_of_syncs);

/// Both in a long sweep. Otherwise the operations share them out, by the seed.
fn file_systems() -> Vec<FileSystem> {
    let mut kinds = vec![FileSystem::Xfs, FileSystem::Ext4];
    seeded().shuffle(&mut kinds);
    kinds.truncate(effort());
    kinds
}

/// The run goes on after the cut, so that whatever it then reports is held against it too.
fn a_power_cut(operation: Operation) {
    for kind in file_systems() {
        let Some(mut sweep) = Sweep::on(kind, operation).and_then(Sweep::by_steps) else { return };
        let moments = sweep.moments(CHANGES, 1, 2);
        for moment in moments.iter().map(Some).chain([None]) {
            // A flushed log keeps names without their contents, which is the other danger.
            let flush_log = moment.is_some() && sweep.random.bool();
            let job = sweep.job((kind, moment, flush_log));
            let cut = || sweep.mount().shut_down(flush_log);
            let (outcome, struck) = match moment {
                Some(moment) => job.strike_at(moment, |_| {
                    cut();
                    None
                }),
                None => (job.run(""), None),
            };
            if struck.is_none() {
                cut();
                assert!(outcome.0.success(), "{}", outcome.1);
            }
            sweep.mount().mount_again();
            job.judge_remains(&outcome);
            sweep.count(&outcome);
        }
    }
}

/// Shows that the test above can fail.
fn a_power_cut_without_syncs(operation: Operation) {
    for kind in file_systems() {
        let Some(mut sweep) = Sweep::on(kind, operation.without_syncs()) else { return };
        // Anyone's `sync` saves a run by chance, so there are several tries.
        let is_lost = (0..10).any(|attempt| {
            let job = sweep.job((kind, attempt));
            let outcome = job.run("");
            assert!(outcome.0.success(), "{}", outcome.1);
            sweep.mount().cut_power(false);
            sweep.count(&outcome);
            job.check_complete().is_err()
        });
        assert!(is_lost, "{kind:?} lost nothing");
    }
}

/// Real file systems keep more than they promise. This one keeps only what was synced.
#[derive(Default)]
struct Unsynced(BTreeSet<PathBuf>);

impl Unsynced {
    fn follow(&mut self, Step { call, path, to }: &Step) {
        let parent = |path: &Path| path.parent().unwrap().to_owned();
        match call {
            // What the marker holds matters only to a message.
            Call::Create if path.ends_with("pgbase_unfinished") => _ = self.0.insert(parent(path)),
            _ if path.ends_with("pgbase_unfinished") && *call == Call::Write => {}
            Call::Create => self.0.extend([path.clone(), parent(path)]),
            Call::Write | Call::Truncate | Call::Allocate | Call::Permit => {
                self.0.insert(path.clone());
            }
            Call::Sync => _ = self.0.remove(path),
            Call::SyncFs => self.0.clear(),
            Call::Rename => {
                if self.0.remove(path) {
                    self.0.insert(to.clone());
                }
                self.0.extend([parent(path), parent(to)]);
            }
            Call::Remove => {
                self.0.remove(path);
                self.0.insert(parent(path));
            }
            _ => {}
        }
        // A link is part of its directory, and cannot be synced itself.
        self.0.retain(|path| !path.is_symlink());
    }
}

/// Finds the first step that comes before a sync which it needs.
fn check_order(work: Work, steps: &[Step]) -> Result<(), String> {
    let (mut unsynced, mut has_begun_naming) = (Unsynced::default(), false);
    let is_switch = |step: &Step| step.call == Call::Rename && step.to.ends_with("pg_control");
    let last_switch = steps.iter().rposition(is_switch);
    let mut awaits_switch = false;
    if work == Work::Delta {
        check_first_steps(steps)?;
    }
    for (index, step) in steps.iter().enumerate() {
        let is_rename = step.call == Call::Rename;
        let is_early = match work {
            Work::ReceiveWal => {
                let is_final = is_rename && step.to.extension().is_none_or(|it| it != "partial");
                is_final && unsynced.0.contains(&step.path)
            }
            Work::InPlace | Work::Delta if Some(index) == last_switch => !unsynced.0.is_empty(),
            // The marker may go only once the control file is sure to have its name.
            Work::Delta => {
                step.path.ends_with("pgbase_unfinished")
                    && step.call == Call::Remove
                    && !unsynced.0.is_empty()
            }
            Work::InPlace if is_switch(step) => unsynced.0.contains(&step.path),
            // The journal must be in force before the old backup is touched.
            Work::InPlace => {
                awaits_switch && !(step.call == Call::Sync && step.path.ends_with("global"))
            }
            _ => is_rename && !has_begun_naming && !unsynced.0.is_empty(),
        };
        if is_early {
            return Err(format!("{step:?} comes before the sync of {:?}", unsynced.0));
        }
        (has_begun_naming, awaits_switch) = (has_begun_naming || is_rename, is_switch(step));
        unsynced.follow(step);
    }
    match unsynced.0.first() {
        Some(path) => Err(format!("{path:?} is never synced")),
        None => Ok(()),
    }
}

fn the_order_of_syncs(operation: Operation) {
    for (operation, is_sound) in [(operation, true), (operation.without_syncs(), false)] {
        let Some(mut sweep) = Sweep::anywhere(operation).and_then(Sweep::by_steps) else { return };
        let (job, mut steps) = (sweep.job(operation), Vec::new());
        let outcome = job.run_by_steps(CHANGES, |step, _| {
            steps.push(step);
            None
        });
        assert!(outcome.0.success(), "{}", outcome.1);
        let verdict = check_order(operation.work, &steps);
        assert_eq!(verdict.is_ok(), is_sound, "{verdict:?}");
        sweep.count(&outcome);
    }
}
