//! The file that exists while a run writes to a directory, and is locked while that run lives.
//!
//! It lists the run's other directories and, for a plain backup, `system_identifier=NUMBER`, each
//! ended by a zero byte. It is called
//! `pgbase_unfinished`, and gets a number after that if the source has a file of the same name.
//! Of all such files in a directory, the run's own has the highest number.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Read, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use astreamer::{Error, Result};

use super::{Owner, entries};
use crate::names::as_path;
use crate::{TargetError, names};

const READ_LIMIT: u64 = 1 << 20;
const CLUSTER_KEY: &str = "system_identifier=";

fn number_of(name: &OsStr) -> Option<u64> {
    match name.to_str()?.strip_prefix(names::UNFINISHED_MARKER)? {
        "" => Some(0),
        rest => rest.strip_prefix('.')?.parse().ok(),
    }
}

pub(super) fn is_marker(name: &OsStr) -> bool {
    number_of(name).is_some()
}

fn path_with(directory: &Path, number: u64) -> PathBuf {
    match number {
        0 => directory.join(names::UNFINISHED_MARKER),
        _ => directory.join(format!("{}.{number}", names::UNFINISHED_MARKER)),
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
        Self::create_numbered(directory, 0)
    }

    /// For a run that holds the directory's lock. It takes over a marker of the same cluster, which
    /// may be all that says whose the directory is.
    pub fn resume_or_create(directory: &Path, cluster: u64, owner: Owner) -> Result<Self> {
        if let Some(found) = FoundMarker::find(directory)
            && found.cluster() == Some(cluster)
        {
            let FoundMarker { file, path, number } = found;
            let _ = file.try_lock();
            return Ok(Self { file, path, number });
        }
        let highest = entries(directory).filter_map(|entry| number_of(&entry.file_name())).max();
        let number = highest.map_or(0, |highest| highest.saturating_add(1));
        let mut marker = Self::create_numbered(directory, number)?;
        owner.give(&marker.file, &marker.path)?;
        marker.note_cluster(cluster)?;
        Ok(marker)
    }

    fn create_numbered(directory: &Path, number: u64) -> Result<Self> {
        let path = path_with(directory, number);
        let file = match File::options().append(true).create_new(true).mode(0o600).open(&path) {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                return Err(TargetError::Locked { path: directory.into() }.into());
            }
            opened => opened.map_err(|cause| Error::file("create a file in", directory, cause))?,
        };
        // Creating the marker excludes other runs. The lock only tells them that this one lives,
        // so a file system without locks is no obstacle.
        let _ = file.try_lock();
        Ok(Self { file, path, number })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Notes that the run also writes to `other`.
    pub fn mention(&mut self, other: &Path) -> Result<()> {
        self.append(other.as_os_str().as_encoded_bytes())
    }

    /// Notes which cluster the directory is of.
    pub fn note_cluster(&mut self, system_identifier: u64) -> Result<()> {
        self.append(format!("{CLUSTER_KEY}{system_identifier}").as_bytes())
    }

    fn append(&mut self, entry: &[u8]) -> Result<()> {
        let entry = [entry, b"\0"].concat();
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
pub(super) struct FoundMarker {
    file: File,
    path: PathBuf,
    number: u64,
}

impl FoundMarker {
    pub fn find(directory: &Path) -> Option<Self> {
        let entries = fs::read_dir(directory).ok()?.flatten();
        let markers = entries.filter_map(|it| Some((number_of(&it.file_name())?, it.path())));
        // Opening a named pipe would wait for ever.
        let (number, path) = markers.filter(|(_, path)| path.is_file()).max()?;
        Some(Self { file: File::open(&path).ok()?, path, number })
    }

    /// Whether its run lives.
    pub fn is_locked(&self) -> bool {
        matches!(self.file.try_lock_shared(), Err(TryLockError::WouldBlock))
    }

    fn contents(&self) -> Vec<u8> {
        let (mut file, mut contents) = (&self.file, Vec::new());
        let _ = file.rewind().and_then(|()| file.take(READ_LIMIT).read_to_end(&mut contents));
        contents
    }

    /// The system identifier of the cluster that its run wrote, if it got as far as to note that.
    pub fn cluster(&self) -> Option<u64> {
        self.contents().split_inclusive(|&byte| byte == 0).find_map(|entry| {
            str::from_utf8(entry).ok()?.strip_prefix(CLUSTER_KEY)?.strip_suffix('\0')?.parse().ok()
        })
    }

    /// The other directories of its run, as far as they can be read.
    pub fn others(self) -> Vec<PathBuf> {
        let listed = self.contents();
        let others = listed.split(|&byte| byte == 0).map(as_path);
        // A directory that has lost its marker may hold something else by now.
        let others = others.filter(|other| other.is_absolute() && Self::find(other).is_some());
        others.map(PathBuf::from).collect()
    }
}
