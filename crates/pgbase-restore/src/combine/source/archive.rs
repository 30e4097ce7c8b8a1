//! Reads one archive of a chain, and passes on the wanted members under their paths in the cluster.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, read_range};
use pgbase_core::check::{Checklist, FileCheck};
use pgbase_core::names::as_path;
use pgbase_core::{Archive, Context, Result, names};

use crate::combine::CombineError;
use crate::combine::chain::ChainBackup;
use crate::combine::metadata::ChainMetadata;
use crate::combine::stream::{name_archive, path_in_cluster};
use crate::combine::tree::{admit, is_tablespace_link};
use crate::lock;

/// Says by its path whether a file is passed on.
pub(super) type Wanted = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;

/// What the full backup's archives are checked against, and teach, as they pass.
pub(super) struct FullBackupCheck {
    pub backups: Arc<[ChainBackup]>,
    pub metadata: Mutex<ChainMetadata>,
    /// The files of the manifest that have passed. Only kept if no backup is newer.
    pub seen: Option<Checklist>,
}

/// Without `check`, the files are checked later, when they are read from a spool.
pub(super) fn read(
    backup: &ChainBackup,
    (archive, name): &(Archive, String),
    wanted: &Wanted,
    check: Option<&Arc<FullBackupCheck>>,
    next: Box<dyn MemberSink>,
    context: &Context,
) -> Result<()> {
    let shown = backup.root.join(name);
    let stage = Box::new(Stage {
        prefix: archive.path_prefix(),
        shown: shown.clone(),
        wanted: Arc::clone(wanted),
        check: check.cloned(),
        context: context.clone(),
        is_passing: false,
        file: None,
        next,
    });
    let streamed = backup.stored.stream(name, stage, context.cancel_token());
    streamed.map_err(|error| name_archive(error, shown))
}

struct Stage {
    prefix: String,
    shown: PathBuf,
    wanted: Wanted,
    check: Option<Arc<FullBackupCheck>>,
    context: Context,
    is_passing: bool,
    file: Option<CheckedFile>,
    next: Box<dyn MemberSink>,
}

struct CheckedFile {
    shown: PathBuf,
    check: FileCheck,
    /// The name and contents of the label or the control file.
    kept: Option<(&'static str, Vec<u8>)>,
}

impl Stage {
    fn begin_file(&mut self, path: &[u8], size: u64, shown: PathBuf) -> Result<()> {
        self.is_passing = (self.wanted)(path);
        let Some(FullBackupCheck { backups, seen, .. }) = self.check.as_deref() else {
            return Ok(());
        };
        let kept = ChainMetadata::FILES.into_iter().find(|(name, _)| name.as_bytes() == path);
        if !self.is_passing && kept.is_none() {
            return Ok(());
        }
        if let Some((_, limit)) = kept.filter(|(_, limit)| size > *limit as u64) {
            return Err(CombineError::invalid(
                shown,
                format!("it is over the limit of {limit} bytes"),
            ));
        }
        if let Some(seen) = seen {
            admit(&backups[0], path, seen, &self.context)?;
        }
        let check = FileCheck::new(backups[0].listed(path), size)
            .map_err(|mismatch| CombineError::mismatch(&shown, mismatch))?;
        let kept = kept.map(|(name, _)| (name, Vec::new()));
        self.file = Some(CheckedFile { shown, check, kept });
        Ok(())
    }
}

impl MemberSink for Stage {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.context.cancel_token().check()?;
        self.is_passing = false;
        let Some(path) = path_in_cluster(member, &self.prefix, &self.shown)? else { return Ok(()) };
        let shown = self.shown.join(member.as_path());
        match member.kind() {
            MemberKind::File => self.begin_file(&path, member.size(), shown)?,
            MemberKind::Directory => self.is_passing = true,
            // The output makes these two kinds itself.
            MemberKind::Symlink if path == names::WAL_DIRECTORY.as_bytes() => {}
            MemberKind::Symlink if is_tablespace_link(as_path(&path)) => {}
            MemberKind::Symlink => {
                self.context.warn(format_args!("skipping the symbolic link {shown:?}"));
            }
            _ => {
                return Err(CombineError::invalid(shown, "it is a hard link, which no backup has"));
            }
        }
        if self.is_passing { self.next.begin(&member.clone().with_path(path)) } else { Ok(()) }
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        // A few compressed bytes can stand for very many of these.
        self.context.cancel_token().check()?;
        if let Some(file) = &mut self.file {
            file.check.update(bytes);
            if let Some((_, kept)) = &mut file.kept {
                kept.extend_from_slice(bytes);
            }
        }
        if self.is_passing { self.next.data(bytes) } else { Ok(()) }
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        if let Some((file, check)) = self.file.take().zip(self.check.as_deref()) {
            file.check.finish().map_err(|mismatch| CombineError::mismatch(file.shown, mismatch))?;
            if let Some((name, bytes)) = file.kept {
                lock(&check.metadata).add(&check.backups, 0, name, bytes)?;
            }
        }
        if self.is_passing { self.next.end() } else { Ok(()) }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}
