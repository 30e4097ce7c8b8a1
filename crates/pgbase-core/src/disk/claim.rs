//! One empty directory, reserved for one run.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use astreamer::{Error, Result};

use crate::TargetError;
use crate::support::lock;

/// Exists while a run writes to a directory, and is locked while that run lives. It lists the run's
/// other directories, each ended by a zero byte.
const MARKER: &str = crate::names::UNFINISHED_MARKER;
const MARKER_READ_LIMIT: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Claim {
    path: PathBuf,
    marker: Option<File>,
    /// The directories that were made on the way, outermost first.
    created: Vec<PathBuf>,
    /// The mode that an existing directory had before it was tightened.
    former_mode: Mutex<Option<u32>>,
    /// The entries that the run made directly in the directory.
    entries: Mutex<BTreeSet<OsString>>,
}

impl Claim {
    /// Creates `path`, which is absolute, or makes sure that it is empty, and locks it.
    pub fn take(path: &Path) -> Result<Self> {
        let (former_mode, entries) = Default::default();
        let mut claim =
            Self { path: path.into(), marker: None, created: vec![], former_mode, entries };
        match claim.create_and_lock() {
            Ok(()) => Ok(claim),
            Err(error) => {
                // The refusal matters more than a directory that could not be taken back.
                let _ = claim.remove();
                Err(error)
            }
        }
    }

    fn create_and_lock(&mut self) -> Result<()> {
        let missing: Vec<_> = self.path.ancestors().take_while(|path| !path.exists()).collect();
        for directory in missing.into_iter().rev() {
            match DirBuilder::new().mode(0o700).create(directory) {
                Ok(()) => self.created.push(directory.into()),
                Err(_) if directory.is_dir() => {}
                Err(cause) => return Err(Error::file("create directory", directory, cause)),
            }
        }
        self.require_empty()?;
        let path = self.path.join(MARKER);
        let marker = match File::options().append(true).create_new(true).mode(0o600).open(&path) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                return Err(TargetError::Locked { path: self.path.clone() }.into());
            }
            opened => opened.map_err(|cause| Error::file("create a file in", &self.path, cause))?,
        };
        // Creating the marker excludes other runs. The lock only tells them that this one lives,
        // so a file system without locks is no obstacle.
        let _ = marker.try_lock();
        self.marker = Some(marker);
        // Another run may have come and gone since the first look.
        self.require_empty()
    }

    fn require_empty(&self) -> Result<()> {
        let unreadable = |cause| Error::file("read directory", &self.path, cause);
        for entry in fs::read_dir(&self.path).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?.file_name();
            if self.marker.is_none() || entry != MARKER {
                return Err(self.why_occupied(entry).into());
            }
        }
        Ok(())
    }

    fn why_occupied(&self, entry: OsString) -> TargetError {
        let path = self.path.clone();
        let foreign = File::open(path.join(MARKER)).ok().filter(|_| self.marker.is_none());
        let Some(marker) = foreign else { return TargetError::NotEmpty { path, entry } };
        if matches!(marker.try_lock_shared(), Err(TryLockError::WouldBlock)) {
            return TargetError::Locked { path };
        }
        let mut listed = Vec::new();
        // Without the list, the message still names this directory.
        let _ = marker.take(MARKER_READ_LIMIT).read_to_end(&mut listed);
        let others =
            listed.split(|&byte| byte == 0).map(|other| Path::new(OsStr::from_bytes(other)));
        // A directory that has lost its marker may hold something else by now.
        let others = others.filter(|other| other.is_absolute() && other.join(MARKER).exists());
        let remove = [path.as_path()].into_iter().chain(others).map(PathBuf::from).collect();
        TargetError::Abandoned { path, remove }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Notes in the marker that the run also writes to `other`.
    pub fn mention(&self, other: &Path) -> Result<()> {
        let Some(mut marker) = self.marker.as_ref() else { return Ok(()) };
        let entry = [other.as_os_str().as_bytes(), b"\0"].concat();
        marker
            .write_all(&entry)
            .map_err(|cause| Error::file("write", self.path.join(MARKER), cause))
    }

    /// Notes that the run is about to create `relative`, so that a clean-up removes it.
    pub fn own(&self, relative: &Path) {
        let mut parts = relative.components().filter(|part| *part != std::path::Component::CurDir);
        if let Some(std::path::Component::Normal(entry)) = parts.next() {
            let mut entries = lock(&self.entries);
            if !entries.contains(entry) {
                entries.insert(entry.into());
            }
        }
    }

    /// Gives `mode` to the directories that the run made.
    pub fn set_mode_of_created(&self, mode: u32) -> Result<()> {
        self.created.iter().try_for_each(|directory| set_mode(directory, mode))
    }

    /// Takes from the directory what `mode` does not allow, since a server refuses to start otherwise.
    pub fn tighten(&self, mode: u32) -> Result<()> {
        let metadata =
            fs::metadata(&self.path).map_err(|cause| Error::file("inspect", &self.path, cause))?;
        let current = metadata.permissions().mode() & 0o7777;
        if current & 0o777 & !mode != 0 {
            set_mode(&self.path, current & (mode | 0o7000))?;
            *lock(&self.former_mode) = Some(current);
        }
        Ok(())
    }

    /// The directories outside this one whose entries lead to it and may not be durable yet.
    pub fn parents(&self) -> impl Iterator<Item = &Path> {
        self.created.iter().filter_map(|directory| directory.parent())
    }

    pub fn unlock(&mut self) -> Result<()> {
        if self.marker.is_some() {
            // Closed last: without its lock, another run would take this one's output for abandoned.
            remove_entry(&self.path.join(MARKER))?;
            self.marker = None;
        }
        Ok(())
    }

    /// Removes what the run created and nothing else. Goes on after a failure, and returns the first.
    pub fn remove(&mut self) -> Result<()> {
        let entries = std::mem::take(&mut *lock(&self.entries));
        let removals: Vec<_> =
            entries.iter().map(|entry| remove_entry(&self.path.join(entry))).collect();
        // If something stays, so does the marker that explains it.
        removals.into_iter().collect::<Result<()>>()?;
        self.unlock()?;
        if let Some(mode) = lock(&self.former_mode).take() {
            set_mode(&self.path, mode)?;
        }
        while let Some(directory) = self.created.pop() {
            match fs::remove_dir(&directory) {
                Err(cause)
                    if !matches!(
                        cause.kind(),
                        ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty
                    ) =>
                {
                    return Err(Error::file("remove directory", directory, cause));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn set_mode(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
        .map_err(|cause| Error::file("set the mode of", path, cause))
}

pub(super) fn remove_entry(path: &Path) -> Result<()> {
    let removed = fs::symlink_metadata(path).and_then(|metadata| {
        if metadata.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    });
    match removed {
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            Err(Error::file("remove", path, cause))
        }
        _ => Ok(()),
    }
}
