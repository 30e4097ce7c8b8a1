#![doc = include_str!("../README.md")]

mod backup;
mod config;
mod connection;
mod error;
#[cfg(any(fuzzing, clippy))]
pub mod fuzzing;
mod replication;
mod summaries;
#[cfg(feature = "tls")]
mod tls;
mod wal;

use astreamer::lock;
pub use backup::{Checkpoint, PriorManifest, ServerSource, ServerTarget, WalMethod};
pub use backup::{DEFAULT_LABEL, check_label};
pub use config::{Config, Endpoint, PromptWhen};
pub use connection::ConnectorStream;
pub use connection::{Connection, CopyPipeline, CopyState, Mode, Row, Siblings};
pub use error::{ClientError, ServerError};
pub use replication::ServerIdentity;
pub use wal::BackupWal;
pub use wal::{
    BackupSlot, DirectoryWalSink, ReceiveWal, ReplicationSlot, WalDirectoryError, WalEvent,
    WalPosition, WalReport, WalResume, WalServer, WalSink, WalStart, WalStreaming, WalSync,
};
