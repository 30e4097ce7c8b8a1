//! What can go wrong.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use rustix::io::Errno;

use crate::Method;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed copy or probe. It names the files if the call was given paths.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    paths: Option<Box<(PathBuf, PathBuf)>>,
}

/// The cause of an [`Error`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// None of the allowed methods can do it.
    #[error("{method} is not possible: {reason}")]
    #[non_exhaustive]
    Unsupported {
        /// The last method that was tried.
        method: Method,
        /// Why it does not work, in words.
        reason: String,
    },
    /// The source ends before the range does.
    #[error("the source has {end} bytes, but {expected} are needed")]
    #[non_exhaustive]
    ShortSource {
        /// Where the source ends.
        end: u64,
        /// Where the range ends.
        expected: u64,
    },
    /// The request makes no sense, such as copying a file onto itself. Nothing was changed.
    #[error("{0}")]
    Invalid(&'static str),
    /// A system call failed.
    #[error("could not {action}: {cause}")]
    #[non_exhaustive]
    Io {
        /// What was being done. Like every text in an error it is for people, and may change.
        action: &'static str,
        /// The system's error.
        cause: io::Error,
    },
}

impl Error {
    /// The cause.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    pub(crate) fn new(kind: ErrorKind) -> Self {
        Self { kind, paths: None }
    }

    /// Names the source and the destination in the message.
    pub(crate) fn between(mut self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Self {
        self.paths = Some(Box::new((from.as_ref().into(), to.as_ref().into())));
        self
    }

    pub(crate) fn io<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Error::new(ErrorKind::Io { action, cause: cause.into() })
    }

    pub(crate) fn invalid(why: &'static str) -> Self {
        Error::new(ErrorKind::Invalid(why))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((from, to)) = self.paths.as_deref() {
            write!(f, "copying {from:?} to {to:?}: ")?;
        }
        self.kind.fmt(f)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error.kind {
            ErrorKind::Unsupported { .. } => io::ErrorKind::Unsupported,
            ErrorKind::ShortSource { .. } => io::ErrorKind::UnexpectedEof,
            ErrorKind::Invalid(_) => io::ErrorKind::InvalidInput,
            ErrorKind::Io { cause, .. } => cause.kind(),
        };
        Self::new(kind, error)
    }
}

/// Why a method did not do its job, where another still might.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Refusal {
    Kernel(Errno),
    Misaligned { unit: u64 },
    StoppedEarly,
    NeedsPaths,
}

impl Refusal {
    /// Tells "not this way" from a real failure, such as a full or broken disk.
    pub(crate) fn from_errno(errno: Errno, action: &'static str) -> Result<Self> {
        // ZFS says EAGAIN of blocks that it has not written yet. From a clone, EBADF can mean that
        // the file system has none; a descriptor that is really unfit fails the next method too.
        let for_this_file =
            [Errno::INVAL, Errno::PERM, Errno::AGAIN, Errno::MLINK, Errno::BADF, Errno::TXTBSY];
        let refusal = Self::Kernel(errno);
        if refusal.is_lasting() || for_this_file.contains(&errno) {
            Ok(refusal)
        } else {
            Err(Error::io(action)(errno))
        }
    }

    /// Whether other files on the same file systems would fare no better.
    pub(crate) fn is_lasting(self) -> bool {
        let lasting = [Errno::XDEV, Errno::OPNOTSUPP, Errno::NOTSUP, Errno::NOSYS, Errno::NOTTY];
        matches!(self, Self::Kernel(errno) if lasting.contains(&errno))
    }

    pub(crate) fn into_error(self, method: Method) -> Error {
        Error::new(ErrorKind::Unsupported { method, reason: self.to_string() })
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Kernel(Errno::XDEV) => f.write_str("the files are on different file systems"),
            Self::Kernel(Errno::NOSYS) => f.write_str("the operating system does not support it"),
            Self::Kernel(_) if self.is_lasting() => {
                f.write_str("the file system does not support it")
            }
            Self::Kernel(errno) => write!(f, "the file system refused: {}", io::Error::from(errno)),
            Self::Misaligned { unit } => {
                write!(f, "the range is not aligned to the file system's unit of {unit} bytes")
            }
            Self::StoppedEarly => f.write_str("the file system stopped before the end"),
            Self::NeedsPaths => f.write_str("it takes whole files, given by path"),
        }
    }
}
