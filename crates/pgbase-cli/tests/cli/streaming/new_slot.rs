//! The slot of `backup -C` exists after a backup that succeeded, and after no other.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use pgbase::{
    Backup, BackupSlot, CancelToken, Checkpoint, DirectoryTarget, Error, Event, Phase,
    ServerSource, WalMethod, WalStreaming,
};
use pgbase_testkit::{Cluster, Fault, Postgres, Proxy, Scratch};

use crate::fixtures::{END_OF_MANIFEST, START_OF_LABEL, roomy};
use crate::program::{Launch, backup};

const SLOTS: &str = "SELECT slot_name, temporary FROM pg_replication_slots ORDER BY 1";

fn await_no_slot(cluster: &Cluster) {
    cluster.wait_for("SELECT count(*) = 0 FROM pg_replication_slots");
}

/// A backup that creates the slot `new`, and calls `act` as each phase begins.
fn creating(
    conninfo: &str,
    scratch: &Scratch,
    act: impl Fn(Phase) + Send + Sync + 'static,
) -> Backup {
    let streaming = WalStreaming::new().slot(BackupSlot::Create("new".into()));
    let source = ServerSource::new(conninfo.parse().unwrap())
        .checkpoint(Checkpoint::Fast)
        .wal(WalMethod::Stream(streaming));
    Backup::new(source, DirectoryTarget::new(scratch.join("out"))).observer(move |event| {
        if let Event::Phase(phase) = event {
            act(phase);
        }
    })
}

/// Relays each connection to the port that `route` names, and returns the relay's settings. The
/// command that creates the permanent slot is delivered only if `before_create` returns true.
fn relay(
    route: impl Fn() -> u16 + Send + 'static,
    before_create: impl Fn() -> bool + Clone + Send + 'static,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", route())).unwrap();
            let (mut from, mut to) = (server.try_clone().unwrap(), client.try_clone().unwrap());
            thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
            let before_create = before_create.clone();
            thread::spawn(move || {
                let mut buffer = [0; 8192];
                while let Ok(length @ 1..) = (&client).read(&mut buffer) {
                    let sent = &buffer[..length];
                    let is_create = String::from_utf8_lossy(sent).contains("\"new\" PHYSICAL");
                    if (is_create && !before_create()) || (&server).write_all(sent).is_err() {
                        break;
                    }
                }
                server.shutdown(Shutdown::Write)
            });
        }
    });
    format!("host=127.0.0.1 port={port} user=postgres sslmode=disable")
}

#[test]
fn a_client_that_is_interrupted_killed_or_cut_off_leaves_none() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = roomy(&postgres).start();
    for signal in ["INT", "KILL"] {
        let scratch = Scratch::new();
        let proxy = Proxy::start(cluster.port(), Fault::stall().after(START_OF_LABEL));
        let mut running = backup(proxy.port(), "-CS new -D").arg(scratch.join("out")).launch();
        running.wait_until("the data is held up", || proxy.strikes() > 0);
        assert_ne!(cluster.sql(SLOTS), "");
        running.signal(signal);
        assert!(!running.finish().0.success());
        drop(proxy);
        await_no_slot(&cluster);
    }
    let scratch = Scratch::new();
    for fault in [Fault::cut().after(END_OF_MANIFEST), Fault::flip_bit().after(START_OF_LABEL)] {
        let proxy = Proxy::start(cluster.port(), fault);
        backup(proxy.port(), "-CS new -D").arg(scratch.join("out")).fails_naming(&["error"]);
        await_no_slot(&cluster);
    }
    // This source fails on the tablespace, after its checkpoint.
    cluster.create_tablespace("space");
    let mut local = backup(cluster.port(), "-CS new -d dbname=postgres -D");
    local.arg(scratch.join("out")).arg("--source-dir").arg(cluster.data_dir());
    local.fails_naming(&["tablespace|not empty|inside"]);
    await_no_slot(&cluster);
}

#[test]
fn a_commit_that_fails_or_is_cancelled_leaves_none() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = roomy(&postgres).start();
    let scratch = Scratch::new();
    let obstacle = scratch.join("out/global/pg_control/obstacle");
    let obstruct = move |phase| {
        if phase == Phase::Commit {
            fs::create_dir_all(&obstacle).unwrap();
        }
    };
    let error = creating(&cluster.conninfo(), &scratch, obstruct).run().unwrap_err();
    assert!(error.to_string().contains("rename"), "{error}");
    assert_eq!(cluster.sql(SLOTS), "");

    for moment in [Phase::Check, Phase::Commit] {
        let (scratch, cancel) = (Scratch::new(), CancelToken::new());
        let token = cancel.clone();
        let stop = move |phase| {
            if phase == moment {
                token.cancel();
            }
        };
        // A token that is dropped at once still passes the cancellation on.
        let backup = creating(&cluster.conninfo(), &scratch, stop).cancel_token(&cancel.child());
        assert!(matches!(backup.run(), Err(Error::Cancelled)));
        await_no_slot(&cluster);
    }
}

#[test]
fn a_cancellation_while_the_server_is_slow_to_create_it_leaves_none() {
    let Some(postgres) = Postgres::newest() else { return };
    let (cluster, scratch, cancel) = (roomy(&postgres).start(), Scratch::new(), CancelToken::new());
    let (port, token) = (cluster.port(), cancel.clone());
    let cancel_and_delay = move || {
        token.cancel();
        thread::sleep(Duration::from_secs(1));
        true
    };
    let backup = creating(&relay(move || port, cancel_and_delay), &scratch, drop);
    assert!(matches!(backup.cancel_token(&cancel).run(), Err(Error::Cancelled)));
    cluster.wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type = 'walsender'");
    assert_eq!(cluster.sql(SLOTS), "");
}

#[test]
fn another_clusters_slot_of_that_name_is_never_dropped() {
    let Some(postgres) = Postgres::newest() else { return };
    let (cluster, scratch) = (roomy(&postgres).start(), Scratch::new());
    let other = roomy(&postgres).own_system_identifier().start();
    other.sql("SELECT pg_create_physical_replication_slot('new')");
    let (ports, has_moved) = ([cluster.port(), other.port()], Arc::new(AtomicBool::new(false)));
    let seen = Arc::clone(&has_moved);
    let cut_and_move = move || {
        has_moved.store(true, SeqCst);
        false
    };
    let conninfo = relay(move || ports[usize::from(seen.load(SeqCst))], cut_and_move);
    let error = creating(&conninfo, &scratch, drop).run().unwrap_err();
    assert!(error.to_string().contains("another cluster"), "{error}");
    assert_eq!(other.sql(SLOTS), "new|f");
}

#[test]
fn a_dropped_task_leaves_none() {
    let Some(postgres) = Postgres::newest() else { return };
    let (cluster, scratch) = (roomy(&postgres).start(), Scratch::new());
    let proxy = Proxy::start(cluster.port(), Fault::stall().after(START_OF_LABEL));
    let task = creating(&proxy.conninfo(), &scratch, |_| {}).spawn();
    proxy.wait_for_strike();
    assert_ne!(cluster.sql(SLOTS), "");
    drop(task);
    await_no_slot(&cluster);
}

#[test]
fn another_slot_of_that_name_is_never_dropped() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = Arc::new(roomy(&postgres).start());
    let rival = Arc::clone(&cluster);
    let take_the_name = move |phase| {
        if phase == Phase::Check {
            rival.sql("SELECT pg_create_physical_replication_slot('new')");
        }
    };
    // It appears during the first backup, and is there before the second.
    let scratch = Scratch::new();
    let conninfo = cluster.conninfo();
    for backup in
        [creating(&conninfo, &scratch, take_the_name), creating(&conninfo, &scratch, drop)]
    {
        let error = backup.run().unwrap_err();
        assert!(error.to_string().contains("already exists"), "{error}");
        cluster.wait_for("SELECT count(*) = 0 FROM pg_replication_slots WHERE temporary");
        assert_eq!(cluster.sql(SLOTS), "new|f");
    }
}

#[test]
fn it_holds_all_wal_after_the_backup_even_as_the_last_free_slot() {
    for (postgres, slots) in [(Postgres::version(13), "2"), (Postgres::newest(), "1")] {
        let Some(postgres) = postgres else { continue };
        let builder = roomy(&postgres).setting("wal_keep_size", "0");
        let cluster = Arc::new(builder.setting("max_replication_slots", slots).start());
        let churn = |cluster: &Cluster| {
            for _ in 0..3 {
                cluster.sql("SELECT pg_logical_emit_message(true, '', repeat('x', 1500000))");
                cluster.sql("CHECKPOINT");
            }
        };
        let (scratch, busy) = (Scratch::new(), Arc::clone(&cluster));
        let move_on = move |phase| {
            if phase == Phase::Check {
                churn(&busy);
            }
        };
        creating(&cluster.conninfo(), &scratch, move_on).run().unwrap();
        assert_eq!(cluster.sql(SLOTS), "new|f");
        churn(&cluster);
        cluster.sql("CREATE TABLE later AS SELECT 42");

        let settings =
            format!("primary_conninfo = '{}'\nprimary_slot_name = new\n", cluster.conninfo());
        fs::write(scratch.join("out/postgresql.auto.conf"), settings).unwrap();
        fs::write(scratch.join("out/standby.signal"), "").unwrap();
        let standby = postgres.boot(scratch.join("out"));
        standby.catch_up_with(&cluster);
        assert_eq!(standby.sql("TABLE later"), "42");
    }
}
