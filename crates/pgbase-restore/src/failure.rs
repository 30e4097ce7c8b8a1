//! Says what a failed read was of, and whether it shows damage.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use pgbase_core::{Error, ErrorKind};

/// An input that names itself in its errors, since the stages that decode it cannot.
pub(crate) struct Named<R> {
    pub path: PathBuf,
    pub input: R,
}

impl<R> Named<R> {
    fn explain(&self, cause: io::Error) -> io::Error {
        if cause.kind() == io::ErrorKind::Interrupted {
            cause
        } else {
            read_failed(&self.path, cause).into()
        }
    }
}

impl<R: Read> Read for Named<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).map_err(|cause| self.explain(cause))
    }
}

impl<R: Seek> Seek for Named<R> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.input.seek(position).map_err(|cause| self.explain(cause))
    }
}

/// The error for a failed read of `path`, unless `cause` carries one that says more.
pub(crate) fn read_failed(path: &Path, cause: io::Error) -> Error {
    match Error::io("read", cause) {
        Error::Io { path: None, cause, .. } => Error::file("read", path, cause),
        error => error,
    }
}

/// Whether `error` is a decoder's finding about the bytes of an archive.
pub(crate) fn is_malformed(error: &Error) -> bool {
    matches!(
        error,
        Error::CorruptStream { .. }
            | Error::TruncatedStream(_)
            | Error::InvalidTar { .. }
            | Error::TruncatedTar { .. }
            | Error::UnsupportedMember { .. }
            | Error::UnsafePath { .. }
            | Error::WrongSize { .. }
    )
}

/// Marks an error of a [`SeekableBackup`](crate::SeekableBackup) if it shows what the backup holds. A part that is not
/// found is lost, since the backup itself has named it.
pub(crate) fn mark_damage(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Corrupt | ErrorKind::NotFound => Error::Damaged(error.into()),
        ErrorKind::Cancelled => Error::Cancelled,
        _ => error,
    }
}
