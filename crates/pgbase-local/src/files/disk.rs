//! A data directory on this host.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use pgbase_core::names::as_path;
use pgbase_core::{Error, Result, Tablespace, names};

use super::{ClusterFiles, FileKind, FileRange, FileStatus, RangeDigests, RangeRead};
use crate::listing::{follows_link, oid_named};
use crate::read::{self, unless_gone};

#[derive(Debug, Clone)]
pub(crate) struct Disk(pub PathBuf);

impl Disk {
    /// The directories whose contents a backup copies, as far as they can be found.
    pub fn trees(&self) -> Vec<PathBuf> {
        let entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
        let versions = entries(self.0.join(names::TABLESPACE_DIRECTORY))
            .flat_map(|link| entries(link.path()))
            .filter(|entry| entry.file_name().as_bytes().starts_with(b"PG_"));
        let own = [self.0.clone(), self.0.join(names::WAL_DIRECTORY)];
        own.into_iter().chain(versions.map(|entry| entry.path())).collect()
    }

    fn names_in(&self, directory: &[u8]) -> Result<Vec<Box<[u8]>>> {
        let (full, mut names) = (self.0.join(as_path(directory)), Vec::new());
        let entries = unless_gone(fs::read_dir(&full), "read directory", &full)?;
        for entry in entries.into_iter().flatten() {
            let Some(entry) = unless_gone(entry, "read directory", &full)? else { break };
            names.push(entry.file_name().into_vec().into());
        }
        Ok(names)
    }

    /// A link that the backup skips is not followed, since it may lead to a volume that hangs.
    fn status_of(&self, path: &[u8]) -> Result<Option<FileStatus>> {
        let full = self.0.join(as_path(path));
        let Some(own) = unless_gone(full.symlink_metadata(), "examine", &full)? else {
            return Ok(None);
        };
        if !own.is_symlink() || !follows_link(path) {
            return Ok(Some(FileStatus::from(&own)));
        }
        Ok(match full.metadata() {
            Ok(target) => Some(FileStatus { is_link: true, ..FileStatus::from(&target) }),
            Err(_) if !full.is_symlink() => None,
            Err(cause) => {
                let kind = FileKind::BrokenLink(cause.to_string().into());
                Some(FileStatus { kind, ..FileStatus::from(&own) })
            }
        })
    }

    fn read_range(&self, path: &[u8], offset: u64, buffer: &mut [u8]) -> Result<Option<usize>> {
        let full = self.0.join(as_path(path));
        let Some((file, _)) = read::open(&full, true)? else { return Ok(None) };
        let length = read::fill(buffer, offset, |buffer, at| file.read_at(buffer, at));
        length.map(Some).map_err(|cause| Error::file("read", full, cause))
    }
}

impl ClusterFiles for Disk {
    fn tablespaces(&self) -> Result<Vec<Tablespace>> {
        let directory = self.0.join(names::TABLESPACE_DIRECTORY);
        let unreadable = |cause: io::Error| Error::file("read directory", &directory, cause);
        let mut found = Vec::new();
        for entry in fs::read_dir(&directory).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let Some(oid) = oid_named(entry.file_name().as_bytes()) else { continue };
            let location = match fs::read_link(entry.path()) {
                Err(cause) if cause.kind() == ErrorKind::InvalidInput => {
                    let status = unless_gone(entry.metadata(), "examine", &entry.path())?;
                    let is_directory = status.is_some_and(|status| status.is_dir());
                    is_directory.then(|| format!("{}/{oid}", names::TABLESPACE_DIRECTORY).into())
                }
                target => unless_gone(target, "read the link", &entry.path())?,
            };
            found.extend(location.map(|location| Tablespace::new(oid, location)));
        }
        Ok(found)
    }

    fn list(&self, directories: &[&[u8]]) -> Result<Vec<Vec<Box<[u8]>>>> {
        directories.iter().map(|directory| self.names_in(directory)).collect()
    }

    fn status(&self, paths: &[&[u8]]) -> Result<Vec<Option<FileStatus>>> {
        paths.iter().map(|path| self.status_of(path)).collect()
    }

    fn read(&self, ranges: &mut [RangeRead<'_>]) -> Result<Vec<Option<usize>>> {
        ranges.iter_mut().map(|it| self.read_range(it.path, it.offset, it.buffer)).collect()
    }

    fn digest(
        &self,
        ranges: &[FileRange<'_>],
        piece_size: usize,
    ) -> Result<Vec<Option<RangeDigests>>> {
        let mut buffer = Vec::new();
        let digest = |range: &FileRange<'_>| {
            buffer.resize(range.length, 0);
            let length = self.read_range(range.path, range.offset, &mut buffer)?;
            Ok(length.map(|length| RangeDigests::of(&buffer[..length], piece_size)))
        };
        ranges.iter().map(digest).collect()
    }
}
