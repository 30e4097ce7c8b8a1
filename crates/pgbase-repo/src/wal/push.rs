//! Archives one file.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use pgbase_core::check::SegmentCheck;
use pgbase_core::{CancelToken, Error, ErrorKind, Result, names};
use pgbase_format::{WalSegment, WalSegmentSize};

use super::encode::Encoded;
use super::file::Directory;
use super::frames::threads_for_one_file;
use super::history::{self, MAX_SMALL_FILE};
use super::origin::Origin;
use super::stale::StalePages;
use super::{WalArchiveError, WalFile, beside};
use crate::Repository;

/// How a file came to be durable in the archive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pushed {
    /// This call stored it.
    Stored,
    /// The archive had the same bytes.
    AlreadyThere,
}

/// An open file that is to be archived.
pub(super) struct LocalFile {
    pub path: PathBuf,
    pub file: WalFile,
    pub metadata: Metadata,
    input: File,
}

impl LocalFile {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let file = WalFile::parse_unsized(&name)?;
        // Opening a named pipe would wait for ever.
        let metadata = path.metadata().map_err(|cause| Error::file("open", path, cause))?;
        if !metadata.is_file() {
            return Err(unsound(path, "it is not a regular file"));
        }
        let input = File::open(path).map_err(|cause| Error::file("open", path, cause))?;
        let length = metadata.len();
        let file = match file.wal() {
            None if length > MAX_SMALL_FILE => {
                return Err(unsound(
                    path,
                    format!("it is over the limit of {MAX_SMALL_FILE} bytes"),
                ));
            }
            None => file,
            Some(_) => WalSegmentSize::new(length)
                .ok()
                .and_then(|size| WalFile::parse(&name, size))
                .ok_or_else(|| {
                    unsound(path, format!("no segment of this name has {length} bytes"))
                })?,
        };
        Ok(Self { path: path.into(), file, metadata, input })
    }

    /// Reads a segment, checks it and compresses it. Of a partial one, only the header is checked.
    pub fn encode(
        &self,
        repository: &Repository,
        segment: WalSegment,
        threads: NonZeroUsize,
        cancel: &CancelToken,
    ) -> Result<(Origin, Encoded)> {
        let mut check = SegmentCheck::new(segment, None);
        let is_whole = matches!(self.file, WalFile::Segment(_));
        let mut stale_pages = StalePages::new(segment);
        let read = |offset: u64, part: &mut [u8]| {
            let read = self.input.read_exact_at(part, offset);
            read.map_err(|cause| Error::file("read", &self.path, cause))?;
            check.feed(part);
            if is_whole {
                stale_pages.blank(offset, part);
            }
            Ok(())
        };
        let encoded = repository.encode_wal(segment.size().bytes(), read, threads, cancel)?;
        if let Some(fault) = check.fault().filter(|_| is_whole || check.sound_length() == 0) {
            return Err(unsound(&self.path, format!("it is damaged or unfinished: {fault}")));
        }
        Ok((self.origin(segment, &check)?, encoded))
    }

    /// Whose WAL it is, by the `check` that has seen it.
    pub fn origin(&self, segment: WalSegment, check: &SegmentCheck) -> Result<Origin> {
        let nameless = || unsound(&self.path, "it does not start with a segment's header");
        let system_identifier = check.system_identifier().ok_or_else(nameless)?;
        Ok(Origin { system_identifier, segment_size: segment.size() })
    }

    pub fn read_text(&self) -> Result<Vec<u8>> {
        let mut contents = Vec::new();
        let read = (&self.input).take(MAX_SMALL_FILE).read_to_end(&mut contents);
        read.map_err(|cause| Error::file("read", &self.path, cause))?;
        let fault = match self.file {
            WalFile::History(timeline) => history::fault(timeline, &contents),
            _ if contents.starts_with(b"START WAL LOCATION: ") => None,
            _ => Some("it does not describe a backup".into()),
        };
        fault.map_or(Ok(contents), |reason| Err(unsound(&self.path, reason)))
    }

    /// Only segments name their cluster. For other files, the data directory around them does.
    fn cluster_around(&self) -> Result<Option<u64>> {
        let wal_directory = self.path.parent().filter(|it| it.ends_with(names::WAL_DIRECTORY));
        let Some(root) = wal_directory.and_then(Path::parent) else { return Ok(None) };
        // The identifier comes first and never changes, so a read during a checkpoint is sound.
        let (path, mut identifier) = (root.join(names::CONTROL_FILE), [0; 8]);
        match File::open(&path).and_then(|mut file| file.read_exact(&mut identifier)) {
            Ok(()) => Ok(Some(u64::from_ne_bytes(identifier))),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::file("read", path, cause)),
        }
    }
}

fn unsound(path: &Path, reason: impl Into<String>) -> Error {
    WalArchiveError::Unsound { path: path.into(), reason: reason.into() }.into()
}

impl Repository {
    /// Archives the segment or the `.history`, `.backup` or `.partial` file at `path`, and returns
    /// once it is durable. This needs no secret key.
    ///
    /// The same bytes again succeed. It fails, and stores nothing, with a [`WalArchiveError`] for
    /// other bytes under that name or a damaged file, and for WAL of another cluster.
    pub fn push_wal(&self, path: &Path, cancel: &CancelToken) -> Result<Pushed> {
        self.push_local(&LocalFile::open(path)?, cancel)
    }

    pub(super) fn push_local(&self, local: &LocalFile, cancel: &CancelToken) -> Result<Pushed> {
        let Some(segment) = local.file.wal() else {
            let contents = local.read_text()?;
            if let Some(system_identifier) = local.cluster_around()? {
                self.bind_cluster(system_identifier, cancel)?;
            }
            return self.store_wal_bytes(local.file, &contents, cancel);
        };
        let encode = || local.encode(self, segment, threads_for_one_file(), cancel);
        self.admit(local, segment, encode, cancel)
            .and_then(|(_, encoded)| self.store_wal(local.file, &encoded, cancel))
            .or_else(|refusal| self.push_ending(local, segment, refusal, cancel))
    }

    /// Runs `encode`, and then readies the archive for that segment or refuses it.
    pub(super) fn admit<T>(
        &self,
        local: &LocalFile,
        segment: WalSegment,
        encode: impl FnOnce() -> Result<(Origin, T)>,
        cancel: &CancelToken,
    ) -> Result<(Origin, T)> {
        let directory = Directory::of(segment);
        let look =
            || beside(|| self.stored_wal_origin(cancel), || self.is_indexed(directory, cancel));
        let history = local.path.with_file_name(WalFile::History(segment.timeline()).to_string());
        let has_history =
            history.try_exists().map_err(|cause| Error::file("inspect", &history, cause))?;
        let look = || {
            if !has_history {
                return Ok((false, look()?));
            }
            beside(|| self.lacks_history(&history, cancel), look)
        };
        let ((lacks_history, (found, is_indexed)), (origin, encoded)) = beside(look, encode)?;
        self.bind_wal_origin(found, origin, cancel)?;
        if lacks_history {
            // A server whose archiving began after its promotion never offers its history. If another
            // server has taken the timeline's number, this fails, and keeps their WAL from mixing.
            self.push_wal(&history, cancel)?;
        }
        if !is_indexed {
            self.add_to_index(directory, cancel)?;
        }
        Ok((origin, encoded))
    }

    /// Whether the archive has no history like the one at `path`.
    fn lacks_history(&self, path: &Path, cancel: &CancelToken) -> Result<bool> {
        let local = LocalFile::open(path)?;
        match self.read_wal(local.file, cancel) {
            // Damage to it is no reason to archive nothing more.
            Err(error) if error.kind() == ErrorKind::Corrupt => Ok(false),
            archived => Ok(archived? != Some(local.read_text()?)),
        }
    }
}
