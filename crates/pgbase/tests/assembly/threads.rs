//! What may cross threads, and how an asynchronous program follows an operation.

use std::io::{self, Read};

use pgbase::*;
use pgbase_testkit::{Cluster, Postgres, Scratch};

use crate::source;

const _: () = {
    const fn sent<T: Send + 'static>() {}
    const fn shared<T: Send + Sync + Unpin + 'static>() {}
    sent::<(Backup, Extract, ServerSource, LocalSource, PriorManifest)>();
    shared::<(Error, Task<BackupReport>, Config, Context, StoredBackup)>();
    shared::<(Verify, Combine, ReceiveWal, BackupInfo, BackupReport)>();
};

#[tokio::test]
async fn progress_goes_down_a_channel_to_an_asynchronous_display() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = Cluster::new(&postgres);
    let (sender, mut progress) = tokio::sync::watch::channel(Progress::default());
    let backup = Backup::new(source(&cluster), BlackholeTarget).observer(move |event| {
        if let Event::Progress(now) = event {
            sender.send_replace(now);
        }
    });
    let (task, mut shown) = (backup.spawn(), 0);
    while progress.changed().await.is_ok() {
        shown = progress.borrow().bytes();
    }
    assert_eq!(task.await.unwrap().bytes(), shown);
}

struct Cancelled;

impl Read for Cancelled {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(Error::Cancelled.into())
    }
}

#[tokio::test]
async fn a_cancellation_comes_back_out_of_a_reader() {
    let scratch = Scratch::new();
    let error = Extract::new(Cancelled, scratch.join("new")).spawn().await.unwrap_err();
    assert!(matches!(error, Error::Cancelled), "{error}");
    assert!(Error::file("read", "name", error).is_cancelled());
    assert!(!Error::io("read", io::ErrorKind::Interrupted).is_cancelled());
}
