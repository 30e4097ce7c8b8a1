#![doc = include_str!("../README.md")]

mod backup;
mod config;
mod connection;
mod error;
#[cfg(any(fuzzing, clippy))]
#[doc(hidden)]
pub mod fuzzing;
mod replication;
mod summaries;
#[cfg(feature = "tls")]
mod tls;
mod wal;

pub use backup::{Checkpoint, PriorManifest, ServerSource, ServerTarget, WalMethod};
pub use config::{Config, Endpoint, Prompt};
pub use connection::{Connection, Mode, Row, Stream};
pub use error::{ClientError, ServerError};
pub use wal::{
    BackupWal, ReceiveWal, ReplicationSlot, Slot, WalDirectoryError, WalEvent, WalReport,
    WalStreaming, WalSync,
};
