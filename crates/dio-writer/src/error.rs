//! The crate's one error type.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

/// The result of everything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed, on which file, and why.
///
/// Writes finish in the background, so the file named may not be the one whose call returned the
/// error. Converting to [`io::Error`] keeps the kind and the message, and `downcast` gets this
/// error back.
#[derive(Debug, Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Arc<Repr>);

#[derive(Debug, thiserror::Error)]
enum Repr {
    #[error("could not {action} {path:?}: {cause}")]
    File { action: Action, path: PathBuf, cause: io::Error },
    #[error("could not {what}: {cause}")]
    Setup { what: &'static str, cause: io::Error },
    #[error("{0}")]
    Setting(String),
    #[error("writing was cancelled")]
    Cancelled,
}

/// What was being done to a file.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Action {
    Create,
    Prepare,
    Direct,
    Write,
    Resize,
    Sync,
    SyncFileSystem,
    Close,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Create => "create",
            Self::Prepare => "start writing",
            Self::Direct => "use direct I/O, as the forced engine must, for",
            Self::Write => "write",
            Self::Resize => "set the length of",
            Self::Sync => "sync",
            Self::SyncFileSystem => "sync the file system of",
            Self::Close => "close",
        })
    }
}

impl Error {
    pub(crate) fn file(action: Action, path: &Path, cause: impl Into<io::Error>) -> Self {
        Self(Arc::new(Repr::File { action, path: path.to_owned(), cause: cause.into() }))
    }

    pub(crate) fn setup(what: &'static str, cause: io::Error) -> Self {
        Self(Arc::new(Repr::Setup { what, cause }))
    }

    pub(crate) fn setting(message: String) -> Self {
        Self(Arc::new(Repr::Setting(message)))
    }

    pub(crate) fn cancelled() -> Self {
        Self(Arc::new(Repr::Cancelled))
    }

    /// The file concerned; `None` for a bad setting, a failure to start, or cancellation.
    pub fn path(&self) -> Option<&Path> {
        match &*self.0 {
            Repr::File { path, .. } => Some(path),
            _ => None,
        }
    }

    /// The kind of the cause, such as [`io::ErrorKind::StorageFull`].
    ///
    /// Cancellation is [`io::ErrorKind::Other`], since `write_all` would retry `Interrupted`
    /// forever; see [`is_cancelled`](Self::is_cancelled).
    pub fn kind(&self) -> io::ErrorKind {
        match &*self.0 {
            Repr::File { cause, .. } | Repr::Setup { cause, .. } => cause.kind(),
            Repr::Setting(_) => io::ErrorKind::InvalidInput,
            Repr::Cancelled => io::ErrorKind::Other,
        }
    }

    /// Whether a wait was given up because of [`Builder::cancel_when`](crate::Builder::cancel_when).
    pub fn is_cancelled(&self) -> bool {
        matches!(*self.0, Repr::Cancelled)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}
