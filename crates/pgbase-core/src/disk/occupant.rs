//! Tells whether a directory belongs to a backup, which anything written below it would spoil.

use std::ffi::OsStr;
use std::fs::DirEntry;
use std::path::{Path, PathBuf};

use super::entries;
use super::marker::FoundMarker;
use crate::{Archive, TargetError, names};

/// A backup that a directory belongs to, by the path of its top directory.
#[derive(Debug)]
pub(super) enum Occupant {
    Plain(PathBuf),
    Tar(PathBuf),
    /// One that a live run is writing.
    Running(PathBuf),
}

impl Occupant {
    /// `directory` is free of links. One that cannot be read counts as free.
    pub fn of(directory: &Path) -> Option<Self> {
        if FoundMarker::find(directory).is_some_and(|marker| marker.is_locked()) {
            Some(Self::Running(directory.into()))
        } else if is_plain_backup(directory) {
            Some(Self::Plain(directory.into()))
        } else if is_tar_backup(directory) {
            Some(Self::Tar(directory.into()))
        } else {
            owner_of_tablespace(directory).map(Self::Plain)
        }
    }

    pub fn refusal(self, path: &Path) -> TargetError {
        let (Self::Plain(backup) | Self::Tar(backup) | Self::Running(backup)) = self;
        TargetError::InsideBackup { path: path.into(), backup }
    }
}

/// The manifest does not tell, since it stays when a server is started. The label is then renamed,
/// and a running server has one only during an exclusive backup.
fn is_plain_backup(directory: &Path) -> bool {
    let has = |name| directory.join(name).exists();
    has(names::LABEL)
        && has(names::VERSION_FILE)
        && has(names::CONTROL_FILE)
        && !has(names::LOCK_FILE)
}

/// A directory with several subdirectories is somebody's working directory, such as a home to which
/// the files were fetched. One is allowed for, since it may have been made to take the new output.
fn is_tar_backup(directory: &Path) -> bool {
    let encrypted_manifest = format!("{}{}", names::MANIFEST, names::ENCRYPTED_SUFFIX);
    if !directory.join(names::MANIFEST).exists() && !directory.join(encrypted_manifest).exists() {
        return false;
    }
    let is_subdirectory = |entry: &DirEntry| {
        entry.file_type().is_ok_and(|kind| kind.is_dir()) && entry.file_name() != "lost+found"
    };
    entries(directory).any(|entry| is_base_archive(&entry.file_name()))
        && entries(directory).filter(is_subdirectory).count() <= 1
}

fn is_base_archive(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    let name = name.strip_suffix(names::ENCRYPTED_SUFFIX).unwrap_or(&name);
    matches!(Archive::from_file_name(name), Some((Archive::Base, _)))
}

/// The plain backup that has a tablespace at `location`. Nothing leads back from a tablespace, and a
/// live cluster's may share its directory with other things, so this looks for a link from nearby.
fn owner_of_tablespace(location: &Path) -> Option<PathBuf> {
    let is_version_directory = |entry: DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(b"PG_") && entry.path().is_dir()
    };
    if !entries(location).any(is_version_directory) {
        return None;
    }
    let links_here = |backup: &PathBuf| {
        let mut links = entries(&backup.join(names::TABLESPACE_DIRECTORY));
        links.any(|link| link.path().canonicalize().is_ok_and(|target| target == location))
    };
    let nearby = location.ancestors().skip(1).take(2).flat_map(entries).map(|entry| entry.path());
    nearby.filter(|path| is_plain_backup(path)).find(links_here)
}
