#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod cipher;
mod context;
pub mod digest;
pub mod disk;
mod driver;
mod error;
mod info;
pub mod names;
mod report;
mod source;
mod stage;
mod store;
mod target;
mod task;

pub use astreamer::{CancelToken, Error, Result};
pub use cipher::Cipher;
pub use context::{Context, Event, Phase, Progress};
pub use disk::{DiskOptions, extract};
pub use driver::{Backup, ClonedFile, Intake, StageContext, StageFactory};
pub use error::{CheckError, StageError, TargetError};
pub use info::{Archive, BackupEnd, BackupInfo, Tablespace, WalDelivery};
pub use report::{Checked, Receipt, Report};
pub use source::{ManifestOptions, Request, Source};
pub use stage::{Exclusion, StandbyConfig, Upstream};
pub use store::{BlackholeStore, DirectoryStore, NewObject, Store};
pub use target::{
    BlackholeTarget, DirectoryTarget, Layout, StreamTarget, TablespaceMapping, TarTarget, Target,
};
pub use task::Task;

/// Locks a mutex whose data stays sound when a stage panics, since the run is then aborted.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
