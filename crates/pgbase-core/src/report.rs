//! What a finished backup tells its caller.

use std::fmt;
use std::time::Duration;

use dio_writer::EngineChoice;
use pgbase_format::Lsn;

use crate::{BackupEnd, BackupInfo};

/// What a target or store says once it has committed.
#[derive(Debug, Clone)]
pub struct Receipt {
    durable: bool,
    engines: Vec<EngineChoice>,
}

impl Receipt {
    /// Everything is on stable storage.
    pub fn durable() -> Self {
        Self { durable: true, engines: Vec::new() }
    }

    /// Everything was handed on, but may not survive a power loss.
    pub fn not_durable() -> Self {
        Self { durable: false, engines: Vec::new() }
    }

    /// Records how files were written.
    pub fn with_engines(self, engines: Vec<EngineChoice>) -> Self {
        Self { engines, ..self }
    }

    /// Whether everything is on stable storage.
    pub fn is_durable(&self) -> bool {
        self.durable
    }

    /// The write engine for each file system, with the reason for it.
    pub fn engines(&self) -> &[EngineChoice] {
        &self.engines
    }
}

/// How closely the files of a backup were compared with the source's manifest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checked {
    /// By name, size and checksum.
    Checksums,
    /// By name and size, since the manifest has no checksums.
    Sizes,
    /// Not at all: checking was off, or the source has no manifest.
    Unchecked,
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Checksums => "checksums",
            Self::Sizes => "sizes",
            Self::Unchecked => "unchecked",
        })
    }
}

/// The result of a committed backup.
#[derive(Debug, Clone)]
pub struct BackupReport {
    pub(crate) info: BackupInfo,
    pub(crate) end: BackupEnd,
    pub(crate) bytes: u64,
    pub(crate) wal_bytes: u64,
    pub(crate) fetched_bytes: u64,
    pub(crate) reused_bytes: u64,
    pub(crate) files: Option<u64>,
    pub(crate) checked: Checked,
    pub(crate) wal_checked: bool,
    pub(crate) receipt: Receipt,
    pub(crate) checkpoint_time: Duration,
    pub(crate) transfer_time: Duration,
    pub(crate) sync_time: Duration,
}

impl BackupReport {
    /// Where recovery starts.
    pub fn start_lsn(&self) -> Lsn {
        self.info.start_lsn()
    }

    /// The timeline on which recovery starts.
    pub fn start_timeline(&self) -> u32 {
        self.info.start_timeline()
    }

    /// Where the backup becomes consistent.
    pub fn end_lsn(&self) -> Lsn {
        self.end.end_lsn()
    }

    /// The timeline on which the backup ends.
    pub fn end_timeline(&self) -> u32 {
        self.end.end_timeline()
    }

    /// What the source said before the data moved: tablespaces, system identifier and more.
    pub fn info(&self) -> &BackupInfo {
        &self.info
    }

    /// The size of the base and tablespace archives as received, before compression.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The bytes of files that the source had to fetch, WAL aside. This is [`bytes`](Self::bytes)
    /// unless the source [counts them](crate::Intake::count_reuse).
    pub fn fetched_bytes(&self) -> u64 {
        self.fetched_bytes
    }

    /// The bytes of files that the source took from the target's earlier copy.
    pub fn reused_bytes(&self) -> u64 {
        self.reused_bytes
    }

    /// The size of the streamed WAL's archive.
    pub fn wal_bytes(&self) -> u64 {
        self.wal_bytes
    }

    /// The regular files that were stored, after exclusions and stages. The manifest and streamed
    /// WAL do not count. `None` if the archives passed by unopened.
    pub fn files(&self) -> Option<u64> {
        self.files
    }

    /// How the files were checked.
    pub fn files_checked(&self) -> Checked {
        self.checked
    }

    /// Whether the WAL that recovery needs was checked, record by record.
    pub fn wal_checked(&self) -> bool {
        self.wal_checked
    }

    /// Whether the backup is on stable storage.
    pub fn is_durable(&self) -> bool {
        self.receipt.is_durable()
    }

    /// The write engine for each file system, with the reason for it.
    pub fn engines(&self) -> &[EngineChoice] {
        self.receipt.engines()
    }

    /// The time spent connecting and waiting for the checkpoint.
    pub fn checkpoint_time(&self) -> Duration {
        self.checkpoint_time
    }

    /// The time spent moving and checking data.
    pub fn transfer_time(&self) -> Duration {
        self.transfer_time
    }

    /// The time from the end of the checkpoint until the server was told to stop the backup, if the
    /// source told it.
    pub fn backup_mode_time(&self) -> Option<Duration> {
        self.end.backup_mode_time()
    }

    /// The time spent afterwards, making it durable.
    pub fn sync_time(&self) -> Duration {
        self.sync_time
    }

    /// The average rate of data and WAL over [`transfer_time`](Self::transfer_time).
    pub fn bytes_per_second(&self) -> f64 {
        (self.bytes as f64 + self.wal_bytes as f64) / self.transfer_time.as_secs_f64().max(1e-9)
    }
}
