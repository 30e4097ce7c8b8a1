//! `--source-dir` with the other flags of `pgbase backup`, and `--mend-incremental`.

use std::fs::{self, File};
use std::process::Command;

use pgbase_testkit::{Cluster, History, Postgres, Scratch, Unpacked};

use crate::fixtures::{self, NOISE_FILE};
use crate::program::{Launch, assert_names, backup, pgbase};

fn local(source: &Cluster, flags: &str) -> Command {
    let mut command = backup(source.port(), &format!("--no-sync -j 3 {flags} --source-dir"));
    command.arg(source.data_dir());
    command
}

#[test]
fn a_local_backup_becomes_a_standby_without_excluded_files() {
    let Some(source) = fixtures::simple() else { return };
    let scratch = Scratch::new();
    let data = scratch.join("data");
    let flags = format!("-v -R -C -S local_slot --exclude {NOISE_FILE} --read-size 32 -l it's");
    let mut command = local(source, &format!("{flags} --manifest-checksums sha256"));
    let said = command.arg("--waldir").arg(scratch.join("wal")).arg("-D").arg(&data).succeeds();
    assert_names(&said, &["in backup mode for"]);
    source.postgres().verify_backup(&data).unwrap();
    let read = |name| fs::read_to_string(data.join(name)).unwrap();
    assert!(read("backup_label").contains("LABEL: it's\n") && !data.join(NOISE_FILE).exists());
    assert_eq!(read("postgresql.auto.conf").matches("primary_slot_name = 'local_slot'").count(), 1);
    let standby = source.postgres().boot(&data);
    standby.wait_for("SELECT count(*) = 1 FROM pg_stat_wal_receiver WHERE status = 'streaming'");
}

#[test]
fn local_archives_restore() {
    let (Some(simple), Some(spaced)) = (fixtures::simple(), fixtures::with_tablespace()) else {
        return;
    };
    let (tar, piped) = (Scratch::new(), Scratch::new());
    local(spaced, "-Ft -Z lz4 -X fetch").arg("-D").arg(tar.path()).succeeds();
    pgbase("verify").arg(tar.path()).succeeds();
    let output = File::create(piped.join("base.tar")).unwrap();
    local(simple, "-Ft -D -").launch_into(output).succeeds();
    for (source, archives) in [(spaced, tar), (simple, piped)] {
        let unpacked = Unpacked::new(archives.path());
        source.postgres().verify_backup(unpacked.data_dir()).unwrap();
        source.assert_restored_in(&unpacked.boot(source.postgres()));
    }
}

#[test]
fn flags_that_do_not_fit_the_source_are_refused() {
    let scratch = Scratch::new();
    for (flags, reason) in [
        ("-D x -j 2 --read-size 64", "need --source-dir"),
        ("-j 2 -t blackhole -X none", "client-blackhole"),
        ("-j 2 -D x -Z server-gzip", "on the client"),
        ("-j 257 -D x", "at most 256"),
        ("-D x --clone", "need --source-dir"),
        ("-D x --mend-incremental", "-i"),
        ("--source-dir d -t blackhole -X none", "client-blackhole"),
        ("--source-dir d -D x -Z server-gzip", "on the client"),
        ("--source-dir d -D x -Ft --clone", "plain"),
        ("--source-dir absent -D x", "absent"),
    ] {
        let mut command = pgbase(&format!("backup {flags} -h"));
        command.arg(scratch.path()).current_dir(scratch.path()).fails_naming(&[reason]);
    }
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
}

/// Local backups, those over SQL and the server's mended ones in turns, over histories that the server gets wrong.
fn play(major: u32, seeds: std::ops::Range<u64>) {
    let Some(postgres) = Postgres::version(major) else { return };
    let scratch = Scratch::new();
    for seed in History::seeds(seeds) {
        let history = History::new(&postgres, seed).copy_after_truncation(true);
        let chain = history.run(scratch.path(), |step| {
            let mut command = match (seed / 2 + step.index as u64 + u64::from(major)) % 3 {
                0 => local(step.source, ""),
                1 => backup(step.source.port(), "--no-sync -j 2"),
                _ if step.index == 0 => backup(step.source.port(), "--no-sync"),
                _ => backup(step.source.port(), "--no-sync --mend-incremental"),
            };
            command.args(step.arguments()).succeeds();
        });
        chain.assert_combines(scratch.path(), |step| {
            pgbase("combine --no-sync").args(step.arguments()).succeeds();
        });
    }
}

#[test]
fn mixed_histories_on_17() {
    play(17, 5..6);
}

#[test]
fn mixed_histories_on_18() {
    play(18, 2..3);
}
