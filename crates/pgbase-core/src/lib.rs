#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod ancestry;
mod archive;
mod cipher;
mod context;
#[doc(hidden)]
pub mod digest;
#[doc(hidden)]
pub mod disk;
mod driver;
mod error;
mod event;
mod info;
pub mod names;
pub mod needed;
mod report;
mod source;
mod stage;
mod store;
#[doc(hidden)]
pub mod support;
mod target;
mod task;

pub use ancestry::{Divergence, Lineage, ParentBackup, RestoredFrom};
pub use archive::{Archive, Tablespace};
pub use astreamer::{CancelToken, Error, Result};
pub use cipher::Cipher;
pub use context::Context;
#[doc(inline)]
pub use disk::{DiskOptions, Extract};
pub use driver::{Backup, Intake, StageContext};
#[doc(hidden)]
pub use driver::{ClonedFile, StageFactory};
pub use error::{CheckError, StageError, TargetError};
pub use event::{Event, Phase, Progress};
pub use info::{BackupEnd, BackupInfo, WalDelivery};
pub use report::{BackupReport, Checked, Receipt};
pub use source::{ManifestOptions, SideEffect, Source, SourceRequest};
pub use stage::{Exclusion, StandbyConfig, Upstream};
pub use store::{BlackholeStore, DirectoryStore, NewObject, Store};
pub use target::{
    BackupFormat, BlackholeTarget, DirectoryTarget, StreamTarget, TablespaceMapping, TarTarget,
    Target,
};
pub use task::Task;
