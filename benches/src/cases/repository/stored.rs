//! One cluster, and a repository of each tool for it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;

use pgbase_testkit::{Postgres, RunCommand, Scratch};

use crate::bench::Bench;
use crate::bucket::Bucket;
use crate::case::Contender;
use crate::cases::backup::Source;
use crate::cases::codecs;
use crate::pgbackrest::{self, PgBackRest};
use crate::{Result, disk};

#[derive(Clone, Copy)]
pub enum Data {
    Pgbench,
    Mixed,
}

impl Data {
    pub fn source(self, bench: &Bench) -> Result<Source<'_>> {
        let postgres = Postgres::find(pgbackrest::SERVER)?;
        let cluster = match self {
            Self::Pgbench => bench.pgbench(&postgres, bench.scale())?,
            Self::Mixed => codecs::mixed(bench, &postgres)?,
        };
        Ok(Source { bench, cluster: Rc::new(cluster) })
    }
}

/// The commands of both tools.
pub struct Tools<'a> {
    bench: &'a Bench,
    conninfo: String,
    data_dir: PathBuf,
    our_repository: OsString,
    bucket: Option<&'static Bucket>,
    pub peer: PgBackRest,
}

impl<'a> Tools<'a> {
    /// With repositories in these directories.
    pub fn new(source: &Source<'a>, ours: &Path, peers: &Path) -> Result<Self> {
        let peer = PgBackRest::new(&source.cluster)?
            .in_directory(peers)
            .with("process-max", "2")
            .with("compress-type", "zst")
            .with("repo1-bundle", "y")
            .with("archive-check", "n")
            .with("start-fast", "y");
        Ok(Self {
            bench: source.bench,
            conninfo: source.cluster.conninfo(),
            data_dir: source.cluster.data_dir().into(),
            our_repository: ours.into(),
            bucket: None,
            peer,
        })
    }

    fn in_bucket(self, bucket: &'static Bucket) -> Self {
        let peer = self.peer.in_bucket(bucket, &bucket.prefix());
        Self { our_repository: bucket.prefix().url().into(), bucket: Some(bucket), peer, ..self }
    }

    pub fn ours(&self, subcommand: &str) -> Command {
        let mut command = self.bench.pgbase("repo");
        command.args([subcommand, "--repo"]).arg(&self.our_repository);
        if let Some(bucket) = self.bucket {
            bucket.admit(&mut command);
        }
        command
    }

    pub fn our_backup(&self, is_local: bool) -> Command {
        let mut command = self.ours("backup");
        command.args(["--full", "-c", "fast", "-d", &self.conninfo]);
        if is_local {
            command.args(["-j", "2", "--source-dir"]).arg(&self.data_dir);
        }
        command
    }

    pub fn peers_backup(&self) -> Command {
        let mut command = self.peer.command("backup");
        command.arg("--type=full");
        command
    }
}

/// A full backup by each tool, of a server that has since stopped.
pub struct Stored<'a> {
    pub tools: Tools<'a>,
    pub postgres: Postgres,
    pub bytes: u64,
    home: Scratch,
}

impl<'a> Stored<'a> {
    pub fn new(bench: &'a Bench, data: Data, bucket: Option<&'static Bucket>) -> Result<Rc<Self>> {
        let (source, home) = (data.source(bench)?, Scratch::inside(bench.work_dir()));
        let tools = Tools::new(&source, &home.join("ours"), &home.join("peer"))?;
        let mut tools = bucket.into_iter().fold(tools, Tools::in_bucket);
        tools.ours("init").try_run()?;
        tools.our_backup(true).try_run()?;
        tools.peer.command("stanza-create").try_run()?;
        tools.peers_backup().try_run()?;
        // The server's own directory goes with it.
        tools.peer = tools.peer.with("lock-path", home.join("locks"));
        let (postgres, bytes) = (source.cluster.postgres().clone(), source.bytes()?);
        Ok(Rc::new(Self { tools, postgres, bytes, home }))
    }

    pub fn our_restore(&self, output: &Path) -> Command {
        let mut command = self.tools.ours("restore");
        command.args(["-j", "2", "-D"]).arg(output);
        command
    }

    pub fn peers_restore(&self, output: &Path) -> Command {
        self.tools.peer.clone().with("pg1-path", output).command("restore")
    }

    /// Each run finds the repository in the page cache.
    pub fn warmed(self: &Rc<Self>, contender: Contender<'a>) -> Contender<'a> {
        let stored = Rc::clone(self);
        contender.before(move || disk::warm(stored.home.path()))
    }
}
