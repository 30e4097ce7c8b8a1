//! `backup.json`, whose presence makes a backup.

use std::collections::HashSet;
use std::fmt;

use jiff::Timestamp;
use pgbase_core::{Archive, CancelToken, Result};
use pgbase_format::{Lsn, WalRange, WalSegmentSize};
use serde::{Deserialize, Serialize};

use crate::document::{self, optional_text, text};
use crate::{BackupId, Repository, RepositoryError};

pub(crate) const RECORD: &str = "backup.json";

/// Whether a backup needs another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackupKind {
    /// It stands alone.
    Full,
    /// It holds what changed since its parent.
    Incremental,
}

impl fmt::Display for BackupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Full => "full",
            Self::Incremental => "incremental",
        })
    }
}

/// What a repository knows of a finished backup. It can be read without a key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BackupRecord {
    /// Its name.
    #[serde(with = "text")]
    pub id: BackupId,
    /// The backup that it builds on, if it is incremental.
    #[serde(with = "optional_text")]
    pub parent: Option<BackupId>,
    /// Its label, with any bytes that are not UTF-8 replaced.
    pub label: String,
    /// The cluster that it is of.
    #[serde(with = "text")]
    pub system_identifier: u64,
    /// The cluster's major version, such as 18.
    pub major_version: u32,
    /// The length of the cluster's WAL segments.
    #[serde(with = "segment_size")]
    pub wal_segment_size: WalSegmentSize,
    /// When it began.
    pub start_time: Timestamp,
    /// A time by which it had ended.
    pub end_time: Timestamp,
    /// The time by which it is ordered, if by its `end_time` it would come before a backup that was
    /// there when it began. That happens when the clocks of hosts differ.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) ordered_at: Option<Timestamp>,
    /// Where its recovery starts.
    #[serde(with = "text")]
    pub start_lsn: Lsn,
    /// The timeline on which its recovery starts.
    pub start_timeline: u32,
    /// Where it becomes consistent.
    #[serde(with = "text")]
    pub end_lsn: Lsn,
    /// The timeline on which it does.
    pub end_timeline: u32,
    /// The bytes in the files of the cluster that it restores, without the WAL.
    pub cluster_size: u64,
    /// Its objects, other than this record.
    pub objects: Vec<StoredObject>,
}

/// An object of a backup.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StoredObject {
    /// Its name within the backup, without `.age`.
    pub name: String,
    /// Its length, compressed but not yet encrypted.
    pub size: u64,
    /// For a volume, the archive whose members it holds.
    #[serde(default, with = "archive", skip_serializing_if = "Option::is_none")]
    pub archive: Option<Archive>,
    /// The BLAKE3 hash of its bytes, in hexadecimal. A volume has none, since the index covers it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blake3: Option<String>,
}

impl BackupRecord {
    /// Whether it is full or incremental.
    pub fn kind(&self) -> BackupKind {
        if self.parent.is_some() { BackupKind::Incremental } else { BackupKind::Full }
    }

    /// The bytes in its own objects.
    pub fn stored_size(&self) -> u64 {
        self.objects.iter().map(|object| object.size).fold(0, u64::saturating_add)
    }

    /// The newer of two backups has the later one, whatever the clocks said.
    pub(crate) fn order_time(&self) -> Timestamp {
        self.ordered_at.unwrap_or(self.end_time)
    }

    /// Its volumes.
    pub(crate) fn volumes(&self) -> impl Iterator<Item = &StoredObject> + Send {
        self.objects.iter().filter(|object| object.archive.is_some())
    }

    /// From its start to its end, on the timeline on which it ends.
    pub fn wal_range(&self) -> WalRange {
        WalRange::new(self.end_timeline, self.start_lsn, self.end_lsn)
    }

    /// Why this cannot be the record of the backup `id`, if there is a reason.
    pub(crate) fn fault(&self, id: &BackupId) -> Option<String> {
        let is_segment =
            |name: &str| !name.contains('/') && pgbase_storage::check_name(name).is_ok();
        if self.id != *id {
            return Some(format!("it is the record of backup {}", self.id));
        }
        if self.end_lsn < self.start_lsn || self.end_timeline < self.start_timeline {
            return Some("it ends before it starts".into());
        }
        let mut names = HashSet::new();
        if let Some(twice) = self.objects.iter().find(|object| !names.insert(&object.name)) {
            return Some(format!("it lists {:?} twice", twice.name));
        }
        let stray = self.objects.iter().find(|object| !is_segment(&object.name))?;
        Some(format!("it lists {:?}, which is outside the backup", stray.name))
    }
}

mod archive {
    use pgbase_core::Archive;
    use serde::{Deserialize, Deserializer, de};

    pub use crate::document::optional_text::serialize;

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Archive>, D::Error> {
        match Archive::from_file_name(&(String::deserialize(input)? + ".tar")) {
            Some((archive, _)) => Ok(Some(archive)),
            None => Err(de::Error::custom("a volume is of an unknown archive")),
        }
    }
}

pub(crate) mod segment_size {
    use pgbase_format::WalSegmentSize;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(size: &WalSegmentSize, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_u64(size.bytes())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<WalSegmentSize, D::Error> {
        WalSegmentSize::new(u64::deserialize(input)?).map_err(de::Error::custom)
    }
}

impl Repository {
    /// The record of one backup. Fails with [`RepositoryError::NoSuchBackup`] if there is none.
    pub fn record(&self, id: &BackupId, cancel: &CancelToken) -> Result<BackupRecord> {
        let name = id.object(RECORD);
        let Some(record) = document::read::<BackupRecord>(self.storage(), &name, cancel)? else {
            return Err(RepositoryError::NoSuchBackup(id.clone()).into());
        };
        match record.fault(id) {
            Some(reason) => Err(RepositoryError::damaged(self.describe(&name), reason)),
            None => Ok(record),
        }
    }

    /// Commits a backup whose other objects are all durable.
    pub(crate) fn write_record(&self, record: &BackupRecord, cancel: &CancelToken) -> Result<()> {
        document::write(self.storage(), &record.id.object(RECORD), record, cancel)
    }
}
