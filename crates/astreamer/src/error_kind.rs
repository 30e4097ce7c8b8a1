//! The kinds of error, for callers that act on a failure without knowing its type.

use std::{fmt, io};

/// What a caller can do about an [`Error`](crate::Error). Its text is its name in snake case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Something that was named does not exist, such as a file, a bucket or a replication slot.
    NotFound,
    /// The destination or the name is taken, and nothing was replaced.
    AlreadyExists,
    /// A password, key, certificate or permission is missing or was refused.
    Denied,
    /// The same operation may succeed later, with nothing changed.
    Transient,
    /// Data is damaged, incomplete or not what it claims to be.
    Corrupt,
    /// This build, system or server cannot do what was asked.
    Unsupported,
    /// A [`CancelToken`](crate::CancelToken) was set.
    Cancelled,
    /// An incremental backup cannot be taken, but a full one can.
    NeedsFullBackup,
    /// Anything else, such as a wrong setting or a full disk. Such an error may gain a kind later.
    Other,
}

impl ErrorKind {
    /// The kind of any error: that of the first [`Error`](crate::Error) or `io::Error` that has
    /// one, among the error and its sources.
    pub fn of(error: &(dyn std::error::Error + 'static)) -> Self {
        if let Some(error) = error.downcast_ref::<crate::Error>() {
            return error.kind();
        }
        let Some(error) = error.downcast_ref::<io::Error>() else {
            return error.source().map_or(Self::Other, Self::of);
        };
        match error.get_ref() {
            Some(inner) if inner.is::<crate::Error>() => Self::of(inner),
            Some(inner) if error.kind() == io::ErrorKind::Other => Self::of(inner),
            _ => error.kind().into(),
        }
    }
}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Io;
        match kind {
            Io::NotFound => Self::NotFound,
            Io::AlreadyExists | Io::DirectoryNotEmpty => Self::AlreadyExists,
            Io::PermissionDenied | Io::ReadOnlyFilesystem => Self::Denied,
            Io::ConnectionAborted
            | Io::ConnectionRefused
            | Io::ConnectionReset
            | Io::HostUnreachable
            | Io::Interrupted
            | Io::NetworkDown
            | Io::NetworkUnreachable
            | Io::NotConnected
            | Io::ResourceBusy
            | Io::StaleNetworkFileHandle
            | Io::TimedOut
            | Io::WouldBlock => Self::Transient,
            Io::InvalidData | Io::UnexpectedEof => Self::Corrupt,
            Io::Unsupported | Io::CrossesDevices => Self::Unsupported,
            _ => Self::Other,
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NotFound => "not_found",
            Self::AlreadyExists => "already_exists",
            Self::Denied => "denied",
            Self::Transient => "transient",
            Self::Corrupt => "corrupt",
            Self::Unsupported => "unsupported",
            Self::Cancelled => "cancelled",
            Self::NeedsFullBackup => "needs_full_backup",
            Self::Other => "other",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[derive(Debug, thiserror::Error)]
    #[error("the tape is in use")]
    struct TapeInUse;

    #[derive(Debug, thiserror::Error)]
    #[error("the job failed")]
    struct JobFailed(#[source] Error);

    #[test]
    fn a_kind_and_its_cause_survive_every_wrapping() {
        let wrappings: [fn(Error) -> Error; 6] = [
            |error| error,
            |error| Error::other(error),
            |error| Error::io("read", error),
            |error| Error::file("read", "tape", error),
            |error| Error::other(io::Error::from(error)),
            |error| Error::io("read", io::Error::other(io::Error::from(error))),
        ];
        for kind in [ErrorKind::Transient, ErrorKind::NotFound, ErrorKind::NeedsFullBackup] {
            for wrap in wrappings {
                let error = wrap(Error::new(kind, TapeInUse));
                assert_eq!(error.kind(), kind, "{error:?}");
                assert!(error.downcast_ref::<TapeInUse>().is_some(), "{error:?}");
                assert!(error.to_string().ends_with("the tape is in use"), "{error}");
            }
        }
    }

    #[test]
    fn a_foreign_error_has_the_kind_of_its_source() {
        assert_eq!(Error::other(TapeInUse).kind(), ErrorKind::Other);
        assert!(Error::other(JobFailed(Error::Cancelled)).is_cancelled());
        let denied = io::Error::new(io::ErrorKind::PermissionDenied, TapeInUse);
        assert_eq!(Error::other(denied).kind(), ErrorKind::Denied);
    }

    #[test]
    fn the_outermost_kind_wins() {
        let missing = Error::file("open", "tape", io::ErrorKind::NotFound);
        assert_eq!(missing.kind(), ErrorKind::NotFound);
        let error = io::Error::from(Error::new(ErrorKind::Corrupt, missing));
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        assert_eq!(ErrorKind::of(&error), ErrorKind::Corrupt);
    }
}
