//! Contenders that the backup cases share.

use std::process::Command;

use crate::bench::Bench;
use crate::case::Contender;
use crate::{Result, disk};

/// Stands for [`Bench::output`] among a command's flags.
const OUTPUT: &str = "OUT";

/// `pgbase backup` of the source cluster, with flags separated by spaces.
pub fn ours<'a>(bench: &'a Bench, flags: &str) -> Result<Contender<'a>> {
    of_source(bench, "pgbase backup", bench.pgbase("backup"), flags)
}

/// `pg_basebackup` of the source cluster, with flags separated by spaces.
pub fn stock<'a>(bench: &'a Bench, flags: &str) -> Result<Contender<'a>> {
    of_source(bench, "pg_basebackup", bench.postgres.command("pg_basebackup"), flags)
}

/// Each run finds the cluster in the page cache, and has next to nothing to checkpoint.
fn of_source<'a>(
    bench: &'a Bench,
    name: &str,
    mut command: Command,
    flags: &str,
) -> Result<Contender<'a>> {
    let source = bench.source()?;
    command.args(["-d", &source.conninfo(), "-c", "fast"]);
    command.args(flags.split(' ').map(|f| if f == OUTPUT { bench.output() } else { f.into() }));
    Ok(Contender::new(format!("`{name} {flags}`"), command).before(|| {
        source.try_sql("CHECKPOINT")?;
        disk::warm(&source.data_dir().join("base"))
    }))
}

/// The server reading and checksumming its files, and sending nothing.
pub fn server_alone(bench: &Bench) -> Result<Contender<'_>> {
    let mut limit = stock(bench, "-t blackhole -X none")?;
    limit.label = format!("the server alone, {}", limit.label);
    Ok(limit)
}

/// The disk taking this many bytes, by preallocated direct writes, and a sync.
pub fn disk_alone(bench: &Bench, bytes: u64) -> Contender<'_> {
    let mut fio = Command::new("fio");
    fio.args(["--name=limit", "--rw=write", "--bs=1M", "--direct=1", "--end_fsync=1"]);
    fio.args(["--ioengine=io_uring", "--iodepth=32", &format!("--size={bytes}")]);
    // fio takes a colon for a separator.
    fio.arg(format!("--filename={}", bench.output().display()).replace(':', r"\:"));
    Contender::new("the disk alone, `fio` with io_uring and direct writes", fio)
}
