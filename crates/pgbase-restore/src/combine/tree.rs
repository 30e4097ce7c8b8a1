//! What the output will hold, which the newest backup alone decides.

use std::collections::HashMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use astreamer::MemberKind;
use pgbase_core::check::{Checklist, is_exempt};
use pgbase_core::{Context, Error, Result, names};
use pgbase_format::manifest::{Checksum, FileList, ListedFile};
use pgbase_format::{IncrementalHeader, tablespace_map};

use super::archive::admit_other;
use super::chain::{ChainBackup, is_wal, newest};
use super::input::Input;
use super::layout::Modes;
use super::metadata::Metadata;
use super::wal::{OwnWal, is_segment};
use super::{CombineError, links, skeleton};
use crate::members::MemberIndex;
use crate::reader::MAX_TABLESPACE_MAP;

const PREFIX: &[u8] = IncrementalHeader::NAME_PREFIX.as_bytes();
/// What the names of our temporary files in a backup begin with. A server leaves all that begins
/// with `pgsql_tmp` out of its backups, so these never meet a file of the cluster's.
pub(super) const SCRATCH: &str = "pgsql_tmp.pgbase";
const LARGE_FILE: u64 = 16 << 20;
/// These are written anew, except for the map: a server would rebuild the output's tablespace
/// links from it, and so use the source's directories.
const NOT_COPIED: [&str; 4] =
    [names::LABEL, names::CONTROL_FILE, names::MANIFEST, names::TABLESPACE_MAP];

/// Splits `path` in front of its last component.
fn split_name(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1))
}

/// The path of the file that `path` holds changes to, if it is an incremental file.
pub(super) fn whole_name(path: &[u8]) -> Option<Vec<u8>> {
    let (directory, name) = split_name(path);
    let name = name.strip_prefix(PREFIX).filter(|name| !matches!(*name, b"" | b"." | b".."))?;
    let holds_relations = directory == b"global/"
        || ["base", names::TABLESPACE_DIRECTORY]
            .iter()
            .any(|top| names::below(top, directory).is_some());
    holds_relations.then(|| [directory, name].concat())
}

/// The path in the output of the file that a backup has at `stored`.
pub(super) fn output_name(stored: &[u8]) -> Vec<u8> {
    whole_name(stored).unwrap_or_else(|| stored.into())
}

pub(super) fn incremental_name(path: &[u8]) -> Vec<u8> {
    let (directory, name) = split_name(path);
    [directory, PREFIX, name].concat()
}

/// A tablespace that lies outside its backup.
#[derive(Clone)]
pub(super) struct Tablespace {
    /// Relative to the backup.
    pub link: PathBuf,
    pub location: PathBuf,
}

pub(super) struct Tree {
    /// Parents first. Includes the tablespaces' links.
    pub directories: Vec<PathBuf>,
    /// Empty unless the newest backup is plain.
    pub tablespaces: Vec<Tablespace>,
    /// In order of their names in the newest backup, each with a guess at its size in the output.
    pub files: FileList,
    pub modes: Modes,
    directory_modes: HashMap<PathBuf, u32>,
}

impl Tree {
    /// Walks the newest of `backups`, which is plain or has an index, and has `metadata`.
    pub fn scan(backups: &[ChainBackup], metadata: &Metadata, context: &Context) -> Result<Self> {
        let newest = newest(backups);
        let mut tree = Self {
            directories: Vec::new(),
            tablespaces: Vec::new(),
            files: FileList::new(),
            modes: Modes::of(&newest.reader)?,
            directory_modes: HashMap::new(),
        };
        let seen = newest.checklist();
        let indexed = newest.with_index(|index| tree.add_indexed(index, backups, &seen, context));
        indexed.unwrap_or_else(|| tree.walk(backups, &seen, context))?;
        let repeated = |path: Vec<u8>| {
            CombineError::invalid(newest.path(&path), "it is listed twice by its directory")
        };
        tree.files.sort().map_err(repeated)?;
        let major = newest.require(names::VERSION_FILE)?.major_version()?;
        tree.check_tablespace_map(newest, major, context)?;
        for directory in skeleton::directories(tree.directories.iter(), major, &metadata.control) {
            if !tree.directory_modes.contains_key(&directory) && !tree.has_file(&directory) {
                tree.directory_modes.insert(directory.clone(), tree.modes.directory());
                tree.directories.push(directory);
            }
        }
        check_complete(newest, &seen).map(|()| tree)
    }

    fn walk(&mut self, backups: &[ChainBackup], seen: &Checklist, context: &Context) -> Result<()> {
        let newest = newest(backups);
        let mut next = Some(PathBuf::new());
        let mut visited = 0;
        while let Some(directory) = next {
            let absolute = newest.root.join(&directory);
            let unreadable = |cause| Error::file("read directory", &absolute, cause);
            for entry in fs::read_dir(&absolute).map_err(unreadable)? {
                context.cancel_token().check()?;
                let entry = entry.map_err(unreadable)?;
                let kind = entry.file_type().map_err(unreadable)?;
                let path = directory.join(entry.file_name());
                // The WAL check follows a link to a segment, so the output must have that segment.
                let is_linked_wal = kind.is_symlink()
                    && is_wal(path.as_os_str().as_bytes())
                    && links::follow(&entry.path())?.is_some_and(|target| target.is_file());
                if kind.is_file() || is_linked_wal {
                    let size = || fs::metadata(entry.path()).map_or(0, |file| file.len());
                    self.add_file(path.as_os_str().as_bytes(), size, backups, seen, context)?;
                } else if kind.is_dir() || path.as_os_str() == names::WAL_DIRECTORY {
                    // A backup cannot recover without its WAL, wherever that was put.
                    self.directories.push(path);
                } else if kind.is_symlink() && is_tablespace_link(&path) {
                    let location = fs::read_link(entry.path())
                        .map_err(|cause| Error::file("read the link", entry.path(), cause))?;
                    self.tablespaces.push(Tablespace { link: path.clone(), location });
                    self.directories.push(path);
                } else {
                    let what = if kind.is_symlink() { "symbolic link" } else { "special file" };
                    context.warn(format_args!("skipping the {what} {:?}", entry.path()));
                }
            }
            let mode = fs::metadata(&absolute).map_err(unreadable)?.mode();
            self.directory_modes.insert(directory, mode);
            next = self.directories.get(visited).cloned();
            visited += 1;
        }
        Ok(())
    }

    fn add_indexed(
        &mut self,
        index: &MemberIndex,
        backups: &[ChainBackup],
        seen: &Checklist,
        context: &Context,
    ) -> Result<()> {
        let newest = newest(backups);
        for (_, member) in &index.others {
            let admitted = admit_other(member.clone(), &newest.path(member.path()), context)?;
            if let Some(directory) = admitted.filter(|it| it.kind() == MemberKind::Directory) {
                self.directories.push(directory.as_path().into());
                self.directory_modes.insert(directory.as_path().into(), directory.mode());
            }
        }
        for space in newest.reader.tablespaces()? {
            let link = link_of(space.oid());
            self.directory_modes.insert(link.clone(), self.modes.directory());
            self.directories.push(link);
        }
        for file in index.files()?.iter() {
            let size = || index.decode(file.facts()).size;
            self.add_file(&file.path(), size, backups, seen, context)?;
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        path: &[u8],
        stored_size: impl FnOnce() -> u64,
        backups: &[ChainBackup],
        seen: &Checklist,
        context: &Context,
    ) -> Result<()> {
        if is_not_copied(path) {
            return Ok(());
        }
        let newest = newest(backups);
        let size = match admit(newest, path, seen, context)? {
            Some(listed) => guess_size(backups, listed)?,
            None => stored_size(),
        };
        self.files.push(path, size, 0, &Checksum::NONE);
        Ok(())
    }

    /// An unpacked tar backup has a map in place of links, until someone makes them.
    fn check_tablespace_map(
        &self,
        newest: &ChainBackup,
        major: u32,
        context: &Context,
    ) -> Result<()> {
        let cancel = context.cancel_token();
        let path = newest.root.join(names::TABLESPACE_MAP);
        if !newest.is_plain() || !exists(&path)? {
            return Ok(());
        }
        // Not checked, since editing the map is how a tar backup is moved.
        let text = Input::open(path.clone(), None, cancel)?;
        let entries = tablespace_map::parse(&text.into_bytes(MAX_TABLESPACE_MAP)?, major)
            .map_err(|cause| CombineError::invalid(path, cause))?;
        for entry in entries {
            let link = link_of(entry.oid());
            if !self.directories.contains(&link) {
                let link = newest.root.join(link);
                return Err(CombineError::UnlinkedTablespace { link }.into());
            }
        }
        Ok(())
    }

    /// Whether the output has a file at `path`.
    pub fn has_file(&self, path: &Path) -> bool {
        let path = path.as_os_str().as_bytes();
        let gives_it =
            |stored: &[u8]| self.files.find(stored).is_some() && output_name(stored) == path;
        gives_it(&incremental_name(path)) || gives_it(path)
    }

    /// The WAL of the backup that was scanned.
    pub fn wal<'a>(&self, newest: &'a ChainBackup) -> OwnWal<'a> {
        let mut in_wal = self.files.starting_with(names::WAL_DIRECTORY.as_bytes());
        if in_wal.any(|file| is_segment(&file.path())) {
            OwnWal::Below(&newest.root)
        } else {
            OwnWal::Absent
        }
    }

    /// The mode that one of the directories has in the newest backup.
    pub fn mode_of(&self, directory: &Path) -> u32 {
        self.directory_modes.get(directory).copied().unwrap_or(0)
    }

    /// The files, large ones first, so that no long job starts when the others are done.
    pub fn jobs(&self) -> impl Iterator<Item = ListedFile<'_>> + Send {
        let is_large = |file: &ListedFile<'_>| file.size() >= LARGE_FILE;
        let small = self.files.iter().filter(move |file| !is_large(file));
        self.files.iter().filter(is_large).chain(small)
    }

    pub fn estimated_bytes(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.size()))
    }
}

/// Fails where [`Path::exists`] would take an error for absence.
pub(super) fn exists(path: &Path) -> Result<bool> {
    path.try_exists().map_err(|cause| Error::file("inspect", path, cause))
}

pub(super) fn is_not_copied(path: &[u8]) -> bool {
    NOT_COPIED.iter().any(|name| name.as_bytes() == path) || is_scratch(path)
}

pub(super) fn is_scratch(path: &[u8]) -> bool {
    split_name(path).1.starts_with(SCRATCH.as_bytes())
}

/// Lets a file of the newest backup into the output, and gives its entry in the manifest, which
/// is ticked as `seen`.
pub(super) fn admit<'a>(
    newest: &'a ChainBackup,
    path: &[u8],
    seen: &Checklist,
    context: &Context,
) -> Result<Option<ListedFile<'a>>> {
    let listed = newest.manifest().and_then(|it| it.find(path)).filter(|_| !is_exempt(path));
    if let Some(listed) = listed {
        seen.tick(listed).map_err(|it| CombineError::mismatch(newest.path(path), it))?;
    } else if newest.manifest().is_some() && !is_exempt(path) {
        let problem = "its backup's manifest does not list it";
        if whole_name(path).is_some() || newest.has(&incremental_name(path))? {
            return Err(CombineError::invalid(newest.path(path), problem));
        }
        context.warn(format_args!("{:?} is copied, but {problem}", newest.path(path)));
    }
    Ok(listed)
}

/// The size in the output of a file of the newest backup, as far as the manifests tell.
pub(super) fn guess_size(backups: &[ChainBackup], listed: ListedFile<'_>) -> Result<u64> {
    let Some(whole) = whole_name(&listed.path()) else { return Ok(listed.size()) };
    for backup in backups.iter().rev() {
        if let Some(base) = backup.listed(&whole)? {
            return Ok(base.size);
        }
    }
    Ok(listed.size())
}

/// Fails unless each file of the manifest was `seen`. The new manifest would not list a lost file,
/// so nothing later could miss it.
pub(super) fn check_complete(newest: &ChainBackup, seen: &Checklist) -> Result<()> {
    let is_required = |path: &[u8]| !is_exempt(path) && !is_not_copied(path);
    let mut unseen =
        newest.manifest().into_iter().flat_map(|manifest| seen.unticked(manifest.files()));
    match unseen.find(|file| is_required(&file.path())) {
        Some(file) => Err(CombineError::Missing { path: newest.path(&file.path()) }.into()),
        None => Ok(()),
    }
}

pub(super) fn link_of(oid: u32) -> PathBuf {
    Path::new(names::TABLESPACE_DIRECTORY).join(oid.to_string())
}

pub(super) fn is_tablespace_link(path: &Path) -> bool {
    let name = names::below(names::TABLESPACE_DIRECTORY, path.as_os_str().as_bytes());
    name.is_some_and(|name| name.iter().all(u8::is_ascii_digit))
}
