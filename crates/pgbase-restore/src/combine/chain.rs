//! The backups to combine.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pgbase_core::check::{Checklist, is_exempt};
use pgbase_core::{Archive, CancelToken, Context, Result, names, workers};
use pgbase_format::manifest::{ChecksumAlgorithm, ListedFile};

use super::CombineError;
use super::input::{Holder, Input};
use super::metadata::{self, Metadata};
use super::plain::default_jobs;
use super::tree::{incremental_name, whole_name};
use crate::index::ManifestIndex;
use crate::members::{IndexedFile, MemberIndex};
use crate::seekable::Fetcher;
use crate::spool::Spool;
use crate::{BackupReader, StoredBackup};

pub(super) fn is_wal(path: &[u8]) -> bool {
    names::below(names::WAL_DIRECTORY, path).is_some()
}

/// One backup of a chain. Its files can be opened if it is plain or in frames, and otherwise as far
/// as they are spooled.
pub(super) struct ChainBackup {
    /// The directory, or what messages call the store.
    pub root: PathBuf,
    pub reader: BackupReader,
    pub spool: Option<Arc<Spool>>,
    /// Whether it is a full tar backup, whose files pass by once and are not spooled as a rule.
    pub is_streamed: bool,
}

impl ChainBackup {
    /// Opens the backups, several at once since each takes some round trips. Fails if there is none.
    pub fn open_all(
        backups: &[StoredBackup],
        fetcher: &Arc<Fetcher>,
        cancel: &CancelToken,
    ) -> Result<Vec<Self>> {
        if backups.is_empty() {
            return Err(CombineError::NoBackups.into());
        }
        let outcomes: Vec<_> = backups.iter().map(|_| OnceLock::new()).collect();
        let open = |stored: &StoredBackup| {
            let backup = Self::new(stored.open_with(fetcher, cancel)?);
            backup.reader.frames().map_or(Ok(()), |_| backup.read_metadata()).map(|()| backup)
        };
        let jobs = backups.iter().zip(&outcomes);
        workers::for_each(
            default_jobs(),
            &cancel.child(),
            jobs,
            || (),
            |(), (stored, outcome)| {
                outcome.get_or_init(|| open(stored));
                Ok(())
            },
        )?;
        outcomes.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    pub fn new(reader: BackupReader) -> Self {
        Self { root: reader.stored().name().into(), reader, spool: None, is_streamed: false }
    }

    pub fn is_plain(&self) -> bool {
        self.reader.root().is_some()
    }

    /// Whether its files can be opened without a spool.
    pub fn opens_files(&self) -> bool {
        self.is_plain() || self.reader.frames().is_some()
    }

    pub fn manifest(&self) -> Option<&ManifestIndex> {
        self.reader.manifest()
    }

    /// The manifest's files, if there is a manifest.
    pub fn listed_files(&self) -> impl Iterator<Item = ListedFile<'_>> {
        self.manifest().into_iter().flat_map(|manifest| manifest.files().iter())
    }

    /// The archives of a backup that is not plain, the data directory's first.
    pub fn archives(&self) -> Result<Vec<Archive>> {
        if !self.reader.listing().archives.iter().any(|(archive, _)| *archive == Archive::Base) {
            return Err(self.not_a_backup("base.tar").into());
        }
        let archives = self.reader.archives();
        archives.iter().try_for_each(|archive| self.reader.with_object(*archive, |_| Ok(())))?;
        Ok(archives)
    }

    pub fn path(&self, path: &[u8]) -> PathBuf {
        self.reader.path_of(path)
    }

    pub fn listed(&self, path: &[u8]) -> Option<ListedFile<'_>> {
        self.manifest()?.find(path).filter(|_| !is_exempt(path))
    }

    /// Whether a checksum or the digests of its frames cover the file at `path`.
    pub fn vouches_for(&self, path: &[u8]) -> bool {
        let has_checksum =
            |it: ListedFile<'_>| it.checksum().algorithm() != ChecksumAlgorithm::None;
        self.reader.frames().is_some() || self.listed(path).is_some_and(has_checksum)
    }

    /// A checklist of the manifest's files, with none ticked.
    pub fn checklist(&self) -> Checklist {
        self.manifest().map_or_else(Checklist::default, |it| Checklist::new(it.files()))
    }

    /// Whether the backup has `path`. Its manifest decides, so a stray file is never built on.
    pub fn has(&self, path: &[u8]) -> bool {
        match self.manifest() {
            Some(manifest) => manifest.find(path).is_some(),
            None => self.is_streamed || self.holds(path),
        }
    }

    /// Shows the members, if the backup is in frames or has a spool.
    pub fn with_index<T>(&self, read: impl FnOnce(&MemberIndex) -> T) -> Option<T> {
        match self.reader.frames() {
            Some(frames) => Some(read(&frames.index)),
            None => self.spool.as_ref().map(|spool| spool.with_index(read)),
        }
    }

    fn indexed(&self, path: &[u8]) -> Option<IndexedFile> {
        self.with_index(|index| index.files.get(path).copied()).flatten()
    }

    /// Whether `path` can be opened, whatever the manifest says.
    pub fn holds(&self, path: &[u8]) -> bool {
        if self.is_plain() {
            // A file that cannot be inspected is reported when it is opened.
            return self.path(path).try_exists().unwrap_or(true);
        }
        self.indexed(path).is_some()
    }

    pub fn open(&self, path: &[u8], cancel: &CancelToken) -> Result<Input> {
        if self.is_plain() {
            return Input::open(self.path(path), self.listed(path), cancel);
        }
        let holder = match (self.reader.frames(), self.spool.clone().zip(self.indexed(path))) {
            (Some(frames), _) => frames.file(path)?.map(Holder::Frames),
            (None, spooled) => spooled.map(|(spool, file)| Holder::Spool(spool, file)),
        };
        let holder = holder.ok_or_else(|| CombineError::Missing { path: self.path(path) })?;
        Input::new(self.path(path), holder, self.listed(path), cancel)
    }

    /// Reads the label and the control file, of a backup that [opens files](Self::opens_files).
    pub fn read_metadata(&self) -> Result<()> {
        self.require(names::LABEL)?.label()?;
        self.require(names::CONTROL_FILE)?.control_file().map(drop)
    }

    /// The reader, unless the backup lacks `name`, which every backup has.
    pub fn require(&self, name: &'static str) -> Result<&BackupReader, CombineError> {
        if self.holds(name.as_bytes()) { Ok(&self.reader) } else { Err(self.not_a_backup(name)) }
    }

    pub fn not_a_backup(&self, name: &'static str) -> CombineError {
        CombineError::NotABackup { backup: self.root.clone(), name }
    }
}

/// A full backup and the incrementals on top of it.
pub(super) struct Chain {
    /// Oldest first. Never empty.
    pub backups: Arc<[ChainBackup]>,
    /// The newest backup's.
    pub metadata: Metadata,
}

impl Chain {
    /// Reads the labels and control files, and checks that the backups fit together.
    pub fn check(backups: Vec<ChainBackup>, skip_check: bool, context: &Context) -> Result<Self> {
        metadata::open(&backups)?;
        let metadata = metadata::close(&backups, skip_check, context)?;
        Ok(Self { backups: backups.into(), metadata })
    }

    pub fn newest(&self) -> &ChainBackup {
        newest(&self.backups)
    }
}

/// The backup that decides which files the output has.
pub(super) fn newest(backups: &[ChainBackup]) -> &ChainBackup {
    &backups[backups.len() - 1]
}

/// The backups that have a version of the output's file at `path`, with its name there: from the
/// newest back to the first that has it whole.
pub(super) fn versions<'a>(
    backups: &'a [ChainBackup],
    path: &[u8],
) -> Vec<(&'a ChainBackup, Vec<u8>)> {
    let (mut found, changes) = (Vec::new(), incremental_name(path));
    for backup in backups.iter().rev() {
        if backup.has(path) || !backup.has(&changes) || whole_name(&changes).is_none() {
            found.push((backup, path.into()));
            break;
        }
        found.push((backup, changes.clone()));
    }
    found
}
