//! The errors of the sources that read a cluster's files.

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
    /// Something that the cluster needs is a link that leads nowhere, or in a circle.
    #[error("could not follow the link {path:?}: {reason}")]
    #[non_exhaustive]
    BrokenLink { path: PathBuf, reason: String },
    /// The role lacks rights, which `statements` would give it.
    #[error(
        "the role lacks rights that this backup needs; as a superuser, run in database {database}:\n  {}",
        statements.join("\n  ")
    )]
    #[non_exhaustive]
    MissingGrants { database: String, statements: Vec<String> },
    /// The backup's connections cannot be shown to reach one running server.
    #[error(
        "all connections of a backup must reach the same running server, but {reason}; \
         connect to the server itself, and not through a pooler or a load balancer"
    )]
    #[non_exhaustive]
    OtherServer { reason: &'static str },
    /// The session that holds the server in backup mode has ended, and the backup with it.
    #[error("the connection that holds the backup was lost: {cause}")]
    #[non_exhaustive]
    SessionLost { cause: Box<Error> },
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

    pub(crate) fn pooled() -> Error {
        let reason = "one is served by another process than the one announced at login";
        Self::OtherServer { reason }.into()
    }
}

impl From<LocalError> for Error {
    fn from(error: LocalError) -> Self {
        use LocalError::*;
        let kind = match &error {
            UnreachableTablespace { .. } | WalRemoved { .. } | BrokenLink { .. } => {
                ErrorKind::NotFound
            }
            MissingGrants { .. } => ErrorKind::Denied,
            Invalid { cause: pgbase_format::Error::UnsupportedVersion { .. }, .. } => {
                ErrorKind::Unsupported
            }
            PageChecksum { .. } | Invalid { .. } => ErrorKind::Corrupt,
            Clone { cause, .. } | SessionLost { cause } => cause.kind(),
            WrongDirectory { .. } | LinkLoop { .. } | OtherServer { .. } | Refused(_) => {
                ErrorKind::Other
            }
        };
        Self::new(kind, error)
    }
}
