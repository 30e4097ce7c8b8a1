use std::io::Write;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use pgbase::*;
use pgbase_testkit::{Cluster, Postgres, Scratch, wait_until};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::memory::hook;
use crate::source;

/// A backup whose stage stalls at the control file until it is cancelled, and says when it does.
fn stalling(cluster: &Cluster, scratch: &Scratch) -> (Backup, UnboundedReceiver<()>) {
    let (stalled, receiver) = unbounded_channel();
    let backup = Backup::new(source(cluster), DirectoryTarget::new(scratch.join("data"))).stage(
        move |place, next| {
            let (stalled, cancel) = (stalled.clone(), place.context().cancel_token().clone());
            let stall = move |member: &Member| {
                if member.path() != b"global/pg_control" {
                    return Ok(());
                }
                stalled.send(()).unwrap();
                cancel.sleep(Duration::from_secs(600))
            };
            hook(stall, next)
        },
    );
    (backup, receiver)
}

/// The runtime has one thread, so this would hang if a backup blocked it.
#[tokio::test]
async fn an_async_backup_can_be_awaited_cancelled_or_dropped() {
    let Some(postgres) = Postgres::newest() else { return };
    let (cluster, scratch) = (Cluster::new(&postgres), Scratch::new());

    let (backup, mut stalled) = stalling(&cluster, &scratch);
    let task = backup.spawn();
    stalled.recv().await.unwrap();
    assert!(scratch.join("data/PG_VERSION").exists());
    assert!(matches!(task.cancel().await, Err(Error::Cancelled)));
    assert!(!scratch.join("data").exists());

    let (backup, mut stalled) = stalling(&cluster, &scratch);
    tokio::select! {
        outcome = backup.spawn() => panic!("the backup ended: {outcome:?}"),
        _ = stalled.recv() => {}
    }
    wait_until("the dropped backup has cleaned up", || !scratch.join("data").exists());
    cluster.wait_for("select count(*) = 0 from pg_replication_slots");

    let shared = CancelToken::new();
    let backup = Backup::new(source(&cluster), DirectoryTarget::new(scratch.join("data")));
    backup.cancel_token(&shared).spawn().await.unwrap();
    assert!(!shared.is_cancelled());
    assert_eq!(cluster.sql("select count(*) from pg_replication_slots"), "0");
    postgres.verify_backup(scratch.join("data")).unwrap();
}

#[test]
fn a_blocking_backup_is_cancelled_from_another_thread() {
    let Some(postgres) = Postgres::newest() else { return };
    let (cluster, scratch) = (Cluster::new(&postgres), Scratch::new());
    let (backup, mut stalled) = stalling(&cluster, &scratch);
    let cancel = CancelToken::new();
    std::thread::scope(|scope| {
        scope.spawn(|| stalled.blocking_recv().map(|()| cancel.cancel()));
        assert!(matches!(backup.cancel_token(&cancel).run(), Err(Error::Cancelled)));
    });
    assert!(!scratch.join("data").exists());
}

/// A writer that knows nothing of cancel tokens.
struct Stuck {
    entered: mpsc::Sender<()>,
    released: Mutex<mpsc::Receiver<()>>,
}

impl Write for Stuck {
    fn write(&mut self, _: &[u8]) -> std::io::Result<usize> {
        let _ = self.entered.send(());
        let _ = self.released.lock().unwrap().recv();
        Err(std::io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn cancelling_does_not_wait_for_a_blocked_writer() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = Cluster::new(&postgres);
    let ((entered, has_entered), (_release, released)) = (mpsc::channel(), mpsc::channel());
    let target = StreamTarget::new(Stuck { entered, released: Mutex::new(released) });
    let task = Backup::new(source(&cluster), target).spawn();
    has_entered.recv().unwrap();
    task.cancel_token().cancel();
    assert!(matches!(task.join(), Err(Error::Cancelled)));
}
