//! Streaming WAL from a server.

mod archive_sink;
mod backup;
#[cfg(any(fuzzing, clippy))]
pub(crate) mod fuzzing;
mod new_slot;
mod receive;
mod server;
mod slot;
mod stream;
mod threads;

use std::time::Duration;

pub use backup::BackupWal;
pub use receive::{
    DirectoryWalSink, ReceiveWal, WalDirectoryError, WalEvent, WalReport, WalResume, WalServer,
    WalSink, WalStart, WalSync,
};
pub use slot::ReplicationSlot;
pub use stream::Position as WalPosition;

/// The replication slot that keeps the server from removing WAL before it is streamed.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum BackupSlot {
    /// One that lasts as long as the backup.
    #[default]
    Temporary,
    /// This existing slot.
    Existing(String),
    /// A permanent slot of this name, which holds the WAL that follows the backup. It is created as
    /// the backup commits, so one that fails leaves none. Until then the slot is a temporary one.
    Create(String),
    /// None, so that a busy server may remove WAL too early and fail the backup.
    None,
}

/// How WAL is streamed beside a backup.
#[derive(Debug, Clone)]
#[must_use]
pub struct WalStreaming {
    pub(crate) slot: BackupSlot,
    status_interval: Option<Duration>,
}

impl Default for WalStreaming {
    fn default() -> Self {
        Self { slot: BackupSlot::Temporary, status_interval: Some(Duration::from_secs(10)) }
    }
}

impl WalStreaming {
    /// A temporary slot, and a status message every ten seconds.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the slot.
    pub fn slot(self, slot: BackupSlot) -> Self {
        Self { slot, ..self }
    }

    /// Sets the time between status messages. With `None`, they are sent only as needed to keep
    /// the connection.
    pub fn status_interval(self, status_interval: Option<Duration>) -> Self {
        Self { status_interval, ..self }
    }
}
