//! astreamer alone: a cluster's tar archive, from the page cache into files, synced.

use std::fs;
use std::process::Command;
use std::rc::Rc;

use pgbase_testkit::{RunCommand, Scratch};

use crate::bench::Bench;
use crate::case::{Case, Contender, Plan, Role};
use crate::{Result, disk};

pub const CASE: Case =
    Case { name: "extract", about: "Extract a cluster's tar archive, hot cache, synced", plan };

/// Like the others, it sets neither times nor owners.
const GNU_TAR: &str = r#"tar -xm --no-same-owner -b 512 -f "$0" -C "$1" && sync -f "$1""#;

fn plan(bench: &Bench) -> Result<Plan<'_>> {
    let backup = Rc::new(Scratch::inside(bench.work_dir()));
    let (cluster, archive) = (bench.smaller_source()?, backup.join("base.tar"));
    let flags = ["-Ft", "-X", "none", "-c", "fast", "--no-sync", "-D"];
    cluster.command("pg_basebackup").args(flags).arg(backup.path()).try_run()?;

    let extractor = |label: &str, mut command: Command| {
        command.arg(&archive).arg(bench.output());
        let (archive, backup) = (archive.clone(), Rc::clone(&backup));
        Contender::new(label, command)
            .before(move || {
                fs::create_dir(bench.output())?;
                disk::warm(&archive)
            })
            .verify(move || {
                let mut verify = bench.postgres.command("pg_verifybackup");
                verify.args(["--no-parse-wal", "-m"]).arg(backup.join("backup_manifest"));
                Ok(verify.arg(bench.output()).try_run().map(drop)?)
            })
    };
    let mut gnu_tar = Command::new("sh");
    gnu_tar.args(["-c", GNU_TAR]);
    let tar_crate = extractor("the tar crate and `syncfs`", bench.contender("extract-tar-crate")?);
    Ok(Plan {
        bytes: disk::size(&archive)?,
        ours: extractor("astreamer with dio-writer", bench.contender("extract-astreamer")?),
        peer: extractor("GNU `tar -x -b 512` and `sync -f`", gnu_tar),
        others: vec![tar_crate.role(Role::SecondPeer)],
    })
}
