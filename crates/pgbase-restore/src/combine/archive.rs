//! Reads one archive of a chain, and passes on the wanted members under their paths in the cluster.
//!
//! The files that describe the backup are checked and noted on the way, wanted or not.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use astreamer::{Codec, Member, MemberKind, MemberSink, Offload, read_range};
use pgbase_core::check::{Checklist, FileCheck};
use pgbase_core::{Archive, Context, Result, names};

use super::chain::ChainBackup;
use super::listed::start_check;
use super::tree::{admit, is_not_copied, is_tablespace_link};
use super::{CombineError, metadata};
use crate::members::is_inside;
use crate::reader::SMALL_FILES;

/// The number and size of the buffers between a decoder and the rest.
const DECODED_BUFFERS: (usize, usize) = (4, 1 << 20);

/// Says by its path whether a file is passed on.
pub(super) type Wanted = Arc<dyn Fn(&[u8]) -> bool + Send + Sync>;

/// How the archives of the backup at `index` are read.
#[derive(Clone)]
pub(super) struct ArchiveReader {
    pub backups: Arc<[ChainBackup]>,
    pub index: usize,
    pub wanted: Wanted,
    /// Whether the wanted files are compared with the manifest here, and not by whoever takes them.
    pub checks_files: bool,
    /// Set if the wanted files go straight to the output. It gets those that the manifest lists.
    pub seen: Option<Arc<Checklist>>,
    pub context: Context,
}

impl ArchiveReader {
    /// Directories and links are passed on only from the newest backup.
    pub fn read(&self, archive: Archive, next: Box<dyn MemberSink>) -> Result<()> {
        let backup = &self.backups[self.index];
        backup.reader.with_object(archive, |object @ (_, name)| {
            let mut sink: Box<dyn MemberSink> = Box::new(Stage {
                reader: self.clone(),
                archive,
                shown: backup.root.join(name),
                is_passing: false,
                file: None,
                next,
            });
            // Decoding then goes on beside the checking and the writing. For lz4, which is quick
            // and has threads of its own, the copy would cost more than that saves.
            if ![None, Some(Codec::Lz4)].iter().any(|codec| *name == archive.file_name(*codec)) {
                let (count, size) = DECODED_BUFFERS;
                let offload = Offload::members(self.context.cancel_token(), sink)?;
                sink = Box::new(offload.buffers(count, size));
            }
            backup.reader.stream(object, sink)
        })
    }
}

/// What the output gets for `member`, which is not a regular file and has its path in the cluster.
/// The only links that it gets are those of tablespaces, so no member can be written through another.
pub(super) fn admit_other(
    member: Member,
    shown: &Path,
    context: &Context,
) -> Result<Option<Member>> {
    match member.kind() {
        MemberKind::Directory => Ok(Some(member)),
        MemberKind::Symlink if member.path() == names::WAL_DIRECTORY.as_bytes() => {
            Ok(Some(Member::directory(member.path()).with_mode(member.mode())))
        }
        MemberKind::Symlink if is_tablespace_link(member.as_path()) => Ok(Some(member)),
        MemberKind::Symlink => {
            context.warn(format_args!("skipping the symbolic link {shown:?}"));
            Ok(None)
        }
        _ => Err(CombineError::invalid(shown, "it is a hard link, which no backup has")),
    }
}

struct Stage {
    reader: ArchiveReader,
    archive: Archive,
    shown: PathBuf,
    is_passing: bool,
    file: Option<CheckedFile>,
    next: Box<dyn MemberSink>,
}

struct CheckedFile {
    shown: PathBuf,
    check: FileCheck,
    /// Its index among the [`SMALL_FILES`], and its contents.
    kept: Option<(usize, Vec<u8>)>,
}

impl Stage {
    /// Says whether the file is passed on.
    fn begin_file(&mut self, path: &[u8], size: u64, shown: PathBuf) -> Result<bool> {
        let ArchiveReader { backups, index, wanted, checks_files, seen, context } = &self.reader;
        let (backup, is_wanted) = (&backups[*index], wanted(path));
        // Damage in an older backup's version file or map does no harm.
        let matters = |name| *index + 1 == backups.len() || metadata::FILES.contains(&name);
        let kept = SMALL_FILES.iter().position(|it| it.0.as_bytes() == path && matters(it.0));
        if let Some(limit) = kept.map(|it| SMALL_FILES[it].1).filter(|&it| size > it as u64) {
            return Err(CombineError::too_large(shown, limit));
        }
        if let Some(seen) = seen.as_ref().filter(|_| is_wanted && !is_not_copied(path)) {
            admit(backup, path, seen, context)?;
        }
        if kept.is_some() || (is_wanted && *checks_files) {
            let check = start_check(backup.listed(path)?, size)
                .map_err(|mismatch| CombineError::mismatch(&shown, mismatch))?;
            self.file = Some(CheckedFile { shown, check, kept: kept.map(|it| (it, Vec::new())) });
        }
        Ok(is_wanted)
    }
}

impl MemberSink for Stage {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let ArchiveReader { backups, index, context, .. } = &self.reader;
        context.cancel_token().check()?;
        self.is_passing = false;
        if self.archive == Archive::Base {
            backups[*index].reader.note_member(member);
        }
        if member.path() == b"." && member.kind() == MemberKind::Directory {
            return Ok(());
        } else if !is_inside(member.path()) {
            return Err(CombineError::leads_outside(&self.shown, member));
        }
        let shown = self.shown.join(member.as_path());
        let path = [self.archive.path_prefix().as_bytes(), member.path()].concat();
        let member = member.clone().with_path(path);
        let passing = match member.kind() {
            MemberKind::File => {
                self.begin_file(member.path(), member.size(), shown)?.then_some(member)
            }
            _ if index + 1 == backups.len() => admit_other(member, &shown, context)?,
            _ => None,
        };
        self.is_passing = passing.is_some();
        passing.map_or(Ok(()), |member| self.next.begin(&member))
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        // A few compressed bytes can stand for very many of these.
        self.reader.context.cancel_token().check()?;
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
        if let Some(CheckedFile { shown, check, kept }) = self.file.take() {
            check.finish().map_err(|mismatch| CombineError::mismatch(shown, mismatch))?;
            if let Some((which, contents)) = kept {
                self.reader.backups[self.reader.index].reader.note_small_file(which, contents)?;
                metadata::check_fit(&self.reader.backups)?;
            }
        }
        if self.is_passing { self.next.end() } else { Ok(()) }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}
