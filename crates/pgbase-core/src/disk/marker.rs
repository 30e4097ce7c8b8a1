//! The file that exists while a run writes to a directory, and is locked while that run lives.
//!
//! It lists the run's other directories, each ended by a zero byte. It is called
//! `pgbase_unfinished`, and gets a number after that if the source has a file of the same name.
//! Of all such files in a directory, the run's own has the highest number.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use astreamer::{Error, Result};

use crate::names::as_path;
use crate::{TargetError, names};

const READ_LIMIT: u64 = 1 << 20;

fn number_of(name: &OsStr) -> Option<u64> {
    match name.to_str()?.strip_prefix(names::UNFINISHED_MARKER)? {
        "" => Some(0),
        rest => rest.strip_prefix('.')?.parse().ok(),
    }
}

/// The marker of this run.
#[derive(Debug)]
pub(super) struct Marker {
    file: File,
    path: PathBuf,
    number: u64,
}

impl Marker {
    /// Fails with [`TargetError::Locked`] if another run was quicker.
    pub fn create(directory: &Path) -> Result<Self> {
        let path = directory.join(names::UNFINISHED_MARKER);
        let file = match File::options().append(true).create_new(true).mode(0o600).open(&path) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                return Err(TargetError::Locked { path: directory.into() }.into());
            }
            opened => opened.map_err(|cause| Error::file("create a file in", directory, cause))?,
        };
        // Creating the marker excludes other runs. The lock only tells them that this one lives,
        // so a file system without locks is no obstacle.
        let _ = file.try_lock();
        Ok(Self { file, path, number: 0 })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Notes that the run also writes to `other`.
    pub fn mention(&mut self, other: &Path) -> Result<()> {
        let entry = [other.as_os_str().as_encoded_bytes(), b"\0"].concat();
        self.file.write_all(&entry).map_err(|cause| Error::file("write", &self.path, cause))
    }

    /// Takes another name if need be, before the run creates `entry` in the same directory.
    pub fn make_way_for(&mut self, entry: &OsStr) -> Result<()> {
        let rival = number_of(entry).filter(|number| *number >= self.number);
        let Some(number) = rival.and_then(|number| number.checked_add(1)) else { return Ok(()) };
        let path = self.path.with_file_name(format!("{}.{number}", names::UNFINISHED_MARKER));
        fs::rename(&self.path, &path).map_err(|cause| Error::file("rename", &self.path, cause))?;
        (self.path, self.number) = (path, number);
        Ok(())
    }
}

/// The marker of another run, or a copy of one that came with a backup's files.
pub(super) struct FoundMarker(File);

impl FoundMarker {
    pub fn find(directory: &Path) -> Option<Self> {
        let entries = fs::read_dir(directory).ok()?.flatten();
        let markers = entries.filter_map(|it| Some((number_of(&it.file_name())?, it.path())));
        // Opening a named pipe would wait for ever.
        let (_, path) = markers.filter(|(_, path)| path.is_file()).max()?;
        File::open(path).ok().map(Self)
    }

    /// Whether its run lives.
    pub fn is_locked(&self) -> bool {
        matches!(self.0.try_lock_shared(), Err(TryLockError::WouldBlock))
    }

    /// The other directories of its run, as far as they can be read.
    pub fn others(self) -> Vec<PathBuf> {
        let mut listed = Vec::new();
        let _ = self.0.take(READ_LIMIT).read_to_end(&mut listed);
        let others = listed.split(|&byte| byte == 0).map(as_path);
        // A directory that has lost its marker may hold something else by now.
        let others = others.filter(|other| other.is_absolute() && Self::find(other).is_some());
        others.map(PathBuf::from).collect()
    }
}
