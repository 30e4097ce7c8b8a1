//! Keeps the runs that write to one directory apart.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use astreamer::{Error, Result};

use super::marker::FoundMarker;

/// The right to write to an existing directory, which every `pgbase` operation asks for.
///
/// It is an advisory lock on the directory itself, so it leaves no file behind and ends with the
/// process, however that ends. It is not given while a [`StagedDirectory`](super::StagedDirectory)
/// is being filled there. Nothing waits for it.
#[derive(Debug)]
#[must_use = "the lock ends when it is dropped"]
pub struct DirectoryLock {
    path: PathBuf,
    directory: File,
    /// Why the file system gave no lock.
    failure: Option<io::Error>,
}

impl DirectoryLock {
    /// Locks `path` against all other runs, or gives `None` if one is writing to it. Fails if the
    /// directory cannot be opened.
    pub fn try_exclusive(path: &Path) -> Result<Option<Self>> {
        Self::acquire(path, File::try_lock)
    }

    /// For runs that only look, and so can work beside one another.
    pub(super) fn try_shared(path: &Path) -> Result<Option<Self>> {
        Self::acquire(path, File::try_lock_shared)
    }

    fn acquire(path: &Path, lock: fn(&File) -> Result<(), TryLockError>) -> Result<Option<Self>> {
        // The dot refuses anything but a directory, such as a pipe that would block.
        let directory = File::open(path.join("."))
            .map_err(|cause| Error::file("open directory", path, cause))?;
        let failure = match lock(&directory) {
            Ok(()) => None,
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(cause)) => Some(cause),
        };
        let lock = Self { path: path.into(), directory, failure };
        let is_staged = FoundMarker::find(path).is_some_and(|marker| marker.is_locked());
        Ok((!is_staged).then_some(lock))
    }

    /// Fails if the file system has no locks, so that a second run is not kept out.
    pub fn require_enforced(&self) -> Result<()> {
        let Some(cause) = &self.failure else { return Ok(()) };
        Err(Error::file("lock", &self.path, io::Error::new(cause.kind(), cause.to_string())))
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // Closing is not enough while a child, forked by another thread, still has the descriptor.
        let _ = self.directory.unlock();
    }
}
