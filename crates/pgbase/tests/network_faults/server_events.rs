//! What happens on the server in the middle of a backup.

use std::sync::mpsc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use pgbase::*;
use pgbase_testkit::{Cluster, Postgres, effort};

use crate::fixtures::*;
use crate::judge::Output;

/// Each source, in its own layout.
fn both(cluster: &Cluster) -> [(Backup, Output); 2] {
    let (config, [tar, plain]) =
        (config(cluster.port()), [BackupFormat::Tar, BackupFormat::Plain].map(Output::new));
    [
        (tar.backup(server(config.clone()), None), tar),
        (plain.backup(local(config, cluster), None), plain),
    ]
}

/// Runs `meanwhile` while the backup is held before its first file.
fn held(backup: Backup, meanwhile: impl FnOnce()) -> Task<BackupReport> {
    let gate = CancelToken::new();
    let (opened, (arrived, has_arrived)) = (gate.clone(), mpsc::channel());
    let observer = move |event: Event<'_>| {
        if let Event::Archive(Archive::Base) = event {
            arrived.send(()).unwrap();
            let _until_opened = opened.sleep(Duration::from_secs(120));
        }
    };
    let task = backup.observer(observer).spawn();
    has_arrived.recv().unwrap();
    meanwhile();
    gate.cancel();
    task
}

/// More than the sockets hold, so that the server cannot finish a backup that is held.
fn too_big_for_sockets(postgres: &Postgres) -> Cluster {
    let cluster = shrunken(small(postgres));
    cluster.write_file("ballast", vec![0; 40 << 20]);
    cluster
}

#[test]
fn a_crash_at_any_moment() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut cluster = shrunken(small(&postgres));
    let began = Instant::now();
    both(&cluster)
        .map(|(backup, output)| (backup.spawn(), output))
        .into_iter()
        .for_each(|(task, _output)| drop(task.join().unwrap()));
    let (usual, rounds, mut failed) = (began.elapsed(), 6 * effort(), 0);
    for round in 0..rounds {
        let running = both(&cluster).map(|(backup, output)| (backup.spawn(), output));
        sleep(usual.mul_f64(round as f64 / rounds as f64));
        cluster.crash();
        // A backup that has all its data waits for the server to come back with its WAL.
        cluster.start();
        for (task, output) in running {
            if outcome(task).is_ok() {
                output.assert_restores(&cluster, true);
            } else {
                output.assert_absent();
                failed += 1;
            }
        }
    }
    println!("TALLY crash: {} backups, {failed} failed", rounds * 2);
    assert!(failed > 0);
}

#[test]
fn the_promotion_of_the_standby_that_is_backed_up() {
    let Some(postgres) = Postgres::newest() else { return };
    let primary = too_big_for_sockets(&postgres);
    for which in 0..2 {
        let standby = primary.standby();
        let (backup, output) = both(&standby).into_iter().nth(which).unwrap();
        output.assert_fails(held(backup, || standby.promote()), "promoted");
        assert_no_sessions(&standby);
    }
}

#[test]
fn a_new_tablespace_fails_the_backup_since_recovery_would_use_the_sources_directory() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = too_big_for_sockets(&postgres);
    for (backup, output) in both(&cluster) {
        let task = held(backup, || {
            let location = cluster.create_tablespace("late");
            cluster.sql("DROP TABLESPACE late");
            std::fs::remove_dir(location).unwrap();
        });
        output.assert_fails(task, "a tablespace was created during the backup");
    }
    // One that is made in place does no harm, and nor do those from before the start.
    let backup = Backup::new(server(config(cluster.port())), BlackholeTarget);
    let task = held(backup, || {
        let mut psql = cluster.command("psql");
        psql.args([
            "-Xc",
            "SET allow_in_place_tablespaces = on",
            "-c",
            "CREATE TABLESPACE inside LOCATION ''",
        ]);
        pgbase_testkit::RunCommand::run(&mut psql);
    });
    outcome(task).unwrap();
}

#[test]
fn so_does_one_that_a_standby_has_received_and_not_replayed() {
    let Some(postgres) = Postgres::newest() else { return };
    let primary = shrunken(small(&postgres));
    let standby = primary.standby();
    standby.sql("SELECT pg_wal_replay_pause()");
    standby.wait_for("SELECT pg_get_wal_replay_pause_state() = 'paused'");
    primary.create_tablespace("late");
    let end = primary.sql("SELECT pg_current_wal_flush_lsn()");
    standby.wait_for(&format!("SELECT pg_last_wal_receive_lsn() >= '{end}'"));

    // Slow enough for all the WAL to arrive before the end position does.
    let source = server(config(standby.port())).max_bytes_per_second(8 << 20);
    let output = Output::new(BackupFormat::Plain);
    output.assert_fails(output.backup(source, None).spawn(), "a tablespace was created");
}
