//! Taking a backup of any kind.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;

use pgbase_format::{Lsn, manifest};
use pgbase_testkit::{Contents, Dice, Scratch, Steps};

use super::server::{Server, links};
use crate::program::{Launch, Running, backup, pgbase};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Plain,
    Tar,
    /// One archive on standard output, which is kept unpacked.
    Piped,
}

/// Who reads the cluster's files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reader {
    Server,
    Local,
    /// `--jobs`, over SQL connections.
    Sql,
}

/// A backup that is about to be taken, or under way.
pub struct Attempt {
    pub reader: Reader,
    pub format: Format,
    pub compression: &'static str,
    pub wal_method: &'static str,
    pub parent: Option<Rc<Backup>>,
    tablespaces: Vec<(String, PathBuf)>,
    home: Scratch,
}

/// A backup that succeeded.
pub struct Backup {
    pub number: usize,
    pub directory: PathBuf,
    pub is_tar: bool,
    pub parent: Option<Rc<Backup>>,
    /// The OID of each linked tablespace, and the path by which `-T` names it.
    pub tablespaces: Vec<(String, PathBuf)>,
    pub contents: Contents,
    /// The numbers of the backups that its source had lived through, oldest first, and its own.
    pub past: Vec<usize>,
    _home: Scratch,
}

impl Attempt {
    pub fn choose(dice: &mut Dice, source: &Server, parent: Option<Rc<Backup>>) -> Self {
        let reader = match dice.below(100) {
            0..20 => Reader::Local,
            20..50 => Reader::Sql,
            _ => Reader::Server,
        };
        let format = match dice.below(10) {
            0..2 if !source.has_tablespaces() => Format::Piped,
            0..4 => Format::Tar,
            _ => Format::Plain,
        };
        let mut compressions = vec!["none"; 3];
        if format != Format::Plain {
            compressions.extend(["client-lz4", "client-zstd:1", "client-gzip:1"]);
        }
        if reader == Reader::Server && format != Format::Piped {
            match source.cluster.postgres().major() {
                ..15 => {}
                // Some builds of these have no other method.
                15..17 => compressions.push("server-gzip:1"),
                17.. => compressions.extend(["server-lz4", "server-zstd:1"]),
            }
        }
        Self {
            reader,
            format,
            compression: dice.pick::<&str>(&compressions),
            wal_method: if dice.chance(35) { "fetch" } else { "stream" },
            parent,
            tablespaces: source.linked_tablespaces(),
            home: Scratch::new(),
        }
    }

    pub fn launch(&self, source: &Server, steps: &Steps) -> Running {
        let flags = format!("-Z {} -X {}", self.compression, self.wal_method);
        let mut command = backup(source.cluster.port(), &flags);
        match self.reader {
            Reader::Server => {}
            Reader::Local => _ = command.arg("--source-dir").arg(source.cluster.data_dir()),
            Reader::Sql => _ = command.arg("--jobs=3"),
        }
        if let Some(parent) = &self.parent {
            command.arg("-i").arg(parent.directory.join("backup_manifest"));
        }
        match self.format {
            Format::Plain => command
                .args(mappings(&self.tablespaces, &self.home))
                .arg("-D")
                .arg(self.directory()),
            Format::Tar => command.args(["-Ft", "-D"]).arg(self.directory()),
            Format::Piped => command.args(["-Ft", "-D", "-"]),
        };
        note(steps, &command);
        command.launch_into(File::create(self.home.join("stdout")).unwrap())
    }

    pub fn directory(&self) -> PathBuf {
        self.home.join("backup")
    }

    /// Verifies what a run that succeeded has left.
    pub fn keep(self, past: Vec<usize>, contents: Contents, steps: &Steps) -> Backup {
        let directory = self.directory();
        if self.format == Format::Piped {
            run(steps, pgbase("extract").arg(self.home.join("stdout")).arg("-C").arg(&directory));
        }
        run(steps, pgbase("verify").arg(&directory));
        let is_tar = self.format == Format::Tar;
        let tablespaces = if is_tar { self.tablespaces } else { links(&directory) };
        let (number, parent) = (*past.last().unwrap(), self.parent);
        Backup { number, directory, is_tar, parent, tablespaces, contents, past, _home: self.home }
    }
}

impl Backup {
    /// The backups that a restore needs, from the full one to this.
    pub fn chain(&self) -> Vec<&Self> {
        let mut chain: Vec<_> =
            std::iter::successors(Some(self), |it| it.parent.as_deref()).collect();
        chain.reverse();
        chain
    }

    /// Combines its chain into `data`, with each tablespace beside that under its OID.
    pub fn combine_into(&self, data: &Path, steps: &Steps) {
        run(steps, &mut self.combine_command(data));
    }

    /// What `combine` says, if it refuses its chain.
    pub fn refusal_by_combine(&self, steps: &Steps) -> Option<String> {
        let home = Scratch::new();
        let mut command = self.combine_command(&home.join("data"));
        note(steps, &command);
        let (status, said) = command.launch().finish();
        (!status.success()).then_some(said)
    }

    fn combine_command(&self, data: &Path) -> Command {
        let mut command = pgbase("combine -o");
        command.arg(data).args(mappings(&self.tablespaces, data.parent().unwrap()));
        command.args(self.chain().iter().map(|it| &it.directory));
        command
    }

    /// The full backup that its chain combines to.
    pub fn combined(self, steps: &Steps) -> Self {
        let home = Scratch::new();
        let directory = home.join("backup");
        self.combine_into(&directory, steps);
        let tablespaces = links(&directory);
        Self { directory, is_tar: false, parent: None, tablespaces, _home: home, ..self }
    }

    /// Where its WAL starts and ends.
    pub fn wal(&self) -> (Lsn, Lsn) {
        let file = File::open(self.directory.join("backup_manifest")).unwrap();
        let summary = manifest::read(file, |_| Ok::<_, pgbase_format::Error>(())).unwrap();
        let ranges = summary.wal_ranges().iter();
        (ranges.clone().map(|it| it.start).min().unwrap(), ranges.map(|it| it.end).max().unwrap())
    }
}

/// The `-T` flags that put each tablespace into `home`, under its OID.
pub fn mappings(tablespaces: &[(String, PathBuf)], home: impl AsRef<Path>) -> Vec<String> {
    let home = home.as_ref().display();
    tablespaces.iter().map(|(oid, old)| format!("-T{}={home}/{oid}", old.display())).collect()
}

/// Runs a command that has no cause to fail.
#[track_caller]
pub fn run(steps: &Steps, command: &mut Command) {
    note(steps, command);
    command.succeeds();
}

fn note(steps: &Steps, command: &Command) {
    let arguments: Vec<_> = command.get_args().map(|it| it.to_string_lossy()).collect();
    steps.note(format!("  pgbase {}", arguments.join(" ")));
}
