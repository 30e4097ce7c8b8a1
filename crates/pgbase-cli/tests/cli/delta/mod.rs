//! `pgbase backup --delta`: the directory that it leaves, and those that it refuses.

mod contents;
mod refusals;
mod replicas;

use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_testkit::{Cluster, ClusterBuilder, Postgres, RunCommand, Scratch};

use crate::fixtures::roomy;
use crate::program::{Launch, backup};

#[derive(Clone, Copy, Debug)]
enum Via {
    Sql,
    SourceDir,
}

const BOTH: [Via; 2] = [Via::Sql, Via::SourceDir];

/// A cluster whose files change only when a test changes them.
fn quiet(postgres: &Postgres) -> ClusterBuilder {
    roomy(postgres).setting("autovacuum", "off")
}

/// A place for a copy of a cluster, with its tablespace beside it.
struct Copy {
    home: Scratch,
    data: PathBuf,
    space: PathBuf,
}

impl Copy {
    fn new() -> Self {
        let home = Scratch::new();
        Self { data: home.join("data"), space: home.join("space"), home }
    }

    /// A backup by the stock tool.
    fn of(source: &Cluster) -> Self {
        let copy = Self::new();
        let mut command = source.command("pg_basebackup");
        command.args(["-N", "-c", "fast", "-D"]).arg(&copy.data);
        command.args(mapping(source, &copy.space)).run();
        copy
    }

    fn update(&self, source: &Cluster, via: Via, flags: &str) -> Command {
        let mut command = delta(source, via, &self.data, flags);
        command.args(mapping(source, &self.space));
        command
    }

    /// The stock tool judges the contents, and a new backup of its making all else.
    #[track_caller]
    fn assert_equals_a_new_backup_of(&self, source: &Cluster) {
        source.postgres().verify_backup(&self.data).unwrap();
        let (ours, theirs) = (shape(self.home.path()), shape(Self::of(source).home.path()));
        let only = |one: &[String], other: &[String]| -> Vec<String> {
            one.iter().filter(|line| !other.contains(line)).cloned().collect()
        };
        assert_eq!((only(&ours, &theirs), only(&theirs, &ours)), (vec![], vec![]));
    }
}

fn delta(source: &Cluster, via: Via, directory: &Path, flags: &str) -> Command {
    let mut command = backup(source.port(), &format!("--delta --no-sync {flags} -D"));
    command.arg(directory);
    if let Via::SourceDir = via {
        command.arg("--source-dir").arg(source.data_dir());
    }
    command
}

/// The flag that moves the source's one outside tablespace, if it has one.
fn mapping(source: &Cluster, to: &Path) -> Option<String> {
    let locations = source.sql("SELECT pg_tablespace_location(oid) FROM pg_tablespace");
    let location = locations.lines().find(|line| line.starts_with('/'))?;
    Some(format!("-T{location}={}", to.display()))
}

/// Each entry's path, type, mode and number of names, without the WAL that only one backup needs.
fn shape(tree: &Path) -> Vec<String> {
    let mut find = Command::new("find");
    find.arg(tree).args(["-regextype", "posix-extended", "!", "-regex", ".*/[0-9A-F]{24}(.done)?"]);
    let listed = find.args(["-type", "f", "-printf", "%P f %m %n\n", "-o", "!", "-type", "f"]);
    listed.args(["-printf", "%P %y %m\n"]).run().lines().map(String::from).collect()
}

/// Differs after any change to a name, a mode or contents in the tree.
fn fingerprint(tree: &Path) -> String {
    Command::new("find").arg(tree).args(["-mindepth", "1", "-printf", "%p %s %C@\n"]).run()
}

/// Expects `command` to be refused, and its dry run too, with no change below `tree`.
#[track_caller]
fn assert_refused(mut command: Command, tree: &Path, words: &[&str]) {
    let before = fingerprint(tree);
    command.fails_naming(words);
    command.arg("--dry-run").fails_naming(words);
    assert!(before == fingerprint(tree), "{tree:?} was changed");
}

fn shell(directory: &Path, script: &str) {
    Command::new("sh").current_dir(directory).args(["-ec", script]).run();
}
