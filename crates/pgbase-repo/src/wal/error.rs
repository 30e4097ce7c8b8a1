//! Why the archive refused something.

use std::path::PathBuf;

use pgbase_core::{Error, ErrorKind};
use pgbase_format::WalSegment;

/// A failure of the WAL archive's own. Get it back with [`Error::downcast_ref`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum WalArchiveError {
    /// A server gives no WAL file such a name.
    #[error("{0:?} is not the name of a WAL segment, or of a .history, .backup or .partial file")]
    InvalidName(String),
    /// A file is not what its name says.
    #[error("refusing to archive {path:?}: {reason}")]
    #[non_exhaustive]
    Unsound { path: PathBuf, reason: String },
    /// The name is taken by other bytes, which stay.
    #[error(
        "{object:?} is already archived, with other contents: another server has written to this \
         timeline, as happens when a copy starts without recovery or two are promoted; only one \
         of them can go on in this repository, and the other needs a new one"
    )]
    #[non_exhaustive]
    Conflict { object: String },
    /// The archive's timeline of this number is another server's.
    #[error(
        "the server is on timeline {0}, but the archive's timeline {0} began elsewhere: two servers \
         were promoted to that number; this one needs a new repository"
    )]
    OtherTimeline(u32),
    /// The cluster's segments have been given another size.
    #[error(
        "the archive's segments have {expected} bytes, but this cluster's have {actual}; after \
         pg_resetwal --wal-segsize a cluster needs a new repository"
    )]
    #[non_exhaustive]
    OtherSegmentSize { expected: u64, actual: u64 },
    /// A segment is missing, and it is not where the archive ends or begins.
    #[error(
        "the archive has a hole: segment {missing} is missing, but {later} follows it; put it \
         back, or recover to a target before it"
    )]
    #[non_exhaustive]
    Hole { missing: WalSegment, later: WalSegment },
}

impl From<WalArchiveError> for Error {
    fn from(error: WalArchiveError) -> Self {
        use WalArchiveError::*;
        let kind = match &error {
            InvalidName(_) | OtherTimeline(_) | OtherSegmentSize { .. } => ErrorKind::Other,
            Unsound { .. } | Hole { .. } => ErrorKind::Corrupt,
            Conflict { .. } => ErrorKind::AlreadyExists,
        };
        Error::new(kind, error)
    }
}
