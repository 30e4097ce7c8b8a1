//! What the directories of an update hold, for a source to reuse and for a dry run to list.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use astreamer::{CancelToken, Result};
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

use super::directory::UpdatedDirectory;
use super::tree::Tree;
use super::{Destinations, guards};
use crate::disk::{DirectoryLock, Owner, marker};
use crate::{Archive, BackupInfo, TargetError, names};

/// Where each archive goes: a directory, and a path in that.
#[derive(Debug, Default)]
pub(crate) struct Inventory(HashMap<Archive, (Arc<UpdatedDirectory>, PathBuf)>);

impl Inventory {
    /// Opens those of `destinations` that exist.
    pub(super) fn open(
        destinations: &Destinations,
        owner: Owner,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let open = |path: &Path| -> Result<_> {
            Ok(Tree::open(path)?.map(|tree| Arc::new(UpdatedDirectory::new(tree, owner, cancel))))
        };
        let mut places = HashMap::new();
        if let Some(root) = open(&destinations.root)? {
            for archive in destinations.in_root.iter().copied().chain([Archive::Base]) {
                places.insert(archive, (Arc::clone(&root), path_of(archive)));
            }
        }
        for (archive, path) in &destinations.others {
            places.extend(open(path)?.map(|directory| (*archive, (directory, PathBuf::new()))));
        }
        Ok(Self(places))
    }

    /// Makes the checks of an update, and lists what it would remove unless the source sent it.
    pub fn dry_run(
        destinations: &Destinations,
        info: &BackupInfo,
        cancel: &CancelToken,
    ) -> Result<(Self, Vec<PathBuf>)> {
        for path in destinations.all().filter(|path| path.exists()) {
            drop(
                DirectoryLock::try_shared(path)?
                    .ok_or_else(|| TargetError::Locked { path: path.into() })?,
            );
        }
        guards::check_all(destinations, info, cancel)?;
        let inventory = Self::open(destinations, Owner::default(), cancel)?;

        let own = destinations.in_root.iter().chain(destinations.others.iter().map(|it| &it.0));
        let mut own: Vec<_> = own.map(|archive| path_of(*archive)).collect();
        own.extend(
            [names::TABLESPACE_DIRECTORY, "pg_wal/archive_status", "pg_wal/summaries"]
                .map(PathBuf::from),
        );
        let mut listed = Vec::new();
        for (archive, (directory, _)) in
            inventory.0.iter().filter(|it| it.1.1.as_os_str().is_empty())
        {
            let prefix = path_of(*archive);
            directory.tree.walk(Path::new(""), cancel, |entry| {
                let path = prefix.join(entry.path);
                let is_directory = entry.kind == FileType::Directory;
                let is_own = entry.kind != FileType::RegularFile && own.contains(&path);
                if !is_own && !marker::is_marker(entry.path.as_os_str()) {
                    listed.push(path);
                }
                Ok(is_directory)
            })?;
        }
        Ok((inventory, listed))
    }

    pub(super) fn place_of(
        &self,
        archive: Archive,
    ) -> Result<(&Arc<UpdatedDirectory>, &Path), TargetError> {
        let (directory, prefix) = self.0.get(&archive).ok_or(TargetError::NotBegun)?;
        Ok((directory, prefix))
    }

    /// Each directory once.
    pub(super) fn directories(&self) -> impl Iterator<Item = &UpdatedDirectory> {
        self.0.values().filter(|place| place.1.as_os_str().is_empty()).map(|place| &*place.0)
    }

    /// Removes the regular files of `archive` that are neither kept nor coming.
    pub fn make_room(&self, archive: Archive, is_coming: &dyn Fn(&Path) -> bool) -> Result<()> {
        let (directory, prefix) = self.place_of(archive)?;
        // The marker is at the top, and `pg_tblspc` and `pg_wal` hold other archives.
        let is_spared = |path: &Path, kind: FileType| {
            let is_top = archive == Archive::Base && path.iter().count() == 1;
            let is_other = path == names::TABLESPACE_DIRECTORY || path == names::WAL_DIRECTORY;
            is_top && (kind != FileType::Directory || is_other)
        };
        directory
            .remove_files(prefix, is_spared, |path| path.strip_prefix(prefix).is_ok_and(is_coming))
    }

    pub fn existing(&self, archive: Archive, path: &Path) -> Result<Option<File>> {
        // The old WAL goes before anything is fetched.
        let is_wal = archive == Archive::Wal
            || (archive == Archive::Base && path.starts_with(names::WAL_DIRECTORY));
        let Some((directory, prefix)) = self.0.get(&archive).filter(|_| !is_wal) else {
            return Ok(None);
        };
        let path = prefix.join(path);
        match directory.tree.file(&path, OFlags::RDONLY) {
            Err(Errno::ACCESS) => Ok(None),
            opened => opened.map_err(|errno| directory.tree.error("open", &path, errno)),
        }
    }
}

/// The path of `archive` in a data directory.
pub(super) fn path_of(archive: Archive) -> PathBuf {
    archive.path_prefix().trim_end_matches('/').into()
}
