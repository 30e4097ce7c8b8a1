#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

/// The sink traits and the stages between them, for writing stages and targets of your own.
pub use astreamer as stream;
pub use astreamer::{ByteSink, Codec, Compression, Member, MemberSink, SyncMethod};
pub use dio_writer::{Choice as EngineChoice, Engine};
/// Encryption in the age format.
#[cfg(feature = "age")]
pub use pgbase_age as age;
pub use pgbase_client::{
    Checkpoint, ClientError, Config, ServerError, ServerSource, ServerTarget, Slot, WalMethod,
    WalStreaming,
};
pub use pgbase_client::{Endpoint, Prompt, Stream};
pub use pgbase_client::{
    ReceiveWal, ReplicationSlot, WalDirectoryError, WalEvent, WalReport, WalSync,
};
pub use pgbase_core::names;
pub use pgbase_core::{
    Archive, Backup, BackupEnd, BackupInfo, BlackholeStore, BlackholeTarget, CancelToken,
    CheckError, Checked, Context, DirectoryStore, DirectoryTarget, DiskOptions, Error, Event,
    Intake, Layout, ManifestOptions, NewObject, Phase, Progress, Receipt, Report, Request, Result,
    Source, StageContext, Store, StreamTarget, Tablespace, TablespaceMapping, TarTarget, Target,
    TargetError, Task, WalDelivery, extract,
};
pub use pgbase_core::{Cipher, Exclusion, StageError, StandbyConfig, Upstream};
pub use pgbase_core::{ClonedFile, StageFactory};
pub use pgbase_format::manifest::ChecksumAlgorithm;
pub use pgbase_format::{Lsn, WalRange, WalSegmentSize};
pub use pgbase_local::{LocalError, LocalSource};
#[cfg(feature = "object-store")]
pub use pgbase_object_store::{BucketError, BucketStore};
pub use pgbase_restore::{
    BackupFormat, ManifestError, Problem, StoredBackup, Unsound, Verify, VerifyReport,
};
pub use pgbase_restore::{
    Combine, CombineError, CombineReport, CombinedBytes, CombinedFile, CopyMethod,
};
