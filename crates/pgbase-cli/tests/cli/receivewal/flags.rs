use std::os::unix::fs::PermissionsExt;

use pgbase_testkit::{MAJORS, Postgres, Scratch};

use super::*;
use crate::program::{Launch, assert_names};

#[test]
fn refusals_and_slot_actions_end_as_the_stock_tools_do() {
    let Some(cluster) = cluster() else { return };
    let scratch = Scratch::new();
    fs::write(scratch.join("file"), "").unwrap();
    let cases: [(&str, i32, &str); 19] = [
        ("", 1, "no target directory"),
        ("-D absent", 1, "absent"),
        ("-D file", 1, "not a directory"),
        ("-D . surplus", 1, "surplus"),
        ("-D . --create-slot --drop-slot -S SLOT", 1, "--create-slot together with --drop-slot"),
        ("-D . --create-slot", 1, "--create-slot needs a slot"),
        ("--drop-slot", 1, "--drop-slot needs a slot"),
        ("-D . --synchronous --no-sync", 1, "--synchronous together with --no-sync"),
        ("-D . -Z none:1", 1, "level"),
        ("-D . -Z zstd:23", 1, "level"),
        ("-D . -Z client-gzip", 1, "method"),
        ("-D . -Z gzip:10", 1, "level"),
        ("-D . -E 12", 1, "--endpos"),
        ("-D . -n -S SLOT", 1, "does not exist"),
        ("--create-slot -S SLOT", 0, ""),
        ("--create-slot -S SLOT", 1, "already exists"),
        ("--create-slot --if-not-exists -S SLOT", 0, ""),
        ("--drop-slot --slot SLOT", 0, ""),
        ("--drop-slot --slot SLOT", 1, "does not exist"),
    ];
    for (flags, status, words) in cases {
        let mut ours = cluster.command(env!("CARGO_BIN_EXE_pgbase"));
        ours.arg("receivewal");
        let mut stock = cluster.command("pg_receivewal");
        let [(ours, message), (stock, _)] =
            [(&mut ours, "ours"), (&mut stock, "stock")].map(|(command, slot)| {
                let flags = flags.replace("SLOT", slot);
                command.current_dir(scratch.path()).args(flags.split_whitespace()).launch().finish()
            });
        assert_eq!([ours.code(), stock.code()], [Some(status); 2], "{flags}: {message}");
        assert_names(&message, &[words]);
        let slots = "SELECT count(DISTINCT (slot_type, restart_lsn)) <= 1 AND count(*) IN (0, 2) FROM pg_replication_slots";
        assert_eq!(cluster.sql(slots), "t", "{flags}");
    }
    assert_eq!(names(&scratch), ["file"]);
}

#[test]
fn wrong_settings_fail_at_once_even_when_it_would_loop() {
    let Some(mut cluster) = cluster() else { return };
    let scratch = Scratch::new();
    receivewal(cluster.port(), &scratch, "-S absent").fails_naming(&["absent", "does not exist"]);
    receivewal(cluster.port(), &scratch, "-S Bad-Name").fails_naming(&["slot name"]);
    cluster.stop();
    receivewal(cluster.port(), &scratch, "").fails_naming(&["connect"]);
}

#[test]
fn every_version_streams_until_a_signal_and_exits_with_zero() {
    for (index, postgres) in MAJORS.into_iter().filter_map(Postgres::version).enumerate() {
        let (cluster, scratch) = (roomy(&postgres).start(), Scratch::new());
        receivewal(cluster.port(), &scratch, "--create-slot -S wal").succeeds();
        let mut running = receivewal(cluster.port(), &scratch, "-v -S wal").launch();
        await_streaming(&mut running, &cluster);
        let lsn = write_wal(&cluster, 1500);
        await_written(&mut running, &cluster, &lsn);
        running.signal(["INT", "TERM", "HUP"][index % 3]);
        let said = running.succeeds();
        assert_names(&said, &["starting log streaming", "finished segment", "interrupt"]);
        assert!(assert_mirrors(&scratch, &cluster).len() >= 2);
        cluster.wait_for(&format!(
            "SELECT NOT active AND restart_lsn > '{lsn}' FROM pg_replication_slots"
        ));
    }
}

#[test]
fn files_are_as_readable_as_the_clusters() {
    let Some(postgres) = Postgres::newest() else { return };
    for (flag, mode) in [("--no-sync", 0o600), ("--allow-group-access", 0o640)] {
        let (cluster, scratch) = (roomy(&postgres).initdb_arg(flag).start(), Scratch::new());
        let lsn = write_wal(&cluster, 1);
        receivewal(cluster.port(), &scratch, &format!("-E {lsn}")).succeeds();
        let file = scratch.join(&names(&scratch)[0]);
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, mode);
    }
}

#[test]
fn a_second_run_on_a_directory_is_refused_until_the_first_has_died() {
    let Some(cluster) = cluster() else { return };
    let scratch = Scratch::new();
    write_wal(&cluster, 1);
    let mut first = receivewal(cluster.port(), &scratch, "").launch();
    await_streaming(&mut first, &cluster);
    receivewal(cluster.port(), &scratch, "").fails_naming(&["another run"]);
    await_written(&mut first, &cluster, &switch_wal(&cluster));
    drop(first);
    receivewal(cluster.port(), &scratch, &format!("-E {}", switch_wal(&cluster))).succeeds();
    assert_eq!(assert_mirrors(&scratch, &cluster).len(), 3);
}
