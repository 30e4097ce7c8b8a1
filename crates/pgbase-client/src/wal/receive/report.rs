//! What a run tells its caller, as it goes and at the end.

use std::path::{Path, PathBuf};

use astreamer::ErrorKind;
use pgbase_core::Error;
use pgbase_format::Lsn;

use crate::WalPosition;

/// A step in receiving WAL.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WalEvent<'a> {
    /// A stream began: at the start, on a new timeline, or over a new connection.
    #[non_exhaustive]
    Streaming {
        /// Its timeline.
        timeline: u32,
        /// Its first byte.
        start: Lsn,
    },
    /// The sink has taken more WAL, or made more of it durable. This may come for every commit.
    #[non_exhaustive]
    Position {
        /// Just past the last byte that it was given.
        received: WalPosition,
        /// How far it has made this stream durable, if at all. The server is told no more than this.
        durable: Option<WalPosition>,
    },
    /// A segment is whole and synced, and has its final name.
    #[non_exhaustive]
    Segment {
        /// Its file, or what another sink calls it.
        path: &'a Path,
        /// Its timeline.
        timeline: u32,
        /// Just past its last byte.
        end: Lsn,
    },
    /// A timeline's history file was added.
    #[non_exhaustive]
    History {
        /// The file, or what another sink calls it.
        path: &'a Path,
        /// The timeline.
        timeline: u32,
    },
}

/// The directory, or another sink, cannot take this WAL. Get it with [`Error::downcast_ref`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum WalDirectoryError {
    /// Another run is using it.
    #[error("another run is receiving WAL into {path:?}")]
    #[non_exhaustive]
    Locked { path: PathBuf },
    /// It holds the WAL of one cluster, and the server is another.
    #[error(
        "{path:?} is for the WAL of the cluster with system identifier {expected}, \
         but the server is another cluster, {actual}"
    )]
    #[non_exhaustive]
    OtherCluster { path: PathBuf, expected: u64, actual: u64 },
    /// Two servers were promoted to the same timeline, and it holds the other one's.
    #[error("{path:?} differs from the server's history of that timeline; use a new directory")]
    #[non_exhaustive]
    OtherHistory { path: PathBuf },
    /// The server wrote other WAL on the same timeline, as one started from an older backup does.
    #[error(
        "the server's WAL at {lsn} does not continue that in {path:?}: the server has another \
         past, as one started from an older backup does; use a new directory"
    )]
    #[non_exhaustive]
    Diverged { path: PathBuf, lsn: Lsn },
}

impl From<WalDirectoryError> for Error {
    fn from(error: WalDirectoryError) -> Self {
        use WalDirectoryError::*;
        let kind = match &error {
            Locked { .. } => ErrorKind::Transient,
            OtherCluster { .. } | OtherHistory { .. } | Diverged { .. } => ErrorKind::AlreadyExists,
        };
        Self::new(kind, error)
    }
}

/// How far a run of [`ReceiveWal`](crate::ReceiveWal) came.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct WalReport {
    pub(super) end: Option<(u32, Lsn)>,
    pub(super) segments: u64,
}

impl WalReport {
    /// The position up to which WAL is stored, or `None` if that is not known because the run was
    /// stopped before any arrived.
    pub fn end_lsn(&self) -> Option<Lsn> {
        self.end.map(|(_, lsn)| lsn)
    }

    /// The timeline of [`end_lsn`](Self::end_lsn).
    pub fn end_timeline(&self) -> Option<u32> {
        self.end.map(|(timeline, _)| timeline)
    }

    /// How many segments this run finished.
    pub fn segments(&self) -> u64 {
        self.segments
    }
}
