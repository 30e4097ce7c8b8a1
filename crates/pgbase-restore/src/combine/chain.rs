//! The backups to combine.

use std::path::PathBuf;
use std::sync::Arc;

use pgbase_core::check::{Checklist, is_exempt};
use pgbase_core::names::as_path;
use pgbase_core::{CancelToken, Context, Result, names};
use pgbase_format::manifest::ListedFile;

use super::CombineError;
use super::input::{Input, is_not_found};
use super::metadata::{ChainMetadata, Metadata};
use super::pages;
use super::spool::Spool;
use crate::index::ManifestIndex;
use crate::{BackupFormat, StoredBackup};

pub(super) fn is_wal(path: &[u8]) -> bool {
    names::below(names::WAL_DIRECTORY, path).is_some()
}

/// One backup of a chain. Its files can be opened if it is plain, or as far as they are spooled.
pub(super) struct ChainBackup {
    /// The directory, or what messages call the store.
    pub root: PathBuf,
    pub stored: StoredBackup,
    pub is_plain: bool,
    pub manifest: Option<ManifestIndex>,
    pub spool: Option<Arc<Spool>>,
    /// Whether it is a full tar backup, whose files pass by once and are not spooled as a rule.
    pub is_streamed: bool,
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
        Ok(Self::new(backup, is_plain, manifest))
    }

    pub fn new(stored: &StoredBackup, is_plain: bool, manifest: Option<ManifestIndex>) -> Self {
        let (root, stored) = (stored.name().into(), stored.clone());
        Self { root, stored, is_plain, manifest, spool: None, is_streamed: false }
    }

    pub fn path(&self, path: &[u8]) -> PathBuf {
        self.root.join(as_path(path))
    }

    pub fn listed(&self, path: &[u8]) -> Option<ListedFile<'_>> {
        self.manifest.as_ref()?.find(path).filter(|_| !is_exempt(path))
    }

    /// A checklist of the manifest's files, with none ticked.
    pub fn checklist(&self) -> Checklist {
        self.manifest.as_ref().map_or_else(Checklist::default, |it| Checklist::new(it.files()))
    }

    /// Whether the backup has `path`. Its manifest decides, so a stray file is never built on.
    pub fn has(&self, path: &[u8]) -> bool {
        match &self.manifest {
            Some(manifest) => manifest.find(path).is_some(),
            None => self.is_streamed || self.holds(path),
        }
    }

    /// Whether `path` can be opened, whatever the manifest says.
    pub fn holds(&self, path: &[u8]) -> bool {
        match &self.spool {
            Some(spool) => spool.find(path).is_some(),
            // A file that cannot be inspected is reported when it is opened.
            None => self.is_plain && self.path(path).try_exists().unwrap_or(true),
        }
    }

    /// Whether its label and control file can be read now.
    pub fn has_metadata_at_hand(&self) -> bool {
        self.is_plain || (self.spool.is_some() && !self.is_streamed)
    }

    pub fn open(&self, path: &[u8], cancel: &CancelToken) -> Result<Input> {
        let Some(spool) = &self.spool else {
            return Input::open(self.path(path), self.listed(path), cancel);
        };
        let file =
            spool.find(path).ok_or_else(|| CombineError::Missing { path: self.path(path) })?;
        Input::spooled(self.path(path), (Arc::clone(spool), file), self.listed(path), cancel)
    }

    /// The checked contents of a small file that every backup has.
    pub fn read(&self, name: &'static str, limit: usize, cancel: &CancelToken) -> Result<Vec<u8>> {
        if !self.holds(name.as_bytes()) {
            return Err(CombineError::NotABackup { backup: self.root.clone(), name }.into());
        }
        self.open(name.as_bytes(), cancel)?.into_bytes(limit)
    }
}

/// A full backup and the incrementals on top of it.
pub(super) struct Chain {
    /// Oldest first. Never empty.
    pub backups: Arc<[ChainBackup]>,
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
            backups: backups.into(),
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
