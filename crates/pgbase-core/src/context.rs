//! What an operation shares with its parts: cancellation, and a way to tell the user things.

use std::fmt;
use std::sync::Arc;

use astreamer::CancelToken;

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
    #[doc(hidden)]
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

type Observer = dyn Fn(Event<'_>) + Send + Sync;

/// The cancel token and the observer of one operation. Clones share both.
#[derive(Clone, Default)]
pub struct Context {
    cancel: CancelToken,
    observer: Option<Arc<Observer>>,
}

impl Context {
    /// A context that nobody observes, with a token of its own.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the token with a child of `cancel`, so that a failing operation can stop its own
    /// threads without cancelling others that share `cancel`.
    pub fn with_cancel_token(self, cancel: &CancelToken) -> Self {
        Self { cancel: cancel.child(), ..self }
    }

    /// Sets the function that receives events. It is called from several of the operation's threads
    /// at once, which wait for it. It must not panic or wait for the operation.
    pub fn with_observer(self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// The token that everything which waits must watch.
    pub fn cancel_token(&self) -> &CancelToken {
        &self.cancel
    }

    /// Gives `event` to the observer.
    #[doc(hidden)]
    pub fn emit(&self, event: Event<'_>) {
        if let Some(observer) = &self.observer {
            observer(event);
        }
    }

    /// Gives the observer a [warning](Event::Warning), and blocks as that does.
    pub fn warn(&self, message: impl fmt::Display) {
        self.emit(Event::Warning { message: &message.to_string() });
    }

    /// Gives the observer a [notice](Event::Notice).
    #[doc(hidden)]
    pub fn notice(&self, message: &str) {
        self.emit(Event::Notice { message });
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("cancel", &self.cancel).finish_non_exhaustive()
    }
}
