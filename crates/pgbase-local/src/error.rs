//! The local source's own errors.

use std::path::PathBuf;

use astreamer::ErrorKind;
use pgbase_core::Error;

/// Why a data directory could not be backed up. Get it with [`Error::downcast_ref`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum LocalError {
    /// The directory is not the one in which the server runs.
    #[error("{path:?} is not the data directory of the server that was connected to: {reason}")]
    #[non_exhaustive]
    WrongDirectory { path: PathBuf, reason: &'static str },
    /// A tablespace's link leads nowhere, or to a directory without this cluster's files.
    #[error("the tablespace directory {path:?} does not exist here; is its volume mounted?")]
    #[non_exhaustive]
    UnreachableTablespace { path: PathBuf },
    /// Following the links in the data directory leads to one directory twice.
    #[error("the link {path:?} leads to a directory that the backup has already reached")]
    #[non_exhaustive]
    LinkLoop { path: PathBuf },
    /// A page does not match its checksum, also when it is read again. `block` counts from the start
    /// of the file.
    #[error(
        "checksum verification failed in file {path:?}, block {block}: \
         calculated {calculated:04X} but expected {stored:04X}"
    )]
    #[non_exhaustive]
    PageChecksum { path: PathBuf, block: u64, calculated: u16, stored: u16 },
    /// One of the server's own files cannot be understood.
    #[error("cannot use {path:?}: {cause}")]
    #[non_exhaustive]
    Invalid { path: PathBuf, cause: pgbase_format::Error },
    /// WAL that was to be fetched is gone.
    #[error(
        "the WAL segment {path:?} has already been removed; stream WAL, or raise wal_keep_size"
    )]
    #[non_exhaustive]
    WalRemoved { path: PathBuf },
    /// A file could not be cloned.
    #[error("could not clone {path:?}: {cause}")]
    #[non_exhaustive]
    Clone { path: PathBuf, cause: Box<Error> },
    /// What was asked for cannot be done. The message says why.
    #[error("{0}")]
    Refused(String),
}

impl LocalError {
    pub(crate) fn refused(reason: &str) -> Error {
        Self::Refused(reason.into()).into()
    }
}

impl From<LocalError> for Error {
    fn from(error: LocalError) -> Self {
        use LocalError::*;
        let kind = match &error {
            UnreachableTablespace { .. } | WalRemoved { .. } => ErrorKind::NotFound,
            Invalid { cause: pgbase_format::Error::UnsupportedVersion { .. }, .. } => {
                ErrorKind::Unsupported
            }
            PageChecksum { .. } | Invalid { .. } => ErrorKind::Corrupt,
            Clone { cause, .. } => cause.kind(),
            WrongDirectory { .. } | LinkLoop { .. } | Refused(_) => ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
