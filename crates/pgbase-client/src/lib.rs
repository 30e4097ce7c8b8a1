#![doc = include_str!("../README.md")]

mod backup;
mod config;
mod connection;
mod error;
mod replication;
mod wal;

pub use backup::{Checkpoint, ServerSource, ServerTarget, WalMethod};
pub use config::Config;
pub use connection::{Connection, Mode, Row};
pub use error::{ClientError, ServerError};
pub use wal::{BackupWal, Slot, WalStreaming};
