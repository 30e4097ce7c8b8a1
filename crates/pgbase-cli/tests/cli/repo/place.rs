//! A repository that the command finds through its environment, and room to restore it.

use std::path::PathBuf;
use std::process::Command;

use pgbase_testkit::{Cluster, RunCommand, Scratch};
use serde_json::Value;

use crate::program::{Launch, pgbase};

pub struct Place {
    variables: Vec<(&'static str, String)>,
    scratch: Scratch,
}

impl Place {
    /// A repository in the directory `repo`.
    pub fn new(init_flags: &str) -> Self {
        Self::with_variables(init_flags, Vec::new())
    }

    /// `variables` may name another repository, and its keys.
    pub fn with_variables(init_flags: &str, variables: Vec<(&'static str, String)>) -> Self {
        let place = Self { variables, scratch: Scratch::new() };
        place.command(&format!("init {init_flags}")).succeeds();
        place
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.join(name)
    }

    /// `pgbase repo`, in this place's directory.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = pgbase(&format!("repo {arguments}"));
        command.env("PGBASE_REPO", self.path("repo")).envs(self.variables.iter().cloned());
        command.current_dir(self.scratch.path());
        command
    }

    /// `pgbase repo backup`. The flag `--local` stands for the server's `--source-dir`.
    pub fn backup(&self, server: &Cluster, flags: &str) -> Command {
        let (port, others) = (server.port(), flags.replace("--local", ""));
        let mut command =
            self.command(&format!("backup -h 127.0.0.1 -p {port} -U postgres -c fast {others}"));
        if flags.contains("--local") {
            command.arg("--source-dir").arg(server.data_dir());
        }
        command
    }

    /// Takes a backup, and gives its report.
    #[track_caller]
    pub fn back_up(&self, server: &Cluster, flags: &str) -> Value {
        report(&mut self.backup(server, flags))
    }

    #[track_caller]
    pub fn list(&self) -> Vec<Value> {
        report(&mut self.command("list"))["backups"].as_array().unwrap().clone()
    }

    /// Restores into `name`, has the stock tool verify that, and waits until it takes writes.
    #[track_caller]
    pub fn restore(&self, like: &Cluster, name: &str, flags: &str) -> Cluster {
        self.command(&format!("restore -N -D {name} {flags}")).succeeds();
        self.boot(like, name)
    }

    #[track_caller]
    pub fn boot(&self, like: &Cluster, name: &str) -> Cluster {
        like.postgres().verify_backup(self.path(name)).unwrap();
        let copy = like.postgres().boot(self.path(name));
        copy.wait_for("SELECT NOT pg_is_in_recovery()");
        copy
    }
}

/// Runs `command` with `--json`, and gives its last object.
#[track_caller]
pub fn report(command: &mut Command) -> Value {
    serde_json::from_str(command.arg("--json").run().lines().last().unwrap()).unwrap()
}

/// The id of the backup that a report is about.
pub fn id(report: &Value) -> &str {
    report["backup"]["id"].as_str().unwrap()
}
