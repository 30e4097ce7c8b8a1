//! The directories of the full backup: locking them, and making them those of the newest backup.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, FileType, TryLockError};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown, symlink};
use std::path::{Path, PathBuf};

use astreamer::SyncMethod;
use pgbase_core::{CancelToken, Context, Error, Result, names};

use crate::combine::CombineError;
use crate::combine::layout::{Modes, check_empty};
use crate::combine::tree::{Tree, is_tablespace_link, whole_name};

/// The full backup, which no other in-place combine can have while this lives.
pub(super) struct Site {
    pub root: PathBuf,
    /// What is created gets the modes of what is there, and the owner if we may give it.
    modes: Modes,
    owner: Option<(u32, u32)>,
    sync: Option<SyncMethod>,
    locks: Vec<File>,
}

impl Site {
    pub fn lock(root: &Path, sync: Option<SyncMethod>) -> Result<Self> {
        let metadata = fs::metadata(root).map_err(|cause| Error::file("inspect", root, cause))?;
        let modes = Modes { group_access: metadata.mode() & 0o750 == 0o750 };
        let owner = rustix::process::geteuid().is_root().then(|| (metadata.uid(), metadata.gid()));
        let mut site = Self { root: root.into(), modes, owner, sync, locks: Vec::new() };
        site.lock_another(root)?;
        Ok(site)
    }

    pub fn lock_another(&mut self, path: &Path) -> Result<()> {
        let directory = File::open(path).map_err(|cause| Error::file("open", path, cause))?;
        directory.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => CombineError::Busy { path: path.into() }.into(),
            TryLockError::Error(cause) => Error::file("lock", path, cause),
        })?;
        self.locks.push(directory);
        Ok(())
    }

    /// The entries of a directory, relative to the root.
    pub fn entries(&self, directory: &Path) -> Result<Vec<(PathBuf, FileType)>> {
        let absolute = self.root.join(directory);
        let describe = |entry: std::io::Result<fs::DirEntry>| {
            entry.and_then(|it| Ok((directory.join(it.file_name()), it.file_type()?)))
        };
        let entries = fs::read_dir(&absolute).and_then(|entries| entries.map(describe).collect());
        entries.map_err(|cause| Error::file("read directory", absolute, cause))
    }

    /// The links to tablespaces, with the root in front.
    pub fn links(&self) -> Result<Vec<PathBuf>> {
        let directory = Path::new(names::TABLESPACE_DIRECTORY);
        if !self.root.join(directory).exists() {
            return Ok(Vec::new());
        }
        let entries = self.entries(directory)?.into_iter();
        let links = entries.filter(|(path, kind)| kind.is_symlink() && is_tablespace_link(path));
        Ok(links.map(|(path, _)| self.root.join(path)).collect())
    }

    /// Removes all that the newest backup lacks, and with that the old label and manifest and
    /// whatever an earlier attempt left half made.
    pub fn prune(&self, tree: &Tree, context: &Context) -> Result<()> {
        let directories: HashSet<&Path> = tree.directories.iter().map(PathBuf::as_path).collect();
        let whole = |path: &[u8]| whole_name(path).unwrap_or_else(|| path.into());
        let mut files: HashSet<_> = tree.files.iter().map(|file| whole(file.path())).collect();
        files.insert(names::CONTROL_FILE.into());
        let mut pending = vec![PathBuf::new()];
        while let Some(directory) = pending.pop() {
            for (path, kind) in self.entries(&directory)? {
                context.cancel_token().check()?;
                let is_tablespace = kind.is_symlink() && is_tablespace_link(&path);
                if (kind.is_dir() || is_tablespace) && directories.contains(&*path) {
                    pending.push(path);
                } else if is_tablespace {
                    for (inner, kind) in self.entries(&path)? {
                        self.remove(&inner, kind)?;
                    }
                    // Once the link is gone, no later attempt finds this directory.
                    self.sync_path(&self.root.join(&path))?;
                    self.remove(&path, kind)?;
                } else if kind.is_dir() || !files.contains(path.as_os_str().as_bytes()) {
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
                None if path.symlink_metadata().is_ok() => {}
                None => self.modes.create_directory(&path).and_then(|()| self.adopt(&path))?,
            }
        }
        Ok(())
    }

    /// Makes sure that a new tablespace's directory exists and can be written.
    pub fn create_location(&self, location: &Path) -> Result<()> {
        let missing: Vec<_> = location.ancestors().take_while(|it| !it.exists()).collect();
        DirBuilder::new()
            .recursive(true)
            .mode(self.modes.directory())
            .create(location)
            .and_then(|()| Ok(rustix::fs::access(location, rustix::fs::Access::WRITE_OK)?))
            .map_err(|cause| Error::file("create", location, cause))?;
        missing.into_iter().try_for_each(|directory| self.adopt(directory))
    }

    fn link(&mut self, link: &Path, location: &Path) -> Result<()> {
        if !link.is_symlink() {
            self.create_location(location)?;
            self.lock_another(location)?;
            // Whatever is behind the link will be taken for the backup's.
            check_empty(location)?;
            self.adopt(location)?;
            // Those above a directory that we may not read are not of our making.
            let mut ancestors = location.ancestors().take_while(|it| File::open(it).is_ok());
            ancestors.try_for_each(|path| self.sync_path(path))?;
            symlink(location, link).map_err(|cause| Error::file("create", link, cause))?;
        }
        // No file may outlast the link, or the next attempt would find the location taken.
        link.ancestors().skip(1).take(2).try_for_each(|path| self.sync_path(path))
    }

    fn adopt(&self, path: &Path) -> Result<()> {
        let Some((user, group)) = self.owner else { return Ok(()) };
        lchown(path, Some(user), Some(group))
            .map_err(|cause| Error::file("set the owner of", path, cause))
    }

    pub fn create_file(&self, path: &Path) -> Result<File> {
        let file = self.modes.create_file(path)?;
        self.adopt(path).map(|()| file)
    }

    pub fn write_file(&self, path: &Path, contents: &[u8]) -> Result<()> {
        let written = self.create_file(path)?.write_all(contents);
        written.map_err(|cause| Error::file("write", path, cause))
    }

    /// Where the next control file or journal is written.
    pub fn next_control_file(&self) -> PathBuf {
        self.root.join(names::unfinished(names::CONTROL_FILE))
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
        let Some(method) = self.sync else { return Ok(()) };
        let mut trees = [self.root.clone()].into_iter().chain(self.links()?);
        trees.try_for_each(|tree| astreamer::sync_tree(tree, method, cancel))
    }
}
