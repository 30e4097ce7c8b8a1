//! The backups to combine.

use std::borrow::Cow;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pgbase_core::check::{Checklist, is_exempt};
use pgbase_core::{Archive, CancelToken, Context, Result, names, workers};
use pgbase_format::manifest::{ChecksumAlgorithm, FileList, ListedFile};

use super::CombineError;
use super::input::{Holder, Input};
use super::listed::{Listed, SpooledManifest};
use super::metadata::{self, Metadata};
use super::plain::default_jobs;
use super::tree::{incremental_name, whole_name};
use crate::index::ManifestIndex;
use crate::members::{IndexedFile, MemberIndex};
use crate::seekable::Fetcher;
use crate::spool::Spool;
use crate::table::TableSpool;
use crate::{BackupReader, StoredBackup};

/// How much the manifests of the backups that are being opened at once may take.
const OPENING_MEMORY: usize = 8 << 20;
/// The first backup and the newest are consulted most, so their members stay in memory up to this
/// size, which is some 300,000 files.
const END_INDEX_MEMORY: usize = 8 << 20;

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
    /// Whether it lists a file that nothing vouches for. A server lists the WAL that it fetched
    /// without checksums, which does not count.
    pub lacks_checksums: bool,
    /// The size of the manifest's files, if there is a manifest.
    pub listed_bytes: Option<u64>,
    /// The manifest's files, if they have left memory. The reader then knows only the few that
    /// describe a backup. This never happens to the first backup or the newest.
    spooled_files: Option<SpooledManifest>,
}

impl ChainBackup {
    /// Opens the backups, several at once since each takes some round trips. Fails if there is none.
    ///
    /// The long lists of those between the first and the last go to `tables`, as do very long lists
    /// of members of any.
    pub fn open_all(
        backups: &[StoredBackup],
        fetcher: &Arc<Fetcher>,
        tables: &TableSpool,
        cancel: &CancelToken,
    ) -> Result<Vec<Self>> {
        let last = backups.len().checked_sub(1).ok_or(CombineError::NoBackups)?;
        let open = |index: usize| -> Result<Self> {
            super::links::check(backups[index].name(), cancel)?;
            let mut backup = Self::new(backups[index].open_with(fetcher, cancel)?);
            if backup.reader.frames().is_some() {
                backup.read_metadata()?;
            }
            if (1..last).contains(&index) {
                backup.spill(tables);
            } else if backup.with_index(MemberIndex::memory) > Some(END_INDEX_MEMORY) {
                backup.reader.spill_members(tables);
            }
            Ok(backup)
        };
        let outcomes: Vec<_> = backups.iter().map(|_| OnceLock::new()).collect();
        let open_some = |indexes: Vec<usize>, threads| {
            let work = |(): &mut (), index: usize| {
                outcomes[index].get_or_init(|| open(index));
                Ok(())
            };
            workers::for_each(threads, &cancel.child(), indexes.into_iter(), || (), work)
        };
        // The two ends show how much memory each of the others will take for a while.
        open_some(vec![0, last], default_jobs())?;
        let manifests = outcomes.iter().filter_map(|it| it.get()?.as_ref().ok()?.manifest());
        let memory = manifests.map(|manifest| manifest.files().memory()).max().unwrap_or(0);
        let room = NonZeroUsize::new(OPENING_MEMORY / memory.max(1)).unwrap_or(NonZeroUsize::MIN);
        open_some((1..last).collect(), default_jobs().min(room))?;
        outcomes.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    pub fn new(reader: BackupReader) -> Self {
        let files = reader.manifest().map(ManifestIndex::files);
        let is_bare = |file: ListedFile<'_>| {
            file.checksum().algorithm() == ChecksumAlgorithm::None && !is_exempt(&file.path())
        };
        let add = |sum: u64, file: ListedFile<'_>| sum.saturating_add(file.size());
        Self {
            root: reader.stored().name().into(),
            spool: None,
            is_streamed: false,
            lacks_checksums: reader.frames().is_none()
                && files.is_some_and(|files| files.iter().any(is_bare)),
            listed_bytes: files.map(|files| files.iter().fold(0, add)),
            spooled_files: None,
            reader,
        }
    }

    fn spill(&mut self, tables: &TableSpool) {
        self.reader.spill_members(tables);
        let files = self.manifest().map(ManifestIndex::files);
        self.spooled_files = files.and_then(|files| SpooledManifest::new(files, tables));
        if self.spooled_files.is_some() {
            self.reader.forget_data_files();
        }
    }

    pub fn is_plain(&self) -> bool {
        self.reader.root().is_some()
    }

    /// Whether its files can be opened without a spool.
    pub fn opens_files(&self) -> bool {
        self.is_plain() || self.reader.frames().is_some()
    }

    /// Only of the first backup and the newest is it sure to have all files.
    pub fn manifest(&self) -> Option<&ManifestIndex> {
        self.reader.manifest()
    }

    /// The manifest's files, which are read back for this if they have left memory.
    pub fn load_files(&self) -> Result<Option<Cow<'_, FileList>>> {
        match &self.spooled_files {
            Some(spooled) => Ok(Some(Cow::Owned(spooled.load()?))),
            None => Ok(self.manifest().map(|manifest| Cow::Borrowed(manifest.files()))),
        }
    }

    /// The files in the manifest of the first backup or the newest, if that has one.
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

    fn find(&self, path: &[u8]) -> Result<Option<Listed>> {
        match &self.spooled_files {
            Some(spooled) => spooled.find(path),
            None => Ok(self.manifest().and_then(|it| it.find(path)).map(Listed::from)),
        }
    }

    /// What the manifest says of `path`, unless that may be stale.
    pub fn listed(&self, path: &[u8]) -> Result<Option<Listed>> {
        if is_exempt(path) { Ok(None) } else { self.find(path) }
    }

    /// Whether a checksum or the digests of its frames cover the file at `path`.
    pub fn vouches_for(&self, path: &[u8]) -> Result<bool> {
        let has_checksum = |it: Listed| it.checksum.algorithm() != ChecksumAlgorithm::None;
        Ok(self.reader.frames().is_some() || self.listed(path)?.is_some_and(has_checksum))
    }

    /// A checklist of the manifest's files, with none ticked.
    pub fn checklist(&self) -> Checklist {
        self.manifest().map_or_else(Checklist::default, |it| Checklist::new(it.files()))
    }

    /// Whether the backup has `path`. Its manifest decides, so a stray file is never built on.
    pub fn has(&self, path: &[u8]) -> Result<bool> {
        match self.manifest() {
            Some(_) => Ok(self.find(path)?.is_some()),
            None => Ok(self.is_streamed || self.holds(path)?),
        }
    }

    /// Shows the members, if the backup is in frames or has a spool.
    pub fn with_index<T>(&self, read: impl FnOnce(&MemberIndex) -> T) -> Option<T> {
        match self.reader.frames() {
            Some(frames) => Some(read(&frames.index)),
            None => self.spool.as_ref().map(|spool| read(&spool.index())),
        }
    }

    fn indexed(&self, path: &[u8]) -> Result<Option<IndexedFile>> {
        self.with_index(|index| index.file(path)).unwrap_or(Ok(None))
    }

    /// Whether `path` can be opened, whatever the manifest says.
    pub fn holds(&self, path: &[u8]) -> Result<bool> {
        if self.is_plain() {
            // A file that cannot be inspected is reported when it is opened.
            return Ok(self.path(path).try_exists().unwrap_or(true));
        }
        Ok(self.indexed(path)?.is_some())
    }

    pub fn open(&self, path: &[u8], cancel: &CancelToken) -> Result<Input> {
        if self.is_plain() {
            return Input::open(self.path(path), self.listed(path)?, cancel);
        }
        let holder = match (self.reader.frames(), &self.spool) {
            (Some(frames), _) => frames.file(path)?.map(Holder::Frames),
            (None, Some(spool)) => {
                self.indexed(path)?.map(|it| Holder::Spool(Arc::clone(spool), it))
            }
            (None, None) => None,
        };
        let holder = holder.ok_or_else(|| CombineError::Missing { path: self.path(path) })?;
        Input::new(self.path(path), holder, self.listed(path)?, cancel)
    }

    /// Reads the label and the control file, of a backup that [opens files](Self::opens_files).
    pub fn read_metadata(&self) -> Result<()> {
        self.require(names::LABEL)?.label()?;
        self.require(names::CONTROL_FILE)?.control_file().map(drop)
    }

    /// The reader, unless the backup lacks `name`, which every backup has.
    pub fn require(&self, name: &'static str) -> Result<&BackupReader> {
        if !self.holds(name.as_bytes())? {
            return Err(self.not_a_backup(name).into());
        }
        Ok(&self.reader)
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
    pub fn check(backups: Vec<ChainBackup>, skip_checks: bool, context: &Context) -> Result<Self> {
        metadata::open(&backups)?;
        let metadata = metadata::close(&backups, skip_checks, context)?;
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
) -> Result<Vec<(&'a ChainBackup, Vec<u8>)>> {
    let (mut found, changes) = (Vec::new(), incremental_name(path));
    for backup in backups.iter().rev() {
        if whole_name(&changes).is_none() || backup.has(path)? || !backup.has(&changes)? {
            found.push((backup, path.into()));
            break;
        }
        found.push((backup, changes.clone()));
    }
    Ok(found)
}
