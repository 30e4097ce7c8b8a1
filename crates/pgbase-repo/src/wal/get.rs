//! Fetches one file for a recovery.

use std::fs::{self, File};
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use astreamer::{OpenWriter, Owner, StdWriter};
use pgbase_core::check::SegmentCheck;
use pgbase_core::{CancelToken, Error, ErrorKind, Result, names};
use pgbase_format::WalSegment;

use super::file::Directory;
use super::frames::{Output, threads_for_one_file};
use super::gap::Gap;
use super::origin::Origin;
use super::{WalArchiveError, WalFile};
use crate::Repository;

/// How often a call starts over because the archive changed under it.
const ATTEMPTS: usize = 10;

/// What became of a request for a WAL file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use = "the file may be absent"]
pub enum Fetched {
    /// The file was written.
    Whole,
    /// The archive ends within this segment. What there is of it was written, padded with zeros.
    Partial,
    /// The archive surely has nothing of it that the server lacks, and recovery may go on without.
    Absent,
}

/// The `pg_wal` of the server in recovery that asks for a segment at `destination`, if one does.
pub(super) fn recovering_wal_directory(destination: &Path) -> Option<&Path> {
    let name = destination.file_name()?;
    let is_asked_by_server = name == "RECOVERYXLOG" || name == "RECOVERYHISTORY";
    destination.parent().filter(|it| is_asked_by_server && it.ends_with(names::WAL_DIRECTORY))
}

impl Repository {
    /// Writes the WAL file called `name` to `destination`, whole or not at all. It is not synced:
    /// a server does that itself.
    ///
    /// It gives [`Fetched::Absent`] only when that is sure. An outage, a wrong key, damage and a
    /// [hole](WalArchiveError::Hole) are errors, at which a recovery must stop and not end.
    pub fn get_wal(&self, name: &str, destination: &Path, cancel: &CancelToken) -> Result<Fetched> {
        let unsized_file = WalFile::parse_unsized(name)?;
        if unsized_file.wal().is_none() {
            return self.get_file(None, unsized_file, destination, cancel);
        }
        let Some(origin) = self.wal_origin(cancel)? else { return Ok(Fetched::Absent) };
        match WalFile::parse(name, origin.segment_size) {
            Some(WalFile::Segment(segment)) => {
                self.get_segment(origin, segment, destination, cancel)
            }
            Some(file) => self.get_file(Some(origin), file, destination, cancel),
            // Only a cluster with smaller segments asks for such a name.
            None => Err(WalArchiveError::InvalidName(name.into()).into()),
        }
    }

    fn get_file(
        &self,
        origin: Option<Origin>,
        file: WalFile,
        destination: &Path,
        cancel: &CancelToken,
    ) -> Result<Fetched> {
        let Some(bytes) = self.read_wal_of(origin, file, cancel)? else {
            return Ok(Fetched::Absent);
        };
        Draft::write(destination, &bytes, bytes.len() as u64).map(|()| Fetched::Whole)
    }

    /// Writes `segment` if the archive has it whole, and says whether it does.
    pub(super) fn get_whole_segment(
        &self,
        origin: Origin,
        segment: WalSegment,
        destination: &Path,
        threads: NonZeroUsize,
        is_for_server: bool,
        cancel: &CancelToken,
    ) -> Result<bool> {
        let (draft, file) = Draft::create(destination)?;
        let output = Output { file: &file, path: destination, threads, is_for_server };
        if !self.copy_segment(origin, segment, &output, cancel)? {
            return Ok(false);
        }
        draft.publish(file).map(|()| true)
    }

    pub(super) fn get_segment(
        &self,
        origin: Origin,
        segment: WalSegment,
        destination: &Path,
        cancel: &CancelToken,
    ) -> Result<Fetched> {
        let is_for_server = recovering_wal_directory(destination).is_some();
        for _ in 0..ATTEMPTS {
            if self.get_whole_segment(
                origin,
                segment,
                destination,
                threads_for_one_file(),
                is_for_server,
                cancel,
            )? {
                return Ok(Fetched::Whole);
            }
            // A server asks the archive first, even for WAL that its backup or a stream has brought.
            let own_copy = || check_own_copy(origin, segment, destination, cancel);
            let partial_files = match self.examine_gap(segment, cancel)? {
                Gap::Filled => continue,
                Gap::BeforeStart => return Ok(Fetched::Absent),
                Gap::Hole(_) if own_copy()?.is_whole() => return Ok(Fetched::Absent),
                Gap::Hole(later) => {
                    return Err(WalArchiveError::Hole { missing: segment, later }.into());
                }
                Gap::End(files) if files.is_empty() => return Ok(Fetched::Absent),
                Gap::End(files) => files,
            };
            let Some((length, bytes)) =
                self.longest(Some(origin), segment, partial_files, cancel)?
            else {
                continue;
            };
            // The server would put the archive's file in place of its own.
            if own_copy()?.sound_length() >= length {
                return Ok(Fetched::Absent);
            }
            Draft::write(destination, &bytes, segment.size().bytes())?;
            return Ok(Fetched::Partial);
        }
        let problem = format!("the archive lists {segment}, but it cannot be opened");
        Err(Error::new(ErrorKind::Transient, problem))
    }

    /// Does as [`read_wal`](Self::read_wal), but for a `.partial` file gives what a server is served,
    /// which may be a longer snapshot.
    pub(crate) fn read_served(
        &self,
        file: WalFile,
        cancel: &CancelToken,
    ) -> Result<Option<Vec<u8>>> {
        let WalFile::Partial(segment) = file else { return self.read_wal(file, cancel) };
        let mut files = self.wal_in(Directory::of(segment), segment.size(), cancel)?;
        files.retain(|file| file.wal() == Some(segment));
        Ok(self.longest(None, segment, files, cancel)?.map(|(_, bytes)| bytes))
    }

    /// The partial file with the most sound WAL, and how much that is. Gives `None` if one has been
    /// removed, as it is once a longer one is stored.
    fn longest(
        &self,
        origin: Option<Origin>,
        segment: WalSegment,
        files: Vec<WalFile>,
        cancel: &CancelToken,
    ) -> Result<Option<(u64, Vec<u8>)>> {
        let (snapshots, others): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| matches!(file, WalFile::Snapshot { .. }));
        let mut best = None;
        for file in others.into_iter().chain(snapshots.into_iter().max()) {
            let Some(bytes) = self.read_wal_of(origin, file, cancel)? else {
                return Ok(None);
            };
            let mut check = SegmentCheck::new(segment, None);
            check.feed(&bytes);
            if best.as_ref().is_none_or(|(length, _)| *length < check.sound_length()) {
                best = Some((check.sound_length(), bytes));
            }
        }
        Ok(best)
    }
}

/// Checks the file that a recovering server has under the segment's name. It may be a recycled one.
fn check_own_copy(
    origin: Origin,
    segment: WalSegment,
    destination: &Path,
    cancel: &CancelToken,
) -> Result<SegmentCheck> {
    let mut check = SegmentCheck::new(segment, Some(origin.system_identifier));
    let Some(directory) = recovering_wal_directory(destination) else { return Ok(check) };
    let path = directory.join(segment.to_string());
    match fs::metadata(&path) {
        Ok(metadata) if metadata.len() == segment.size().bytes() => {
            let file = File::open(&path).map_err(|cause| Error::file("open", &path, cause))?;
            astreamer::read_range(&file, 0..metadata.len(), |bytes| {
                check.feed(bytes);
                cancel.check()
            })?;
        }
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            return Err(Error::file("examine", path, cause));
        }
        _ => {}
    }
    Ok(check)
}

/// A file beside its destination, which is removed unless it gets that name.
struct Draft<'a> {
    path: PathBuf,
    destination: &'a Path,
}

impl<'a> Draft<'a> {
    fn create(destination: &'a Path) -> Result<(Self, File)> {
        // Renaming would replace a device such as /dev/stdout.
        if fs::symlink_metadata(destination).is_ok_and(|metadata| !metadata.is_file()) {
            let cause = io::Error::other("it exists, and is not a regular file");
            return Err(Error::file("write", destination, cause));
        }
        let owner = Owner::for_destination(&destination.with_file_name("."))?;
        // The name is always the same, so that the next call removes what a killed one left.
        let path = destination.with_added_extension("pgbase_draft");
        let _ = fs::remove_file(&path);
        let directory = fs::metadata(destination.with_file_name("."));
        let has_group_access = directory.is_ok_and(|it| it.mode() & 0o777 == 0o750);
        let mode = if has_group_access { 0o640 } else { 0o600 };
        let file = owner.create_file(&path, mode).map_err(|error| match error {
            Error::Io { action, cause, .. } => Error::file(action, destination, cause),
            error => error,
        })?;
        Ok((Self { path, destination }, file))
    }

    /// Makes `destination` of `bytes`, padded to `length`.
    fn write(destination: &'a Path, bytes: &[u8], length: u64) -> Result<()> {
        let (draft, mut file) = Self::create(destination)?;
        let written = file.write_all(bytes).and_then(|()| file.set_len(length));
        written.map_err(|cause| Error::file("write", destination, cause))?;
        draft.publish(file)
    }

    fn publish(self, file: File) -> Result<()> {
        StdWriter.close(file, self.destination)?;
        let renamed = fs::rename(&self.path, self.destination);
        renamed.map_err(|cause| Error::file("create", self.destination, cause))
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
