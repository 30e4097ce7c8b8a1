//! Writing to a repository under faults. Whatever happens, every listed backup restores, a success is
//! listed, and the next run needs no help.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use fastrand::Rng;
use pgbase_testkit::{FileSystem, Mount, RunCommand, Scratch, effort};
use rustix::process::{Signal, kill_process};
use serde_json::Value;

use crate::calls::{CHANGES, Held, Step};
use crate::fixture::Fixture;
use crate::job::Outcome;
use crate::program::{Launch, assert_names, pgbase};
use crate::steps::{Answer, can_hold_calls, run_by_steps};
use crate::sweep::usage;

/// `merge` follows an incremental backup, so that it has a chain.
const RUNS: [&str; 4] = ["--full", "--incremental -j 2", "merge", "--full -j 2"];

struct Scene {
    fixture: &'static Fixture,
    repository: PathBuf,
    mount: Mount,
    random: Rng,
    /// Those that have been listed, and have restored.
    backups: Vec<String>,
}

impl Scene {
    fn new(kind: FileSystem, seed: u64) -> Option<Self> {
        let (fixture, mount) = (Fixture::get()?, Mount::in_memory(kind, 400)?);
        let repository = mount.path().join("repo");
        pgbase("repo init --repo").arg(&repository).run();
        let random = Rng::with_seed(seed + effort() as u64);
        can_hold_calls().then_some(Self { fixture, repository, mount, random, backups: Vec::new() })
    }

    fn repo(&self, arguments: &str) -> Command {
        let mut command = pgbase(&format!("repo {arguments} --repo"));
        command.arg(&self.repository);
        command
    }

    fn command(&self, run: &str) -> Command {
        if run == "merge" {
            self.repo(run)
        } else {
            self.fixture.back_up_into(&self.repository, run)
        }
    }

    /// Runs with `strike` deciding the step with this number. Gives the count of steps too.
    fn strike_at(
        &self,
        run: &str,
        number: usize,
        strike: &impl Fn(&Self, Held<'_>) -> Answer,
    ) -> (Outcome, usize) {
        let (is_ours, mut seen) = (|step: &Step| step.path.starts_with(&self.repository), 0);
        let outcome = run_by_steps(self.command(run), CHANGES, is_ours, |step, held| {
            seen += 1;
            (seen - 1 == number).then(|| println!("{run}: struck at {step:?}"))?;
            strike(self, held)
        });
        (outcome, seen)
    }

    /// Strikes each kind of run once for each unit of effort. `judge` gets the runs that were struck.
    fn sweep(
        mut self,
        strike: impl Fn(&Self, Held<'_>) -> Answer,
        judge: impl Fn(&Self, &Outcome),
    ) {
        let (outcome, steps) = self.strike_at(RUNS[0], usize::MAX, &strike);
        self.check(&outcome);
        let mut failures = 0;
        for round in 0..RUNS.len() * effort() {
            let run = RUNS[round % RUNS.len()];
            if run == "merge" {
                let outcome = self.command("--incremental").launch().finish();
                assert!(outcome.0.success(), "{}", outcome.1);
                self.check(&outcome);
            }
            // The last steps are where a run turns into a backup.
            let earliest = if self.random.bool() { steps.saturating_sub(15) } else { 0 };
            let number = self.random.usize(earliest..steps);
            let (outcome, seen) = self.strike_at(run, number, &strike);
            if seen > number {
                judge(&self, &outcome);
            } else {
                assert!(outcome.0.success(), "{}", outcome.1);
            }
            failures += usize::from(!outcome.0.success());
            self.check(&outcome);
        }
        assert!(failures > 0);
        self.finish();
    }

    /// Expects the earlier backups, a new one after a success, and that any new one restores.
    #[track_caller]
    fn check(&mut self, (status, said): &Outcome) {
        let listed: Value = serde_json::from_str(&self.repo("list --json").run()).unwrap();
        let ids = listed["backups"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap());
        let (old, new): (Vec<_>, Vec<_>) =
            ids.partition(|id| self.backups.iter().any(|it| it == id));
        assert_eq!(old.len(), self.backups.len(), "a backup is gone: {said}");
        assert!(new.len() == 1 || (new.is_empty() && !status.success()), "{new:?}: {said}");
        for id in new {
            self.restore(id);
            self.backups.push(id.into());
        }
    }

    #[track_caller]
    fn restore(&self, id: &str) -> Scratch {
        let home = Scratch::new();
        let mut restore = self.repo(&format!("restore -N --backup {id}"));
        for (number, old) in self.fixture.tablespaces.iter().enumerate() {
            restore.arg(format!("-T{}={}/{number}", old.display(), home.path().display()));
        }
        restore.arg("-D").arg(home.join("data")).run();
        self.fixture.source.postgres().verify_backup(home.join("data")).unwrap();
        home
    }

    fn finish(mut self) {
        let outcome = self.command("").launch().finish();
        assert!(outcome.0.success(), "{}", outcome.1);
        self.mount.cut_power(false);
        self.check(&outcome);
        self.repo("verify").run();
        let home = self.restore(self.backups.last().unwrap());
        self.fixture.assert_has_the_data(&self.fixture.source.postgres().boot(home.join("data")));
    }
}

#[test]
fn a_kill() {
    let Some(scene) = Scene::new(FileSystem::Ext4, 1) else { return };
    let kill = |_: &Scene, held: Held<'_>| {
        kill_process(held.process(), Signal::KILL).unwrap();
        None
    };
    scene.sweep(kill, |_, (status, _)| assert_eq!(status.code(), None));
}

/// The run goes on after the cut, so that whatever it then reports is held against it too.
#[test]
fn a_power_cut() {
    for (kind, flush_log) in [(FileSystem::Xfs, false), (FileSystem::Ext4, true)] {
        let Some(scene) = Scene::new(kind, 2) else { return };
        let cut = |scene: &Scene, _: Held<'_>| {
            scene.mount.shut_down(flush_log);
            None
        };
        scene.sweep(cut, |scene, _| scene.mount.mount_again());
    }
}

#[test]
fn a_failed_change() {
    let Some(scene) = Scene::new(FileSystem::Ext4, 3) else { return };
    let names_the_cause = |scene: &Scene, (status, said): &Outcome| {
        if !status.success() {
            assert_names(said, &["(os error 5)", scene.repository.to_str().unwrap()]);
        }
    };
    scene.sweep(|_, _| Some(Err(libc::EIO)), names_the_cause);
}

#[test]
fn a_full_disk() {
    let Some(mut scene) = Scene::new(FileSystem::Ext4, 4) else { return };
    let free = |scene: &Scene| usage(&scene.mount).f_bavail * usage(&scene.mount).f_frsize;
    let (before, outcome) = (free(&scene), scene.command("").launch().finish());
    scene.check(&outcome);
    let (need, ballast) = (before - free(&scene), scene.mount.path().join("ballast"));
    for _ in 0..2 * effort() {
        let length = free(&scene) - scene.random.u64(100_000..need * 3 / 4);
        let file = File::create(&ballast).unwrap();
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, length).unwrap();
        let outcome = scene.command("--full").launch().finish();
        assert_names(&outcome.1, &["no space left", scene.repository.to_str().unwrap()]);
        scene.check(&outcome);
        // The earlier backup must restore from the full disk, and the failed one take no room.
        scene.restore(&scene.backups[0]);
        assert_eq!(fs::read_dir(scene.repository.join("backups")).unwrap().count(), 1);
        fs::remove_file(&ballast).unwrap();
    }
    scene.finish();
}
