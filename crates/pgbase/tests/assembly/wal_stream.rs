use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use pgbase::*;
use pgbase_testkit::{Cluster, Postgres, Scratch};

use crate::memory::hook;
use crate::source;

const WAL_SENDER: &str =
    "select pid from pg_stat_replication where state in ('catchup', 'streaming')";

/// Runs `meanwhile` while both chains of a backup are held at their first member, then checks the
/// backup and returns its warnings.
fn with_sinks_stalled(cluster: &Cluster, meanwhile: impl FnOnce()) -> Vec<String> {
    let scratch = Scratch::new();
    let (gate, warnings) = (CancelToken::new(), Arc::new(Mutex::new(Vec::new())));
    let (opened, heard) = (gate.clone(), Arc::clone(&warnings));
    let (stalled, has_stalled) = mpsc::channel();
    let task = Backup::new(source(cluster), DirectoryTarget::new(scratch.join("data")))
        .stage(move |_, next| {
            let (opened, stalled) = (opened.clone(), stalled.clone());
            let wait = move |_: &Member| {
                let _ = stalled.send(());
                let _ = opened.sleep(Duration::from_secs(120));
                Ok(())
            };
            hook(wait, next)
        })
        .observer(move |event| {
            if let Event::Warning { message: text, .. } = event {
                heard.lock().unwrap().push(text.to_owned());
            }
        })
        .spawn();
    assert_eq!(has_stalled.iter().take(2).count(), 2);
    meanwhile();
    gate.cancel();
    assert!(task.join().unwrap().wal_checked());
    cluster.postgres().verify_backup(scratch.join("data")).unwrap();
    warnings.lock().unwrap().clone()
}

#[test]
fn the_wal_connection_outlives_a_sink_that_stalls_beyond_the_senders_timeout() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = postgres.cluster().setting("wal_sender_timeout", "2s").start();
    let warnings = with_sinks_stalled(&cluster, || {
        let sender = cluster.sql(WAL_SENDER);
        // More than the queue and the socket hold, so that the client stops reading.
        cluster.sql("select pg_logical_emit_message(true, 'fill', repeat('x', 30000000))");
        cluster.sql("select pg_sleep(5)");
        assert!(!sender.is_empty() && cluster.sql(WAL_SENDER) == sender);
    });
    assert_eq!(warnings, [""; 0]);
}

#[test]
fn a_lost_wal_connection_is_opened_again() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = Cluster::new(&postgres);
    let warnings = with_sinks_stalled(&cluster, || {
        assert_eq!(
            cluster.sql(&format!("select pg_terminate_backend(pid) from ({WAL_SENDER}) s")),
            "t"
        );
        cluster.sql("create table written_meanwhile as select generate_series(1, 10000)");
    });
    assert!(warnings.len() == 1 && warnings[0].contains("reconnecting"), "{warnings:?}");
}
