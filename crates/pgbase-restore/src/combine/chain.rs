//! The backups to combine.

use std::path::PathBuf;

use pgbase_core::names::as_path;
use pgbase_core::{CancelToken, Context, Result, names};
use pgbase_format::manifest::ListedFile;

use super::CombineError;
use super::input::{Input, is_not_found};
use super::metadata::{ChainMetadata, Metadata};
use super::pages;
use crate::index::ManifestIndex;
use crate::{BackupFormat, StoredBackup};

/// Whether `pg_verifybackup` ignores `path`. Such files change after a backup is taken, so what a
/// manifest says of them may be stale.
pub(super) fn is_exempt(path: &[u8]) -> bool {
    matches!(path, b"postgresql.auto.conf" | b"recovery.signal" | b"standby.signal") || is_wal(path)
}

pub(super) fn is_wal(path: &[u8]) -> bool {
    names::below(names::WAL_DIRECTORY, path).is_some()
}

/// The files of one backup. Only those of a plain one can be opened.
pub(super) struct ChainBackup {
    /// The directory, or what messages call the store.
    pub root: PathBuf,
    pub stored: StoredBackup,
    pub is_plain: bool,
    pub manifest: Option<ManifestIndex>,
}

impl ChainBackup {
    /// Loads the manifests. Fails if there is no backup.
    pub fn load_all(backups: &[StoredBackup], cancel: &CancelToken) -> Result<Vec<Self>> {
        if backups.is_empty() {
            return Err(CombineError::NoBackups.into());
        }
        backups.iter().map(|backup| Self::load(backup, cancel)).collect()
    }

    pub fn load(backup: &StoredBackup, cancel: &CancelToken) -> Result<Self> {
        let is_plain = backup.format()? == BackupFormat::Plain;
        let manifest = match backup.manifest(cancel) {
            Err(error) if is_not_found(&error) => None,
            loaded => Some(loaded?),
        };
        Ok(Self { root: backup.name().into(), stored: backup.clone(), is_plain, manifest })
    }

    pub fn path(&self, path: &[u8]) -> PathBuf {
        self.root.join(as_path(path))
    }

    pub fn listed(&self, path: &[u8]) -> Option<ListedFile<'_>> {
        self.manifest.as_ref()?.find(path).filter(|_| !is_exempt(path))
    }

    /// Whether the backup has `path`. Its manifest decides, so a stray file is never built on.
    pub fn has(&self, path: &[u8]) -> bool {
        match &self.manifest {
            Some(manifest) => manifest.find(path).is_some(),
            // A file that cannot be inspected is reported when it is opened.
            None => self.path(path).try_exists().unwrap_or(true),
        }
    }

    pub fn open(&self, path: &[u8], cancel: &CancelToken) -> Result<Input> {
        Input::open(self.path(path), self.listed(path), cancel)
    }

    /// The checked contents of a small file that every backup has.
    pub fn read(&self, name: &'static str, limit: usize, cancel: &CancelToken) -> Result<Vec<u8>> {
        if !self.root.join(name).try_exists().unwrap_or(true) {
            return Err(CombineError::NotABackup { backup: self.root.clone(), name }.into());
        }
        self.open(name.as_bytes(), cancel)?.into_bytes(limit)
    }
}

/// A full plain backup and the incrementals on top of it.
pub(super) struct Chain {
    /// Oldest first. Never empty.
    pub backups: Vec<ChainBackup>,
    /// The newest backup's.
    pub metadata: Metadata,
    /// Whether all the backups are known to have them.
    pub has_page_checksums: bool,
}

impl Chain {
    /// Reads the labels and control files, and checks that the backups fit together.
    pub fn check(backups: Vec<ChainBackup>, skip_check: bool, context: &Context) -> Result<Self> {
        let chain_metadata = ChainMetadata::open(&backups, context.cancel_token())?;
        let metadata = chain_metadata.close(&backups, skip_check, context)?;
        Ok(Self {
            has_page_checksums: pages::have_checksums(&chain_metadata, &backups),
            backups,
            metadata,
        })
    }

    pub fn newest(&self) -> &ChainBackup {
        newest(&self.backups)
    }
}

/// The backup that decides which files the output has.
pub(super) fn newest(backups: &[ChainBackup]) -> &ChainBackup {
    &backups[backups.len() - 1]
}
