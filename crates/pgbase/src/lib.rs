#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

/// The sink traits and the stages between them, for writing stages and targets of your own.
pub use astreamer;
pub use astreamer::{
    ByteSink, Codec, Compression, Flush, Member, MemberKind, MemberSink, SyncMethod,
};
/// Direct I/O, for a target of your own.
pub use dio_writer;
pub use dio_writer::{Engine, EngineChoice};
/// Cloning and copying, for a target of your own.
pub use fileclone;
/// Encryption in the age format.
#[cfg(feature = "age")]
pub use pgbase_age as age;
/// Connections and WAL streaming, for a source of your own.
pub use pgbase_client as client;
pub use pgbase_client::{
    BackupSlot, Checkpoint, ClientError, Config, ConnectorStream, DirectoryWalSink, Endpoint,
    PriorManifest, PromptWhen, ReceiveWal, ReplicationSlot, ServerError, ServerSource,
    ServerTarget, WalDirectoryError, WalEvent, WalMethod, WalPosition, WalReport, WalResume,
    WalServer, WalSink, WalStart, WalStreaming, WalSync,
};
pub use pgbase_core::{
    Archive, Backup, BackupEnd, BackupFormat, BackupInfo, BackupReport, BlackholeStore,
    BlackholeTarget, CancelToken, CheckError, Checked, Cipher, ClonedFile, Context, DeltaTarget,
    DirectoryLock, DirectoryStore, DirectoryTarget, DiskOptions, Divergence, DryRun, Error,
    ErrorKind, Event, Exclusion, Extract, FetchedFile, Intake, Lineage, ManifestOptions, NewObject,
    ParentBackup, Phase, Progress, ProgressMeter, Receipt, RecoveryConfig, RestoredFrom, Result,
    SideEffect, Source, SourceRequest, StageContext, StageError, StageFactory, StagedDirectory,
    StandbyConfig, StorageStore, Store, StreamTarget, Survey, Tablespace, TablespaceMapping,
    TarTarget, Target, TargetError, Task, Upstream, WalDelivery, check, checksum, names, needed,
    resolve_path, workers,
};
/// The formats that errors mention, and that a source of your own may have to read.
pub use pgbase_format as format;
pub use pgbase_format::manifest::ChecksumAlgorithm;
pub use pgbase_format::{Lsn, WalRange, WalSegmentSize};
pub use pgbase_local::{
    ClusterFiles, FileKind, FileRange, FileStatus, LocalError, LocalSource, RangeDigests,
    RangeRead, SqlSource,
};
#[cfg(feature = "object-store")]
pub use pgbase_object_store::{BucketError, BucketStorage, BucketStore};
/// A repository of backups and WAL, with recovery and retention.
pub use pgbase_repo as repo;
pub use pgbase_repo::Repository;
pub use pgbase_restore::{
    BackupReader, ChainPlan, ChainSource, Combine, CombineError, CombineReport, CombinedBytes,
    CombinedFile, CopyMethod, Frame, FrameRun, ManifestError, ManifestIndex, Piece, Problem,
    SeekableBackup, StoredBackup, Verify, VerifyError, VerifyReport,
};
/// What a [`Storage`] of your own needs, and the suite that tests it.
pub use pgbase_storage as storage;
pub use pgbase_storage::{DirectoryStorage, MemoryStorage, Storage};
