//! One file of one backup, read from front to back and checked on the way.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use astreamer::ReadBuffer;
use pgbase_core::check::FileCheck;
use pgbase_core::{CancelToken, Error, Result};
use pgbase_format::manifest::{Checksum, ListedFile};

use super::CombineError;
use super::hints::ReadAhead;
use super::spool::{Spool, SpooledFile};
use crate::stored::open_regular;

const SKIP_BUFFER: u64 = 128 << 10;

pub(super) struct Input {
    pub path: PathBuf,
    pub file: File,
    /// Set if `file` is a spool, from which nothing can be cloned.
    spooled: Option<(Arc<Spool>, SpooledFile)>,
    pub size: u64,
    pub device: u64,
    pub mode: u32,
    check: FileCheck,
    /// All before it has been summed.
    position: u64,
    ahead: ReadAhead,
    skipped: Option<ReadBuffer>,
    cancel: CancelToken,
}

impl Input {
    /// Opens the file, and compares its size with its manifest entry.
    pub fn open(
        path: PathBuf,
        listed: Option<ListedFile<'_>>,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let file = match open_regular(&path) {
            Err(error) if listed.is_some() && is_not_found(&error) => {
                return Err(CombineError::Missing { path }.into());
            }
            opened => opened?,
        };
        let metadata = file.metadata().map_err(|cause| Error::file("inspect", &path, cause))?;
        let input = Self::new(path, file, metadata.len(), metadata.mode(), listed, cancel)?;
        Ok(Self { device: metadata.dev(), ..input })
    }

    /// The same for a file in a spool. `path` is what messages call it.
    pub fn spooled(
        path: PathBuf,
        (spool, file): (Arc<Spool>, SpooledFile),
        listed: Option<ListedFile<'_>>,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let input = Self::new(path, spool.descriptor()?, file.size, file.mode, listed, cancel)?;
        Ok(Self { spooled: Some((spool, file)), ahead: ReadAhead::new(0), ..input })
    }

    fn new(
        path: PathBuf,
        file: File,
        size: u64,
        mode: u32,
        listed: Option<ListedFile<'_>>,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let check = FileCheck::new(listed, size).map_err(|it| CombineError::mismatch(&path, it))?;
        Ok(Self {
            path,
            file,
            size,
            spooled: None,
            device: 0,
            mode,
            check,
            position: 0,
            ahead: ReadAhead::new(size),
            skipped: None,
            cancel: cancel.clone(),
        })
    }

    /// The same file, to be read from its start.
    pub fn reopen(&self) -> Result<Self> {
        Ok(Self {
            path: self.path.clone(),
            spooled: self.spooled.clone(),
            file: self.file.try_clone().map_err(|cause| Error::file("open", &self.path, cause))?,
            check: FileCheck::expecting(self.expected()),
            position: 0,
            ahead: ReadAhead::new(self.size),
            skipped: None,
            cancel: self.cancel.clone(),
            ..*self
        })
    }

    /// What the backup's manifest says of the contents.
    pub fn expected(&self) -> Checksum {
        self.check.expected()
    }

    pub fn has_checksum(&self) -> bool {
        self.check.has_checksum()
    }

    /// Starts the reads to come, so that they overlap whatever the caller does first.
    pub fn prefetch(&mut self) {
        self.ahead.reach(&self.file, self.position);
    }

    /// Fills `buffer` from `offset`, which is not before the end of the last read.
    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        debug_assert!(offset >= self.position);
        self.cancel.check()?;
        self.skip_to(offset)?;
        self.ahead.reach(&self.file, offset);
        self.read_exact(offset, buffer)?;
        self.check.update(buffer);
        self.position = offset + buffer.len() as u64;
        Ok(())
    }

    /// Reads `range` as [`read`](Self::read) does, and shows each piece and its offset.
    pub fn scan(
        &mut self,
        range: Range<u64>,
        buffer: &mut [u8],
        mut show: impl FnMut(u64, &[u8]),
    ) -> Result<()> {
        for piece in pieces(range, buffer.len()) {
            let buffer = &mut buffer[..(piece.end - piece.start) as usize];
            self.read(piece.start, buffer)?;
            show(piece.start, buffer);
        }
        Ok(())
    }

    /// Reads anywhere, with no effect on the check.
    pub fn peek(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.cancel.check()?;
        self.read_exact(offset, buffer)
    }

    fn read_exact(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if let Some((spool, file)) = &self.spooled {
            return spool.read(*file, offset, buffer);
        }
        self.file.read_exact_at(buffer, offset).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => {
                CombineError::invalid(&self.path, "it became shorter while it was read")
            }
            _ => Error::file("read", &self.path, cause),
        })
    }

    fn skip_to(&mut self, offset: u64) -> Result<()> {
        if self.position < offset && self.has_checksum() {
            let size = self.size.min(SKIP_BUFFER) as usize;
            let mut buffer = self.skipped.take().unwrap_or_else(|| ReadBuffer::new(size));
            self.scan(self.position..offset, &mut buffer, |_, _| {})?;
            self.skipped = Some(buffer);
        }
        Ok(())
    }

    /// Reads what is left, and compares the whole with the manifest's checksum.
    pub fn check(mut self) -> Result<()> {
        self.skip_to(self.size)?;
        self.check.finish().map_err(|mismatch| CombineError::mismatch(self.path, mismatch))
    }

    /// The checked contents of a file of at most `limit` bytes.
    pub fn into_bytes(mut self, limit: usize) -> Result<Vec<u8>> {
        if self.size > limit as u64 {
            let problem = format!("it is over the limit of {limit} bytes");
            return Err(CombineError::invalid(self.path, problem));
        }
        let mut bytes = vec![0; self.size as usize];
        self.read(0, &mut bytes)?;
        self.check().map(|()| bytes)
    }
}

/// `range` in pieces of at most `size` bytes.
pub(super) fn pieces(range: Range<u64>, size: usize) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size as u64))
}

pub(super) fn is_not_found(error: &Error) -> bool {
    matches!(error, Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::NotFound)
}
