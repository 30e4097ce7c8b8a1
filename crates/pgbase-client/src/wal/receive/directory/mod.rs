//! The sink that keeps WAL in a directory, under the names that `pg_receivewal` uses.

mod claim;
mod existing;
mod partial;
mod resume;
mod stored;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::{fmt, fs};

use astreamer::{Compression, OpenWriter, StdWriter};
use pgbase_core::{Context, Error, Result};
use pgbase_format::{TimelineHistory, WalSegment};

use super::{WalDirectoryError, WalResume, WalServer, WalSink, WalSync};
use claim::WalDirectory;
use existing::ExistingFiles;
use partial::PartialFile;

enum Open {
    Nothing,
    Repeating(ExistingFiles),
    Writing(PartialFile),
}

/// The [`WalSink`] of [`ReceiveWal::new`](crate::ReceiveWal::new), for a sink of your own to wrap.
///
/// The segment that is being received is a `.partial` file. No sound record that the directory has
/// is ever changed. It fails with a [`WalDirectoryError`], or if a write or sync does.
#[must_use]
pub struct DirectoryWalSink {
    path: PathBuf,
    compression: Option<Compression>,
    directory: Option<WalDirectory>,
    open: Open,
}

impl DirectoryWalSink {
    /// The sink for the directory at `path`, which must exist. Nothing is opened yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), compression: None, directory: None, open: Open::Nothing }
    }

    /// Compresses each segment. A bad setting fails the run, not this call.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// What mends a torn file is only in memory until that file can be replaced.
    fn is_mending(&self) -> bool {
        matches!(&self.open, Open::Repeating(existing) if existing.torn_file().is_some())
    }
}

fn opened(directory: &mut Option<WalDirectory>) -> Result<&mut WalDirectory> {
    directory.as_mut().ok_or_else(|| Error::other("the WAL directory is used before it is opened"))
}

impl WalSink for DirectoryWalSink {
    fn location(&self) -> String {
        self.path.to_string_lossy().into()
    }

    fn open(&mut self, context: &Context, sync: WalSync) -> Result<()> {
        self.compression.as_ref().map_or(Ok(()), Compression::validate)?;
        self.directory = Some(WalDirectory::claim(&self.path, sync, context)?);
        Ok(())
    }

    fn resume(&mut self, server: &WalServer<'_>) -> Result<Option<WalResume>> {
        let directory = opened(&mut self.directory)?;
        if server.has_group_access() {
            directory.file_mode = 0o640;
        }
        resume::find(directory, server)
    }

    fn history(&mut self, timeline: u32, contents: &[u8]) -> Result<Option<PathBuf>> {
        let directory = opened(&mut self.directory)?;
        let path = directory.join(TimelineHistory::file_name(timeline));
        match fs::metadata(&path) {
            // An empty one is what a crash leaves of a run without syncs.
            Ok(metadata) if metadata.len() == 0 => {}
            Ok(metadata) => {
                let read = || fs::read(&path).map_err(|cause| Error::file("read", &path, cause));
                if metadata.len() != contents.len() as u64 || read()? != contents {
                    return Err(WalDirectoryError::OtherHistory { path }.into());
                }
                return directory.adopt(&path).map(|()| None);
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::file("examine", path, cause)),
        }
        let mut file = directory.draft()?;
        file.write_all(contents).map_err(|cause| Error::file("write", &path, cause))?;
        directory.sync_file(&file, &path)?;
        StdWriter.close(file, &path)?;
        directory.publish_draft(&path)?;
        directory.sync_names()?;
        Ok(Some(path))
    }

    fn write(&mut self, segment: WalSegment, bytes: &[u8]) -> Result<()> {
        let directory = opened(&mut self.directory)?;
        let mut existing = match &mut self.open {
            Open::Writing(partial) => return partial.write(bytes),
            open => match std::mem::replace(open, Open::Nothing) {
                Open::Repeating(existing) => existing,
                _ => ExistingFiles::find(directory, segment)?,
            },
        };
        self.open = if existing.absorb(bytes)? {
            Open::Repeating(existing)
        } else {
            let compression = self.compression.as_ref();
            Open::Writing(PartialFile::create(directory, compression, segment, &existing, bytes)?)
        };
        Ok(())
    }

    fn end_segment(&mut self, _: WalSegment) -> Result<Option<PathBuf>> {
        let directory = opened(&mut self.directory)?;
        let added = match std::mem::replace(&mut self.open, Open::Nothing) {
            Open::Writing(partial) => Some(partial.complete(directory)?),
            Open::Repeating(existing) => existing.remove_incomplete(directory).map(|()| None)?,
            Open::Nothing => None,
        };
        directory.sync_names()?;
        Ok(added)
    }

    fn sync(&mut self) -> Result<bool> {
        let directory = opened(&mut self.directory)?;
        if let Open::Writing(partial) = &mut self.open {
            partial.sync(directory)?;
        }
        directory.sync_names()?;
        Ok(!self.is_mending())
    }

    fn close(&mut self) -> Result<bool> {
        let is_durable = !self.is_mending();
        let directory = opened(&mut self.directory)?;
        match std::mem::replace(&mut self.open, Open::Nothing) {
            Open::Nothing => return Ok(true),
            Open::Writing(partial) => partial.close(directory)?,
            Open::Repeating(_) => {}
        }
        directory.sync_names()?;
        Ok(is_durable)
    }

    fn holds_bytes_back(&self) -> bool {
        self.compression.is_some() || self.is_mending()
    }
}

impl fmt::Debug for DirectoryWalSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DirectoryWalSink")
            .field("path", &self.path)
            .field("compression", &self.compression)
            .finish_non_exhaustive()
    }
}
