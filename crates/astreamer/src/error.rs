//! The one error type that travels along a chain.

use std::io;
use std::path::PathBuf;

/// The result of every call on a sink.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a chain failed. The message includes the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused something.
    #[error("could not {action}{}: {cause}", quoted(path))]
    #[non_exhaustive]
    Io {
        /// What was tried, such as "write".
        action: &'static str,
        /// The file, if it has a name.
        path: Option<PathBuf>,
        /// What the system said.
        cause: io::Error,
    },
    /// The file given to [`data_from`](crate::MemberSink::data_from) ends before the range does.
    #[error("the source file ends at byte {end}, but {expected} bytes were expected")]
    ShortSource {
        /// Where the file ends.
        end: u64,
        /// Where the range ends.
        expected: u64,
    },
    /// A [`CancelToken`](crate::CancelToken) was set.
    #[error("cancelled")]
    Cancelled,
    /// An error of a stage from another crate. See [`Error::downcast_ref`].
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

fn quoted(path: &Option<PathBuf>) -> String {
    path.as_ref().map(|path| format!(" {path:?}")).unwrap_or_default()
}

impl Error {
    /// Wraps a stage's own error, or a message.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    /// A failed system call on something that has no name. Reads as "could not `action`".
    pub fn io(action: &'static str, cause: impl Into<io::Error>) -> Self {
        Self::Io { action, path: None, cause: cause.into() }
    }

    /// A failed system call on a file. Reads as "could not `action` `path`".
    pub fn file(
        action: &'static str,
        path: impl Into<PathBuf>,
        cause: impl Into<io::Error>,
    ) -> Self {
        Self::Io { action, path: Some(path.into()), cause: cause.into() }
    }

    /// Gets back the error that a stage gave to [`Error::other`].
    pub fn downcast_ref<T: std::error::Error + 'static>(&self) -> Option<&T> {
        match self {
            Self::Other(error) => error.downcast_ref(),
            _ => None,
        }
    }
}
