//! One directory that `--delta` brings up to date again and again, from whatever branch is current.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use pgbase_testkit::{Contents, RunCommand, Scratch};

use super::super::backups::mappings;
use super::super::hold::{Hold, Outcome};
use super::super::refusal::Cause;
use super::super::server::{Server, entries, links};
use super::Story;
use crate::program::{Launch, backup};

impl Story<'_> {
    /// Crashes a primary that is being left behind, and makes its files the next to be updated.
    pub(super) fn retire(&mut self, mut old: Server) {
        old.cluster.crash();
        self.mirror = Scratch::new();
        let data = self.mirror.join("data");
        Command::new("cp").arg("-a").arg(old.cluster.data_dir()).arg(&data).run();
        for (oid, location) in old.linked_tablespaces() {
            let (new, link) = (self.mirror.join(&oid), data.join("pg_tblspc").join(&oid));
            Command::new("cp").arg("-a").args([&location, &new]).run();
            fs::remove_file(&link).unwrap();
            symlink(new, link).unwrap();
        }
    }

    /// A run that is refused for a cause leaves its work for the next.
    pub(super) fn update_mirror(&mut self) {
        let from_standby = self.standby.is_some() && self.dice.chance(50);
        let source = self.standby.as_ref().filter(|_| from_standby).unwrap_or(&self.primary);
        if from_standby {
            source.settle_with(&self.primary);
        }
        let data = self.mirror.join("data");
        let wal_method = if self.dice.chance(35) { "fetch" } else { "stream" };
        let mut command = backup(source.cluster.port(), &format!("--delta -X {wal_method} -D"));
        command.arg(&data).args(mappings(&source.linked_tablespaces(), &self.mirror));
        let reader = if self.dice.chance(40) { "local" } else { "SQL" };
        if reader == "local" {
            command.arg("--source-dir").arg(source.cluster.data_dir());
        }
        self.steps.note(format!("delta, {reader}: {command:?}"));

        let hold = self.dice.chance(55).then(|| {
            let files = source.files_to_hold_at();
            Hold::new(source, self.dice.pick::<std::path::PathBuf>(&files))
        });
        let mut running = command.launch();
        let outcome = hold.map(|it| it.during(&mut running, || self.meddle(from_standby)));
        let (status, said) = running.finish();
        self.steps.note(format!("end of the delta, {status}: {said}"));
        self.remove_unlinked_tablespaces();
        let causes = match outcome {
            None | Some(Outcome::NeverHeld) => Vec::new(),
            Some(Outcome::Held(causes)) => causes,
            Some(Outcome::Escaped) => return self.tally.count("deltas", "not judged"),
        };
        if !status.success() {
            assert!(!data.join("global/pg_control").exists(), "a failed delta can be started");
            return self.tally.count("deltas", format!("{:?}", Cause::named_in(&said, &causes)));
        }

        self.postgres.verify_backup(&data).unwrap_or_else(|why| panic!("{why}"));
        let _of_a_standby = fs::remove_file(data.join("standby.signal"));
        let mut booted = self.postgres.boot(&data);
        Contents::of(&self.primary.cluster).assert_restored_in(&booted);
        booted.sql("CREATE TABLE only_in_the_mirror AS SELECT 1");
        booted.crash();
        self.tally.count("deltas", format!("{reader}, booted with the source's rows"));
    }

    /// An update leaves the directory of a dropped tablespace, whose OID another branch may use.
    fn remove_unlinked_tablespaces(&self) {
        let data = self.mirror.join("data");
        let mut kept: Vec<_> = links(&data).into_iter().map(|(_, location)| location).collect();
        kept.push(data);
        for directory in entries(self.mirror.path()).iter().filter(|it| !kept.contains(it)) {
            fs::remove_dir_all(directory).unwrap();
        }
    }
}
