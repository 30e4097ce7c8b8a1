//! Applies a tar backup.

use std::fs::File;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use astreamer::{Member, MemberKind, MemberSink, Offload, read_range};
use pgbase_core::check::Checklist;
use pgbase_core::names::as_path;
use pgbase_core::{Archive, CancelToken, Error, Result, names, workers};
use pgbase_format::tablespace_map;

use super::Restore;
use super::version::Version;
use crate::combine::CombineError;
use crate::combine::chain::ChainBackup;
use crate::combine::layout::Modes;
use crate::combine::metadata::ChainMetadata;
use crate::combine::tree::{
    MAX_TABLESPACE_MAP, Tablespace, admit, check_complete, is_not_copied, is_tablespace_link,
};
use crate::lock;

/// Each takes two cores, and whatever memory its codec and its store need.
const DEFAULT_ARCHIVES: NonZeroUsize = NonZeroUsize::new(2).unwrap();
/// The number and size of the buffers between a decoder and the writer.
const DECODED_BUFFERS: (usize, usize) = (4, 1 << 20);

/// An archive, and its name in the backup.
type Object = (Archive, String);

/// The archives of one backup, the data directory's first.
pub(in crate::combine) struct Archives(Vec<Object>);

impl Archives {
    pub fn list(backup: &ChainBackup, cancel: &CancelToken) -> Result<Self> {
        let mut objects = backup.stored.list(cancel)?.archives;
        // The list is in order of name, so an archive's variants are neighbours.
        if let Some([(_, one), (_, other)]) = objects.windows(2).find(|pair| pair[0].0 == pair[1].0)
        {
            let problem = format!("the backup also has {other:?}");
            return Err(CombineError::invalid(backup.root.join(one), problem));
        }
        objects.sort_by_key(|(archive, _)| *archive != Archive::Base);
        if objects.first().is_none_or(|(archive, _)| *archive != Archive::Base) {
            let backup = backup.root.clone();
            return Err(CombineError::NotABackup { backup, name: "base.tar" }.into());
        }
        Ok(Self(objects))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Object> {
        self.0.iter()
    }

    pub(super) fn apply(&self, restore: &Arc<Restore>, index: usize) -> Result<()> {
        let backup = &restore.backups[index];
        if !restore.is_newest(index) {
            let wanted = lock(&restore.wanted);
            let is_needed = |(archive, _): &&Object| {
                let prefix = archive.path_prefix().into_bytes();
                let next = wanted.range(prefix.clone()..).next();
                *archive == Archive::Base || next.is_some_and(|(path, _)| path.starts_with(&prefix))
            };
            let needed: Vec<_> = self.0.iter().filter(is_needed).collect();
            drop(wanted);
            return self.read(restore, index, needed.into_iter(), &Arc::default());
        }

        let seen = Arc::new(backup.checklist());
        // The data directory's archive says where the others go. An in-place tablespace is not
        // mentioned there, and becomes a directory of the output.
        let (base, others) = self.0.split_at(1);
        self.read(restore, index, base.iter(), &seen)?;
        restore.output.warn_of_unused_mappings(&restore.combine);
        self.read(restore, index, others.iter(), &seen)?;
        check_complete(backup, &seen)
    }

    fn read<'a>(
        &self,
        restore: &Arc<Restore>,
        index: usize,
        objects: impl Iterator<Item = &'a Object> + Send,
        seen: &Arc<Checklist>,
    ) -> Result<()> {
        let (backup, cancel) = (&restore.backups[index], restore.cancel_token());
        let threads = restore.combine.jobs.unwrap_or(DEFAULT_ARCHIVES);
        let read = |(): &mut (), (archive, name): &Object| {
            let shown = backup.root.join(name);
            let applier = Box::new(Applier {
                restore: Arc::clone(restore),
                index,
                prefix: archive.path_prefix(),
                shown: shown.clone(),
                archives: self.0.iter().map(|(archive, _)| *archive).collect(),
                seen: Arc::clone(seen),
                sets_modes: *archive == Archive::Base && restore.is_newest(index),
                current: None,
            });
            let (count, size) = DECODED_BUFFERS;
            // Decoding then goes on beside the checking and the writing.
            let sink: Box<dyn MemberSink> = match *name == archive.file_name(None) {
                true => applier,
                false => Box::new(Offload::members(cancel, applier)?.buffers(count, size)),
            };
            backup.stored.stream(name, sink, cancel).map_err(|error| name_archive(error, shown))
        };
        workers::for_each(threads, cancel, objects, || (), read)
    }
}

/// The stages that decode do not know what they are reading.
pub(in crate::combine) fn name_archive(error: Error, archive: PathBuf) -> Error {
    match error {
        Error::Io { path: None, cause, .. } => Error::file("read", archive, cause),
        Error::CorruptStream { .. }
        | Error::TruncatedStream(_)
        | Error::InvalidTar { .. }
        | Error::TruncatedTar { .. }
        | Error::UnsupportedMember { .. } => CombineError::invalid(archive, error),
        error => error,
    }
}

/// The stage that takes the members of one archive.
struct Applier {
    restore: Arc<Restore>,
    index: usize,
    prefix: String,
    shown: PathBuf,
    /// All those of the backup.
    archives: Vec<Archive>,
    /// The files of the newest backup's manifest that have passed.
    seen: Arc<Checklist>,
    /// The first member shows whether the cluster allows group access.
    sets_modes: bool,
    /// With its name, if it is being kept in memory.
    current: Option<(Version, Option<&'static str>)>,
}

impl Applier {
    fn begin_file(&mut self, path: &[u8], member: &Member, shown: PathBuf) -> Result<()> {
        let (restore, index, size) = (&*self.restore, self.index, member.size());
        let is_newest = restore.is_newest(index);
        let map = is_newest.then_some((names::TABLESPACE_MAP, MAX_TABLESPACE_MAP));
        let mut kept = ChainMetadata::FILES.into_iter().chain(map);
        if let Some((name, limit)) = kept.find(|(name, _)| name.as_bytes() == path) {
            let version = Version::keep(restore, index, path, (size, limit), shown)?;
            self.current = Some((version, Some(name)));
        } else if !is_not_copied(path) {
            if is_newest {
                admit(&restore.backups[index], path, &self.seen, &restore.combine.context)?;
            }
            let version = Version::begin(restore, index, path, size, member.mode(), shown)?;
            self.current = Some((version, None));
        }
        Ok(())
    }

    /// Makes a member of the newest backup that is not a regular file. The only links that the
    /// output gets lead to mapped tablespaces, so no member can be written through another.
    fn begin_other(&self, path: &Path, member: &Member, shown: PathBuf) -> Result<()> {
        let Restore { output, combine, backups, .. } = &*self.restore;
        match member.kind() {
            MemberKind::Directory => output.create_directory(path, member.mode()),
            MemberKind::Symlink if path.as_os_str() == names::WAL_DIRECTORY => {
                output.create_directory(path, member.mode())
            }
            MemberKind::Symlink if is_tablespace_link(path) => {
                let location = as_path(member.link_target()).into();
                output.link(&Tablespace { link: path.into(), location }, combine, backups)
            }
            MemberKind::Symlink => {
                combine.context.warn(format_args!("skipping the symbolic link {shown:?}"));
                Ok(())
            }
            _ => Err(CombineError::invalid(shown, "it is a hard link, which no backup has")),
        }
    }

    fn link_tablespaces(&self, map: &[u8]) -> Result<()> {
        let Restore { output, combine, backups, .. } = &*self.restore;
        let is_mapped = |entry: &tablespace_map::Entry| {
            combine.mappings.iter().any(|mapping| mapping.matches(as_path(entry.path())))
        };
        // Version 13 escapes less than later ones, and the version is not known yet. The locations
        // only serve to choose mappings, so those decide.
        let old = tablespace_map::parse(map, 13).ok().filter(|it| it.iter().all(is_mapped));
        let entries = old.map_or_else(|| tablespace_map::parse(map, 14), Ok);
        let invalid = |cause| CombineError::invalid(self.shown.join(names::TABLESPACE_MAP), cause);
        for entry in entries.map_err(invalid)? {
            let (archive, root) = (Archive::Tablespace(entry.oid()), &backups[self.index].root);
            if !self.archives.contains(&archive) {
                let problem = format!("it has no archive for its tablespace {archive}");
                return Err(CombineError::invalid(root, problem));
            }
            let link = Path::new(names::TABLESPACE_DIRECTORY).join(archive.to_string());
            let location = as_path(entry.path()).into();
            output.link(&Tablespace { link, location }, combine, backups)?;
        }
        Ok(())
    }
}

/// The path of `member` in the cluster, or `None` for the root of its archive, `shown`.
pub(in crate::combine) fn path_in_cluster(
    member: &Member,
    prefix: &str,
    shown: &Path,
) -> Result<Option<Vec<u8>>> {
    if member.path() == b"." && member.kind() == MemberKind::Directory {
        return Ok(None);
    }
    if !member.as_path().components().all(|part| matches!(part, Component::Normal(_))) {
        let problem = format!("its member {:?} leads outside it", member.as_path());
        return Err(CombineError::invalid(shown, problem));
    }
    Ok(Some([prefix.as_bytes(), member.path()].concat()))
}

impl MemberSink for Applier {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.restore.cancel_token().check()?;
        if std::mem::take(&mut self.sets_modes) {
            self.restore.output.set_modes(Modes::of_archive(member.mode()))?;
        }
        let Some(path) = path_in_cluster(member, &self.prefix, &self.shown)? else { return Ok(()) };
        let shown = self.shown.join(member.as_path());
        match member.kind() {
            MemberKind::File => self.begin_file(&path, member, shown),
            _ if self.restore.is_newest(self.index) => {
                self.begin_other(as_path(&path), member, shown)
            }
            _ => Ok(()),
        }
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        // A few compressed bytes can stand for very many of these.
        self.restore.cancel_token().check()?;
        self.current.iter_mut().try_for_each(|(version, _)| version.data(&self.restore, bytes))
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        let Some((version, kept)) = self.current.take() else { return Ok(()) };
        let restore = &*self.restore;
        let bytes = version.end(restore)?;
        match kept {
            Some(names::TABLESPACE_MAP) => self.link_tablespaces(&bytes),
            Some(name) => {
                lock(&restore.chain_metadata).add(&restore.backups, self.index, name, bytes)
            }
            None => Ok(()),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
