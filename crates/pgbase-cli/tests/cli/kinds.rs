//! The kind of each failure, as a scheduler reads it from `--json`.

use std::fs::{self, File};
use std::process::Command;

use pgbase_testkit::{History, Postgres, RunCommand, Scratch};
use serde_json::{Value, json};

use crate::fixtures;
use crate::program::{Launch, backup, pgbase};

fn last_event(lines: &str) -> Value {
    let events = lines.lines().map(|line| serde_json::from_str(line).expect(line));
    events.collect::<Vec<_>>().pop().expect("no event")
}

#[track_caller]
fn assert_kind(command: &mut Command, kind: &str) -> Value {
    let output = command.arg("--json").output().unwrap();
    let error = last_event(&String::from_utf8(output.stdout).unwrap());
    assert_eq!([&error["event"], &error["kind"]], ["error", kind], "{error}");
    assert_eq!(output.status.code(), Some(1));
    error
}

#[test]
fn a_failed_backup_says_what_to_do() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let mut cluster = History::cluster(&postgres).start();
    let scratch = Scratch::new();
    let (full, port) = (scratch.join("full"), cluster.port());
    let take = |flags: &str| {
        let mut command = backup(port, &format!("--no-sync {flags} -D"));
        command.arg(scratch.join("output"));
        command
    };
    backup(port, "--no-sync -Ft -X none -D").arg(&full).succeeds();
    cluster.sql("CREATE ROLE plain LOGIN; SELECT pg_create_physical_replication_slot('taken')");

    assert_kind(backup(port, "-D").arg(&full), "already_exists");
    assert_kind(&mut take("-C -S taken"), "already_exists");
    assert_kind(&mut take("-S absent"), "not_found");
    assert_kind(&mut take("-U nobody"), "denied");
    assert_kind(&mut take("-U plain"), "denied");
    assert_kind(&mut take("--no-manifest --manifest-checksums SHA256"), "other");

    let damaged = scratch.join("damaged");
    let manifest = fs::read_to_string(full.join("backup_manifest")).unwrap();
    fs::write(&damaged, manifest.replacen("PG_VERSION", "PG_VERSIOM", 1)).unwrap();
    for parent in [damaged, scratch.join("absent"), scratch.path().into()] {
        assert_kind(take("").arg("-i").arg(parent), "needs_full_backup");
    }
    cluster.configure("summarize_wal", "off");
    cluster.configure("wal_keep_size", "0");
    cluster.restart();
    assert_kind(take("").arg("-i").arg(&full), "needs_full_backup");

    // The summaries get a gap, which the client finds if it mends and the server if it does not.
    cluster.sql("SELECT pg_switch_wal(); CHECKPOINT");
    for summary in fs::read_dir(cluster.data_dir().join("pg_wal/summaries")).unwrap() {
        fs::remove_file(summary.unwrap().path()).unwrap();
    }
    cluster.configure("summarize_wal", "on");
    cluster.restart();
    for flags in ["", "--no-mend-incremental"] {
        assert_kind(take(flags).arg("-i").arg(&full), "needs_full_backup");
    }

    cluster.stop();
    assert_kind(&mut take(""), "transient");
}

#[test]
fn an_old_server_needs_a_full_backup_and_cannot_compress() {
    let Some(postgres) = Postgres::version(14) else { return };
    let (cluster, scratch) = (postgres.cluster().start(), Scratch::new());
    for (flags, kind) in [("-i parent", "needs_full_backup"), ("-Z server-gzip", "unsupported")] {
        assert_kind(backup(cluster.port(), flags).arg("-D").arg(scratch.join("output")), kind);
    }
}

#[test]
fn a_signal_is_a_cancellation() {
    let Some(source) = fixtures::simple() else { return };
    let (proxy, scratch) = (source.stalling_proxy(), Scratch::new());
    let events = || fs::read_to_string(scratch.join("events")).unwrap();
    let mut running = backup(proxy.port(), "--json -t client-blackhole -X none")
        .launch_into(File::create(scratch.join("events")).unwrap());
    running.wait_until("the backup starts", || events().contains("\"started\""));
    running.signal("TERM");
    running.finish();
    assert_eq!(last_event(&events())["kind"], "cancelled");
}

#[test]
fn verify_gives_its_report_or_its_problems() {
    let Some(source) = fixtures::simple() else { return };
    let scratch = Scratch::new();
    let directory = scratch.join("backup");
    let verify = || {
        let mut command = pgbase("verify --j 2");
        command.arg(&directory);
        command
    };
    assert_kind(&mut verify(), "not_found");

    backup(source.port(), "--no-sync -D").arg(&directory).succeeds();
    let manifest = fs::read(directory.join("backup_manifest")).unwrap();
    let listed: Value = serde_json::from_slice(&manifest).unwrap();
    // `postgresql.auto.conf` is listed, but not compared.
    let compared = listed["Files"].as_array().unwrap().len() - 1;
    let report = last_event(&verify().arg("--json").run());
    assert_eq!([&report["event"], &report["format"]], ["report", "plain"]);
    assert_eq!([&report["files"], &report["checksummed_files"]], [compared; 2]);
    assert_eq!(report["wal_checked"], true);

    fs::remove_file(directory.join("pg_ident.conf")).unwrap();
    fs::write(directory.join("stray"), "").unwrap();
    let error = assert_kind(&mut verify(), "corrupt");
    let paths: Value =
        error["problems"].as_array().unwrap().iter().map(|it| it["path"].clone()).collect();
    assert_eq!((&error["problem_count"], paths), (&json!(2), json!(["pg_ident.conf", "stray"])));

    fs::write(directory.join("backup_manifest"), &manifest[..manifest.len() / 2]).unwrap();
    assert!(assert_kind(&mut verify(), "corrupt")["problems"].is_null());
}
