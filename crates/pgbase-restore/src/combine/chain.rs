//! The backups to combine, and whether they fit together.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pgbase_core::{CancelToken, Context, Result, names};
use pgbase_format::manifest::ListedFile;
use pgbase_format::{BackupLabel, ControlFile};

use super::CombineError;
use super::input::{Input, is_not_found};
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

pub(super) fn as_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

/// The files of one plain backup.
pub(super) struct Files {
    pub root: PathBuf,
    pub manifest: Option<ManifestIndex>,
}

impl Files {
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

/// One backup of a chain.
pub(super) struct Link {
    pub files: Files,
    pub label: BackupLabel,
    pub control: ControlFile,
    pub control_bytes: Vec<u8>,
}

impl Link {
    fn load(backup: &StoredBackup, cancel: &CancelToken) -> Result<Self> {
        let (Some(root), BackupFormat::Plain) = (backup.path(), backup.format()?) else {
            return Err(CombineError::NotPlain { backup: backup.name().into() }.into());
        };
        let manifest = match backup.manifest(cancel) {
            Err(error) if is_not_found(&error) => None,
            loaded => Some(loaded?),
        };
        let files = Files { root: root.into(), manifest };
        let label = files.read(names::LABEL, BackupLabel::MAX_SIZE, cancel)?;
        let label = BackupLabel::parse(&label)
            .map_err(|cause| CombineError::invalid(root.join(names::LABEL), cause))?;
        let control_bytes = files.read(names::CONTROL_FILE, ControlFile::SIZE, cancel)?;
        let control = ControlFile::parse(&control_bytes)
            .map_err(|cause| CombineError::invalid(root.join(names::CONTROL_FILE), cause))?;
        let link = Self { files, label, control, control_bytes };
        link.check_manifest_is_own()?;
        Ok(link)
    }

    /// Checksums would show this too, but a manifest need not have them.
    fn check_manifest_is_own(&self) -> Result<(), CombineError> {
        let Some(manifest) = &self.files.manifest else { return Ok(()) };
        // A version 1 manifest has no identifier, and some start their WAL before the backup.
        let Some(identifier) = manifest.system_identifier() else { return Ok(()) };
        let what = if identifier != self.control.system_identifier() {
            "system identifier"
        } else if !manifest.wal_ranges().iter().any(|range| range.start == self.label.start()) {
            "start in the WAL"
        } else {
            return Ok(());
        };
        Err(CombineError::ForeignManifest { backup: self.files.root.clone(), what })
    }

    fn check_follows(&self, previous: &Self) -> Result<(), CombineError> {
        let (earlier, later) = (previous.files.root.clone(), self.files.root.clone());
        for ((what, earlier_value), (_, later_value)) in
            identity(&previous.control).into_iter().zip(identity(&self.control))
        {
            if earlier_value != later_value {
                return Err(CombineError::DifferentClusters {
                    earlier,
                    later,
                    what,
                    earlier_value,
                    later_value,
                });
            }
        }
        let (timeline, start) = (previous.label.timeline(), previous.label.start());
        Err(match self.label.incremental_from() {
            None => CombineError::LaterIsFull { earlier, later },
            Some(from) if from == (timeline, start) => return Ok(()),
            Some(_) if self.label.start() <= start => CombineError::OutOfOrder { earlier, later },
            Some((wanted, _)) if wanted != timeline => {
                CombineError::Timeline { earlier, later, wanted, found: timeline }
            }
            Some((_, wanted)) => CombineError::Gap { earlier, later, wanted, found: start },
        })
    }
}

fn identity(control: &ControlFile) -> [(&'static str, u64); 5] {
    [
        ("system identifier", control.system_identifier()),
        ("control file version", control.version().into()),
        ("catalog version", control.catalog_version().into()),
        ("block size", control.block_size().into()),
        ("number of blocks per segment", control.blocks_per_segment().into()),
    ]
}

/// A full backup and the incrementals on top of it, oldest first. Never empty.
pub(super) struct Chain(Vec<Link>);

impl Chain {
    pub fn load(backups: &[StoredBackup], context: &Context) -> Result<Self> {
        let links = backups.iter().map(|backup| Link::load(backup, context.cancel_token()));
        let links = links.collect::<Result<Vec<_>>>()?;
        let (last, older) = links.split_last().ok_or(CombineError::NoBackups)?;
        links.windows(2).try_for_each(|pair| pair[1].check_follows(&pair[0]))?;
        if links[0].label.incremental_from().is_some() {
            let backup = links[0].files.root.clone();
            return Err(CombineError::FirstIsIncremental { backup }.into());
        }

        let page_checksums = last.control.checksum_version();
        let differs = older.iter().rfind(|link| link.control.checksum_version() != page_checksums);
        if let Some(link) = differs.filter(|_| page_checksums != 0) {
            context.warn(format_args!(
                "{:?} has page checksums, but {:?} does not, so pages of the output may have wrong \
                 ones; turn them off and on again with pg_checksums once it has recovered",
                last.files.root, link.files.root,
            ));
        }
        for link in older.iter().filter(|link| link.files.manifest.is_none()) {
            let root = &link.files.root;
            context.warn(format_args!("{root:?} has no manifest, so damage in it goes unnoticed"));
        }
        Ok(Self(links))
    }

    pub fn links(&self) -> &[Link] {
        &self.0
    }

    /// The backup that decides which files the output has.
    pub fn newest(&self) -> &Link {
        &self.0[self.0.len() - 1]
    }
}
