#![doc = include_str!("../README.md")]

mod ancestry;
mod archive;
pub mod check;
pub mod checksum;
mod cipher;
mod context;
mod direct_reader;
mod disk;
mod driver;
mod error;
mod event;
mod info;
pub mod names;
pub mod needed;
mod progress;
mod report;
mod source;
pub mod spool;
mod stage;
mod store;
mod target;
mod task;
pub mod workers;

pub use ancestry::{Divergence, Lineage, ParentBackup, RestoredFrom};
pub use archive::{Archive, Tablespace};
use astreamer::lock;
pub use astreamer::{CancelToken, Error, ErrorKind, Result};
pub use cipher::Cipher;
pub use context::Context;
pub use dio_writer::hint;
pub use direct_reader::DirectReader;
pub use disk::{DirectoryLock, DiskOptions, Extract, StagedDirectory, resolve_path};
pub use driver::spool::{Spool as ManifestSpool, SpoolWriter as ManifestSpoolWriter};
pub use driver::{
    Backup, ClonedFile, DryRun, FetchedFile, Intake, StageContext, StageFactory, Survey,
};
pub use error::{CheckError, StageError, TargetError};
pub use event::{Event, Phase, Progress};
pub use info::{BackupEnd, BackupInfo, WalDelivery};
pub use progress::ProgressMeter;
pub use report::{BackupReport, Checked, Receipt};
pub use source::{ManifestOptions, SideEffect, Source, SourceRequest};
pub use stage::{Exclusion, RecoveryConfig, StandbyConfig, Upstream};
pub use store::{BlackholeStore, DirectoryStore, NewObject, StorageStore, Store};
pub use target::{
    BackupFormat, BlackholeTarget, DeltaTarget, DirectoryTarget, StreamTarget, TablespaceMapping,
    TarTarget, Target,
};
pub use task::Task;
