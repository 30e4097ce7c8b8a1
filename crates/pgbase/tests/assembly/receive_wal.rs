//! Receiving WAL through the API.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use pgbase::{CancelToken, ReceiveWal, ReplicationSlot, WalEvent, WalSync};
use pgbase_testkit::{Cluster, Postgres, Scratch};

fn receiver(cluster: &Cluster, directory: &Scratch) -> ReceiveWal {
    ReceiveWal::new(cluster.conninfo().parse().unwrap(), directory.path()).reconnect(false)
}

#[test]
fn a_stalled_disk_keeps_the_connection_and_acknowledges_nothing() {
    let Some(postgres) = Postgres::newest() else { return };
    let builder = postgres.cluster().initdb_arg("--wal-segsize=1");
    let cluster = builder.setting("wal_sender_timeout", "3s").start();
    let slot = ReplicationSlot::new(cluster.conninfo().parse().unwrap(), "archive");
    assert!(slot.create_if_absent().unwrap() && !slot.create_if_absent().unwrap());

    // The storing thread calls this, and so stalls until `release` is dropped.
    let (release, released) = mpsc::channel::<()>();
    let ((finish, finished), released) = (mpsc::channel(), Mutex::new(released));
    let stall = move |event: WalEvent<'_>| {
        if let WalEvent::Segment { path, end, .. } = event {
            finish.send((path.to_owned(), end)).unwrap();
            let _ = released.lock().unwrap().recv();
        }
    };
    let scratch = Scratch::new();
    let receive = receiver(&cluster, &scratch).slot("archive").sync(WalSync::Immediate);
    let task = receive.on_wal_event(stall).spawn();
    cluster.sql("CREATE TABLE filler AS SELECT 1");
    cluster.wait_for("SELECT restart_lsn IS NOT NULL FROM pg_replication_slots");
    let sender = cluster.sql("SELECT pid FROM pg_stat_replication");

    // Within what can be queued, and then far beyond it.
    let mut stalled_at = None;
    for megabytes in [2, 40] {
        cluster.sql(&format!(
            "SELECT pg_logical_emit_message(true, '', repeat('x', {megabytes} << 20))"
        ));
        let (_, end) = stalled_at.get_or_insert_with(|| finished.recv().unwrap());
        std::thread::sleep(Duration::from_secs(4));
        let state =
            cluster.sql(&format!("SELECT pid, flush_lsn <= '{end}' FROM pg_stat_replication"));
        assert_eq!(state, format!("{sender}|t"));
    }

    drop(release);
    let end = cluster.sql("SELECT pg_current_wal_flush_lsn()");
    cluster.wait_for(&format!("SELECT flush_lsn >= '{end}' FROM pg_stat_replication"));
    task.cancel_token().cancel();
    let report = task.join().unwrap();
    assert!(report.end_lsn() >= Some(end.parse().unwrap()), "{report:?}");
    let paths: Vec<_> = stalled_at.into_iter().chain(finished).map(|(path, _)| path).collect();
    assert!(paths.len() >= 42 && paths.iter().all(|path| path.is_file()));
    assert_eq!(report.segments(), paths.len() as u64);
    cluster.wait_for("SELECT NOT active FROM pg_replication_slots");
    slot.remove().unwrap();
}

#[test]
fn a_run_that_is_stopped_before_it_starts_is_no_failure() {
    let Some(postgres) = Postgres::newest() else { return };
    let (cluster, scratch, cancel) = (Cluster::new(&postgres), Scratch::new(), CancelToken::new());
    cancel.cancel();
    assert_eq!(receiver(&cluster, &scratch).cancel_token(&cancel).run().unwrap().end_lsn(), None);
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}
