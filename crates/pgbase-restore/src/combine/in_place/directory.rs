//! The directories of the full backup: locking them, and making them those of the newest backup.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, FileType};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use astreamer::{OpenWriter, Owner, StdWriter, SyncMethod};
use pgbase_core::{CancelToken, DirectoryLock, Error, Result, names};

use super::tablespaces::naming;
use crate::combine::layout::{Modes, check_empty};
use crate::combine::tree::{SCRATCH, Tree, exists, is_tablespace_link};
use crate::combine::{Combine, CombineError};
use crate::reader::directory_has_group_access;

/// The full backup, which no other run can write to while this lives.
pub(super) struct BackupDirectory {
    pub root: PathBuf,
    /// What is created gets the modes of what is there, and the owner if we may give it.
    modes: Modes,
    /// It is not in `modes`, which would then refuse to create anything in a directory of another
    /// user. A backup that root wrote into a user's directory can have those.
    owner: Owner,
    sync: Option<SyncMethod>,
    locks: Vec<DirectoryLock>,
}

impl BackupDirectory {
    pub fn lock(root: &Path, sync: Option<SyncMethod>) -> Result<Self> {
        let modes = Modes { group_access: directory_has_group_access(root)?, ..Modes::default() };
        let owner = Owner::of(root)?;
        let mut target = Self { root: root.into(), modes, owner, sync, locks: Vec::new() };
        target.lock_another(root)?;
        Ok(target)
    }

    pub fn lock_another(&mut self, path: &Path) -> Result<()> {
        let lock = DirectoryLock::try_exclusive(path)?;
        let lock = lock.ok_or_else(|| CombineError::Locked { path: path.into() })?;
        Owner::check_links(path)?;
        // Two runs at once would ruin what may be the only copy.
        lock.require_enforced()?;
        self.locks.push(lock);
        Ok(())
    }

    /// The entries of a directory that are `wanted`, relative to the root. They are all read before
    /// any can be removed, which makes some file systems skip others.
    pub fn entries(
        &self,
        directory: &Path,
        wanted: impl Fn(&Path, FileType) -> bool,
    ) -> Result<Vec<(PathBuf, FileType)>> {
        let absolute = self.root.join(directory);
        let unreadable = |cause| Error::file("read directory", &absolute, cause);
        let mut entries = Vec::new();
        for entry in fs::read_dir(&absolute).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let (path, kind) =
                (directory.join(entry.file_name()), entry.file_type().map_err(unreadable)?);
            if wanted(&path, kind) {
                entries.push((path, kind));
            }
        }
        Ok(entries)
    }

    /// The links to tablespaces, with the root in front.
    pub fn links(&self) -> Result<Vec<PathBuf>> {
        Ok(self.relative_links()?.iter().map(|link| self.root.join(link)).collect())
    }

    pub fn relative_links(&self) -> Result<Vec<PathBuf>> {
        let directory = Path::new(names::TABLESPACE_DIRECTORY);
        if !exists(&self.root.join(directory))? {
            return Ok(Vec::new());
        }
        let links =
            self.entries(directory, |path, kind| kind.is_symlink() && is_tablespace_link(path))?;
        Ok(links.into_iter().map(|(path, _)| path).collect())
    }

    /// Removes all that the newest backup lacks, and with that the old label and manifest and
    /// whatever an earlier attempt left half made.
    pub fn prune(&self, tree: &Tree, combine: &Combine) -> Result<()> {
        let context = &combine.context;
        let directories: HashSet<&Path> = tree.directories.iter().map(PathBuf::as_path).collect();
        let stays = |path: &Path| tree.has_file(path) || path.as_os_str() == names::CONTROL_FILE;
        let mut pending = vec![PathBuf::new()];
        while let Some(directory) = pending.pop() {
            for (path, kind) in
                self.entries(&directory, |path, kind| !(kind.is_file() && stays(path)))?
            {
                context.cancel_token().check()?;
                let is_tablespace = kind.is_symlink() && is_tablespace_link(&path);
                if (kind.is_dir() || is_tablespace) && directories.contains(&*path) {
                    pending.push(path);
                } else if is_tablespace
                    && naming(&self.root.join(&path), &combine.mappings)?.is_none()
                {
                    let old = self.root.join(&path).read_link().unwrap_or_default();
                    context
                        .warn(format_args!("the backup no longer uses the tablespace in {old:?}"));
                    self.remove(&path, kind)?;
                } else if is_tablespace {
                    for (inner, kind) in self.entries(&path, |_, _| true)? {
                        self.remove(&inner, kind)?;
                    }
                    // Once the link is gone, no later attempt finds this directory.
                    self.sync_path(&self.root.join(&path))?;
                    self.remove(&path, kind)?;
                } else if kind.is_dir() || !stays(&path) {
                    if kind.is_symlink() && path.as_os_str() == names::WAL_DIRECTORY {
                        // Something else may use the directory, such as a copy of the backup.
                        let old = self.root.join(&path).read_link().unwrap_or_default();
                        context.warn(format_args!("the backup no longer uses the WAL in {old:?}"));
                    }
                    self.remove(&path, kind)?;
                }
            }
        }
        Ok(())
    }

    fn remove(&self, path: &Path, kind: FileType) -> Result<()> {
        let path = self.root.join(path);
        let removed =
            if kind.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
        removed.map_err(|cause| Error::file("remove", path, cause))
    }

    /// Creates the directories and the tablespaces' links that are not there yet.
    pub fn create_directories(&mut self, tree: &Tree, spaces: &[(PathBuf, PathBuf)]) -> Result<()> {
        for directory in &tree.directories {
            let path = self.root.join(directory);
            match spaces.iter().find(|(link, _)| link == directory) {
                // An earlier attempt may have been stopped before it synced.
                Some((_, location)) => self.link(&path, location)?,
                None => match kind_of(&path)? {
                    None => self.create_directory(&path, tree.mode_of(directory))?,
                    Some(kind) if kind.is_dir() => self.give_if_empty(&path)?,
                    Some(_) => {}
                },
            }
        }
        Ok(())
    }

    /// An earlier attempt may have been stopped between making a directory and giving it away.
    fn give_if_empty(&self, directory: &Path) -> Result<()> {
        if !self.owner.differs_from(0) {
            return Ok(());
        }
        let first = fs::read_dir(directory).and_then(|mut entries| entries.next().transpose());
        match first.map_err(|cause| Error::file("read directory", directory, cause))? {
            Some(_) => Ok(()),
            None => self.owner.give_new_directory(directory),
        }
    }

    /// Makes sure that a new tablespace's directory exists and can be written.
    pub fn create_location(&self, location: &Path) -> Result<()> {
        Owner::check_links(location)?;
        let mut missing = Vec::new();
        for directory in location.ancestors() {
            if exists(directory)? {
                break;
            }
            missing.push(directory);
        }
        DirBuilder::new()
            .recursive(true)
            .mode(self.modes.directory())
            .create(location)
            .and_then(|()| Ok(rustix::fs::access(location, rustix::fs::Access::WRITE_OK)?))
            .map_err(|cause| Error::file("create", location, cause))?;
        missing.into_iter().rev().try_for_each(|directory| self.owner.give_new_directory(directory))
    }

    /// Creates and locks a tablespace's directory, which `check` must find free.
    pub fn claim_location(
        &mut self,
        location: &Path,
        check: fn(&Path) -> Result<()>,
    ) -> Result<()> {
        self.create_location(location)?;
        self.lock_another(location)?;
        // Whatever is behind the link will be taken for the backup's.
        check(location)?;
        self.owner.give_directory(location)?;
        // Those above a directory that we may not read are not of our making.
        let mut ancestors = location.ancestors().take_while(|it| File::open(it).is_ok());
        ancestors.try_for_each(|path| self.sync_path(path))
    }

    fn link(&mut self, link: &Path, location: &Path) -> Result<()> {
        if !kind_of(link)?.is_some_and(|kind| kind.is_symlink()) {
            self.claim_location(location, check_empty)?;
            symlink(location, link).map_err(|cause| Error::file("create", link, cause))?;
        }
        self.give_link(link)?;
        // No file may outlast the link, or the next attempt would find the location taken.
        link.ancestors().skip(1).take(2).try_for_each(|path| self.sync_path(path))
    }

    /// Gives the owner a link in `pg_tblspc`, for which that directory must be theirs too.
    pub fn give_link(&self, link: &Path) -> Result<()> {
        self.owner.give_new_directory(&self.root.join(names::TABLESPACE_DIRECTORY))?;
        self.owner.give_symlink(link)
    }

    /// Creates a directory that is no more readable than `mode` allows.
    pub fn create_directory(&self, path: &Path, mode: u32) -> Result<()> {
        self.modes.within(mode).create_directory(path)?;
        self.owner.give_new_directory(path)
    }

    /// Creates a file that is no more readable than `mode` allows.
    pub fn create_file(&self, path: &Path, mode: u32) -> Result<File> {
        let file = self.modes.within(mode).create_file(path)?;
        self.owner.give(&file, path)?;
        Ok(file)
    }

    pub fn write_file(&self, path: &Path, parts: &[&[u8]]) -> Result<()> {
        let mut file = self.create_file(path, self.modes.file())?;
        let written = parts.iter().try_for_each(|part| file.write_all(part));
        written.map_err(|cause| Error::file("write", path, cause))?;
        StdWriter.close(file, path)
    }

    /// Where the next control file or journal is written.
    pub fn next_control_file(&self) -> PathBuf {
        self.root.join(names::CONTROL_FILE).with_file_name(SCRATCH)
    }

    /// Puts the [next control file](Self::next_control_file) in force, in one step.
    pub fn switch(&self) -> Result<()> {
        let next = self.next_control_file();
        fs::rename(&next, self.root.join(names::CONTROL_FILE))
            .map_err(|cause| Error::file("rename", next, cause))?;
        self.sync_switch()
    }

    pub fn sync_switch(&self) -> Result<()> {
        self.root.join(names::CONTROL_FILE).parent().map_or(Ok(()), |it| self.sync_path(it))
    }

    pub fn sync_path(&self, path: &Path) -> Result<()> {
        self.sync.map_or(Ok(()), |_| astreamer::sync_path(path))
    }

    /// Syncs the unchanged files too: nothing says that they, or an earlier attempt's, ever were.
    pub fn sync_all(&self, cancel: &CancelToken) -> Result<()> {
        let mut trees = [self.root.clone()].into_iter().chain(self.links()?);
        trees.try_for_each(|tree| self.sync_tree(&tree, cancel))
    }

    pub fn sync_tree(&self, tree: &Path, cancel: &CancelToken) -> Result<()> {
        self.sync.map_or(Ok(()), |method| astreamer::sync_tree(tree, method, cancel))
    }
}

/// `None` only if there is surely nothing at `path`. A link is not followed.
pub(super) fn kind_of(path: &Path) -> Result<Option<FileType>> {
    match path.symlink_metadata() {
        Ok(status) => Ok(Some(status.file_type())),
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::file("inspect", path, cause)),
    }
}
