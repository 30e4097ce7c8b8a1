//! One empty directory, reserved for one run.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use astreamer::{Error, Result};

use super::marker::{FoundMarker, Marker};
use crate::{TargetError, lock, names};

#[derive(Debug)]
pub(super) struct Claim {
    path: PathBuf,
    marker: Mutex<Option<Marker>>,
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
        let (marker, former_mode, entries) = Default::default();
        let mut claim = Self { path: path.into(), marker, created: vec![], former_mode, entries };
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
        *lock(&self.marker) = Some(Marker::create(&self.path)?);
        // Another run may have come and gone since the first look.
        self.require_empty()
    }

    fn require_empty(&self) -> Result<()> {
        let unreadable = |cause| Error::file("read directory", &self.path, cause);
        let is_ours = lock(&self.marker).is_some();
        for entry in fs::read_dir(&self.path).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?.file_name();
            if !is_ours {
                return Err(self.why_occupied(entry).into());
            } else if entry != names::UNFINISHED_MARKER {
                return Err(TargetError::NotEmpty { path: self.path.clone(), entry }.into());
            }
        }
        Ok(())
    }

    fn why_occupied(&self, entry: OsString) -> TargetError {
        let path = self.path.clone();
        let Some(marker) = FoundMarker::find(&path) else {
            return TargetError::NotEmpty { path, entry };
        };
        if marker.is_locked() {
            return TargetError::Locked { path };
        }
        // A whole backup or a live cluster may hold a marker too, and must not be called rubbish.
        if [names::CONTROL_FILE, names::MANIFEST].iter().any(|name| path.join(name).exists()) {
            return TargetError::NotEmpty { path, entry };
        }
        let remove = [path.clone()].into_iter().chain(marker.others()).collect();
        TargetError::Abandoned { path, remove }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Notes in the marker that the run also writes to `other`.
    pub fn mention(&self, other: &Path) -> Result<()> {
        lock(&self.marker).as_mut().map_or(Ok(()), |marker| marker.mention(other))
    }

    /// Notes that the run is about to create `relative`, so that a clean-up removes it, and moves the
    /// marker out of its way.
    pub fn own(&self, relative: &Path) -> Result<()> {
        let mut parts = relative.components().filter(|part| *part != Component::CurDir);
        let Some(Component::Normal(entry)) = parts.next() else { return Ok(()) };
        let mut entries = lock(&self.entries);
        if !entries.contains(entry) {
            if let Some(marker) = &mut *lock(&self.marker) {
                marker.make_way_for(entry)?;
            }
            entries.insert(entry.into());
        }
        Ok(())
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
        let mut marker = lock(&self.marker);
        if let Some(marker) = &*marker {
            remove_entry(marker.path())?;
        }
        // Closed last: without its lock, another run would take this one's output for abandoned.
        *marker = None;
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
