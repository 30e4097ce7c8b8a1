//! What an extraction created, among files that are not its own: to be synced and named, or removed.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use astreamer::{CancelToken, Error, Result, SyncMethod};

use crate::disk::claim::remove_entry;
use crate::disk::temporary_name;
use crate::{Context, lock};

pub(super) struct Created {
    root: PathBuf,
    /// The topmost paths below the root that did not exist before.
    entries: Mutex<HashSet<PathBuf>>,
    /// The root, the tablespaces and their parents, as far as they were made. Parents sort first.
    directories: Mutex<BTreeSet<PathBuf>>,
    /// The temporary and the final name of each file that is named at the end, in that order.
    withheld: Mutex<Vec<(String, &'static str)>>,
}

impl Created {
    pub fn new(root: PathBuf) -> Self {
        let (entries, directories, withheld) = Default::default();
        Self { root, entries, directories, withheld }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Creates the absolute `path` and its parents, if need be.
    pub fn make_directory(&self, path: &Path) -> Result<()> {
        let missing = path.ancestors().take_while(|it| it.symlink_metadata().is_err());
        lock(&self.directories).extend(missing.map(PathBuf::from));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        made.map_err(|cause| Error::file("create directory", path, cause))
    }

    /// Notes the first part of `member` that does not exist yet, without following a link.
    pub fn note(&self, member: &Path) {
        let mut entries = lock(&self.entries);
        let mut path = self.root.clone();
        for component in member.components() {
            let Component::Normal(name) = component else { return };
            path.push(name);
            if entries.contains(&path) {
                return;
            }
            match path.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => {}
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    entries.insert(path);
                    return;
                }
                _ => return,
            }
        }
    }

    /// Gives the name under which to write `name`, after all other members. Fails if `name` exists.
    pub fn withhold(&self, name: &'static str) -> Result<String> {
        let path = self.root.join(name);
        if path.symlink_metadata().is_ok() {
            return Err(Error::file("create", path, ErrorKind::AlreadyExists));
        }
        let temporary = temporary_name(&self.root, name);
        self.note(Path::new(&temporary));
        lock(&self.withheld).push((temporary.clone(), name));
        Ok(temporary)
    }

    /// Makes the directories durable. The files have been synced as they were closed, if need be.
    pub fn sync(&self, method: Option<SyncMethod>, cancel: &CancelToken) -> Result<()> {
        let Some(method) = method else { return Ok(()) };
        let (entries, directories) = (lock(&self.entries), lock(&self.directories));
        let mut parents: HashSet<_> = directories.iter().filter_map(|it| it.parent()).collect();
        if method == SyncMethod::Fsync {
            let is_directory = |it: &&PathBuf| it.symlink_metadata().is_ok_and(|it| it.is_dir());
            let mut trees = entries.iter().filter(is_directory);
            trees.try_for_each(|path| astreamer::sync_directories(path, cancel))?;
            parents.extend(entries.iter().filter_map(|it| it.parent()));
        } else {
            astreamer::sync_tree(&self.root, method, cancel)?;
        }
        parents.into_iter().try_for_each(astreamer::sync_path)
    }

    pub fn name_withheld(&self, method: Option<SyncMethod>) -> Result<()> {
        for (temporary, name) in lock(&self.withheld).iter() {
            let (from, to) = (self.root.join(temporary), self.root.join(name));
            self.note(Path::new(name));
            fs::rename(&from, &to).map_err(|cause| Error::file("rename", from, cause))?;
            to.parent().filter(|_| method.is_some()).map_or(Ok(()), astreamer::sync_path)?;
        }
        Ok(())
    }

    pub fn remove(&self, context: &Context) {
        for error in lock(&self.entries).iter().filter_map(|path| remove_entry(path).err()) {
            context.warn(error);
        }
        for directory in lock(&self.directories).iter().rev() {
            let _in_use_by_others = fs::remove_dir(directory);
        }
    }
}
