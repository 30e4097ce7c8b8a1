//! Verifying a backup that is in the page cache.

use std::path::PathBuf;

use pgbase_testkit::RunCommand;

use crate::bench::Bench;
use crate::case::{Case, Contender, Plan};
use crate::{Result, disk};

pub const PLAIN: Case = Case {
    name: "verify",
    about: "Verify a plain backup and its WAL, CRC-32C, hot cache",
    plan: |bench| plan(bench, "plain", &[]),
};

/// The peer cannot check WAL in an archive, so neither side does.
pub const TAR: Case = Case {
    name: "verify-tar",
    about: "Verify a tar backup, CRC-32C, hot cache",
    plan: |bench| plan(bench, "tar", &["-n"]),
};

/// A backup that is removed with the plan.
struct Input(PathBuf);

impl Drop for Input {
    fn drop(&mut self) {
        let _ = disk::remove(&self.0);
    }
}

/// There is no output to judge: each side's exit status is its verdict.
fn plan<'a>(bench: &'a Bench, format: &str, flags: &[&str]) -> Result<Plan<'a>> {
    let path = bench.work_dir().join("pgbase-benches.verify");
    disk::remove(&path)?;
    let input = Input(path.clone());
    let mut backup = bench.source()?.command("pg_basebackup");
    backup.args(["-c", "fast", "-F", format, "-D"]).arg(&path).try_run()?;

    let (mut ours, mut peer) = (bench.pgbase("verify"), bench.postgres.command("pg_verifybackup"));
    ours.args(flags).arg(&path);
    peer.args(flags).arg(&path);
    let label = |name| format!("`{}`", [&[name], flags].concat().join(" "));
    Ok(Plan {
        bytes: disk::size(&path)?,
        ours: Contender::new(label("pgbase verify"), ours).before(move || disk::warm(&path)),
        peer: Contender::new(label("pg_verifybackup"), peer).before(move || {
            let input = &input;
            disk::warm(&input.0)
        }),
        others: Vec::new(),
    })
}
