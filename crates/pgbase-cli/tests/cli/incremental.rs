//! Taking incremental backups.

mod ancestry;
mod mending;

use std::fs;
use std::path::Path;

use pgbase_testkit::{Chain, Cluster, History, Postgres, RunCommand, Scratch, Unpacked};

use crate::program::{Launch, backup};

fn stock_combine_accepts_ours(major: u32) {
    let Some(postgres) = Postgres::version(major) else { return };
    let scratch = Scratch::new();
    let source = History::cluster(&postgres).start();
    source.create_tablespace("space");
    source.create_noise_table("noise", "space", 3000);
    source.sql("VACUUM FREEZE noise");
    let file = source.sql("SELECT pg_relation_filepath('noise')");
    let (directory, name) = file.rsplit_once('/').unwrap();
    let partial = format!("{directory}/INCREMENTAL.{name}");

    let mut chain = Chain::new(source, scratch.path());
    for flags in ["", "", "-X fetch --manifest-checksums SHA256", "--compress server-lz4"] {
        chain.source().sql("UPDATE noise SET id = id + 3000 WHERE id % 1000 = 1");
        chain.back_up(|step| {
            backup(step.source.port(), "--no-sync")
                .args(flags.split_whitespace())
                .args(step.arguments())
                .succeeds();
        });
    }
    for incremental in &chain.backups()[1..] {
        let length = incremental.join(&partial).metadata().unwrap().len();
        assert!((2 * 8192..20 * 8192).contains(&length), "{length}");
    }
    chain.assert_combines(scratch.path(), |step| {
        postgres.command("pg_combinebackup").arg("-N").args(step.arguments()).run();
    });

    let tar = scratch.join("tar");
    let mut command = backup(chain.source().port(), "--no-sync -Ft -Z zstd -i");
    command.arg(chain.backups()[0].join("backup_manifest")).arg("-D").arg(&tar).succeeds();
    let unpacked = Unpacked::new(&tar);
    postgres.verify_backup(unpacked.data_dir()).unwrap();
    assert!(unpacked.data_dir().join(&partial).exists());
}

#[test]
fn stock_combine_accepts_ours_on_17() {
    stock_combine_accepts_ours(17);
}

#[test]
fn stock_combine_accepts_ours_on_18() {
    stock_combine_accepts_ours(18);
}

/// Takes a full backup, and keeps only its manifest.
fn manifest_of(cluster: &Cluster) -> Vec<u8> {
    let scratch = Scratch::new();
    backup(cluster.port(), "--no-sync -Ft -X none -D").arg(scratch.join("full")).succeeds();
    fs::read(scratch.join("full/backup_manifest")).unwrap()
}

#[track_caller]
fn assert_refused(cluster: &Cluster, manifest: &[u8], words: &[&str]) {
    let scratch = Scratch::new();
    fs::write(scratch.join("prior"), manifest).unwrap();
    assert_path_refused(cluster, &scratch.join("prior"), words);
}

#[track_caller]
fn assert_path_refused(cluster: &Cluster, manifest: &Path, words: &[&str]) {
    let scratch = Scratch::new();
    let output = scratch.join("output");
    backup(cluster.port(), "-i").arg(manifest).arg("-D").arg(&output).fails_naming(words);
    assert!(!output.exists());
}

#[test]
fn an_older_server_and_its_manifest_are_refused() {
    let (Some(old), Some(new)) = (Postgres::version(16), Postgres::at_least(17)) else { return };
    let old = old.cluster().start();
    let manifest = manifest_of(&old);
    assert_refused(&old, &manifest, &["17", "take a full backup"]);
    let new = History::cluster(&new).start();
    assert_refused(&new, &manifest, &["/prior", "older than PostgreSQL 17", "take a full backup"]);
}

#[test]
fn missing_summaries_are_explained() {
    for postgres in [17, 18].into_iter().filter_map(Postgres::version) {
        let mut cluster = History::cluster(&postgres).setting("summarize_wal", "off").start();
        let manifest = manifest_of(&cluster);
        assert_refused(&cluster, &manifest, &["set summarize_wal = on", "new full backup"]);

        // Turning it on is not enough once the WAL since that backup is gone.
        cluster.configure("wal_keep_size", "0");
        cluster.restart();
        cluster.sql("SELECT pg_switch_wal(); CHECKPOINT");
        cluster.configure("summarize_wal", "on");
        cluster.restart();
        assert_refused(&cluster, &manifest, &["WAL summaries", "new full backup"]);
    }
}

#[test]
fn a_manifest_that_does_not_fit_is_refused() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let cluster = History::cluster(&postgres).start();
    let foreign = manifest_of(&postgres.cluster().own_system_identifier().start());
    assert_refused(&cluster, &foreign, &["/prior", "another cluster", "take a full backup"]);

    let own = String::from_utf8(manifest_of(&cluster)).unwrap();
    let altered = own.replacen("PG_VERSION", "PG_VERSIOM", 1);
    assert_refused(&cluster, altered.as_bytes(), &["/prior", "checksum"]);
    for broken in [&own[..own.len() / 2], "", "not a manifest"] {
        assert_refused(&cluster, broken.as_bytes(), &["/prior", "cannot be used"]);
    }
    let scratch = Scratch::new();
    assert_path_refused(&cluster, &scratch.join("absent"), &["absent", "no such file"]);
    assert_path_refused(&cluster, scratch.path(), &["not a finished backup", "backup_manifest"]);
}
