//! What an operation tells its observer.

use std::fmt;

use crate::{Archive, BackupEnd, BackupInfo};

/// Something that happened during an operation.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The operation entered a new phase.
    Phase(Phase),
    /// The checkpoint is over and the source has described the backup.
    Started(&'a BackupInfo),
    /// An archive began.
    Archive(Archive),
    /// More data was handled. Comes at most ten times a second, and once more at the end.
    Progress(Progress),
    /// The source has sent everything. The backup is not yet checked or durable.
    Received(&'a BackupEnd),
    /// A message from the server, with its severity in front.
    #[non_exhaustive]
    Notice {
        /// The text.
        message: &'a str,
    },
    /// Something that the user should know, but that does not fail the operation.
    #[non_exhaustive]
    Warning {
        /// The text.
        message: &'a str,
    },
}

/// A step of an operation. Each operation has its own, in an order that its `observer` method lists.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Connecting, and waiting for the checkpoint.
    Checkpoint,
    /// Moving data.
    Transfer,
    /// Comparing what arrived with the manifest.
    Check,
    /// Making the output durable and giving it its final names.
    Commit,
}

/// Writes `checkpoint`, `transfer`, `check` or `commit`.
impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Checkpoint => "checkpoint",
            Self::Transfer => "transfer",
            Self::Check => "check",
            Self::Commit => "commit",
        })
    }
}

/// How far an operation has come. The default is not at all, which can start off a channel to a
/// display.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    bytes: u64,
    estimated_bytes: Option<u64>,
    files: u64,
}

impl Progress {
    /// Describes a state of progress. An estimate that was passed is raised to `bytes`.
    pub fn new(bytes: u64, estimated_bytes: Option<u64>, files: u64) -> Self {
        Self { bytes, estimated_bytes: estimated_bytes.map(|total| total.max(bytes)), files }
    }

    /// The bytes handled so far, before compression and without streamed WAL.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The expected total, if there is an estimate. Never less than [`bytes`](Self::bytes).
    pub fn estimated_bytes(&self) -> Option<u64> {
        self.estimated_bytes
    }

    /// The regular files handled so far.
    pub fn files(&self) -> u64 {
        self.files
    }
}
