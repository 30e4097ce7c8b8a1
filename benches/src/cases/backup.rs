//! Contenders and checks that the backup cases share.

use std::process::Command;
use std::rc::Rc;

use pgbase_testkit::{Cluster, RunCommand};

use crate::bench::Bench;
use crate::case::Contender;
use crate::{Result, disk};

/// Stands for [`Bench::output`] among a command's flags.
const OUTPUT: &str = "OUT";

pub const DISCARD: &str = "-t client-blackhole -X none";
/// The peer's way to discard is its standard output.
pub const STOCK_DISCARD: &str = "-Ft -D - -X none";

/// A cluster to back up, which runs while any contender lives.
pub struct Source<'a> {
    pub bench: &'a Bench,
    pub cluster: Rc<Cluster>,
}

impl<'a> Source<'a> {
    pub fn shared(bench: &'a Bench) -> Result<Self> {
        Ok(Self { bench, cluster: Rc::clone(bench.source()?) })
    }

    pub fn bytes(&self) -> Result<u64> {
        bytes(&self.cluster)
    }

    /// `pgbase backup`, with flags separated by spaces.
    pub fn ours(&self, flags: &str) -> Contender<'a> {
        self.tool("pgbase backup", self.bench.pgbase("backup"), flags)
    }

    /// `pg_basebackup`, with flags separated by spaces.
    pub fn stock(&self, flags: &str) -> Contender<'a> {
        self.tool("pg_basebackup", self.bench.postgres.command("pg_basebackup"), flags)
    }

    /// The server reading and checksumming its files, and sending nothing.
    pub fn server_alone(&self) -> Contender<'a> {
        let mut limit = self.stock("-t blackhole -X none");
        limit.label = format!("the server alone, {}", limit.label);
        limit
    }

    fn tool(&self, name: &str, mut command: Command, flags: &str) -> Contender<'a> {
        let argument = |flag: &str| if flag == OUTPUT { self.bench.output() } else { flag.into() };
        command.args(["-d", &self.cluster.conninfo(), "-c", "fast"]);
        command.args(flags.split(' ').map(argument));
        self.warmed(format!("`{name} {flags}`"), command)
    }

    /// Each run finds the cluster in the page cache, and has next to nothing to checkpoint.
    pub fn warmed(&self, label: impl Into<String>, command: Command) -> Contender<'a> {
        let cluster = Rc::clone(&self.cluster);
        Contender::new(label, command).before(move || {
            cluster.try_sql("CHECKPOINT")?;
            disk::warm(&cluster.data_dir().join("base"))
        })
    }
}

/// The size of a backup, without WAL.
pub fn bytes(cluster: &Cluster) -> Result<u64> {
    Ok(disk::size(cluster.data_dir())? - disk::size(&cluster.data_dir().join("pg_wal"))?)
}

/// Judges a plain backup and its WAL.
pub fn verify_plain(bench: &Bench) -> Result<()> {
    Ok(bench.postgres.verify_backup(bench.output())?)
}

/// Judges a backup in any format, but not its WAL.
pub fn verify_files(bench: &Bench) -> Result<()> {
    bench
        .postgres
        .command("pg_verifybackup")
        .arg("--no-parse-wal")
        .arg(bench.output())
        .try_run()?;
    Ok(())
}
