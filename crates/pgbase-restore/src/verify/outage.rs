//! Tells a backup that is damaged from one that could not be read.

use std::io::{self, ErrorKind};
use std::path::Path;

use pgbase_core::{Error, Result};
use rustix::io::Errno;

use super::archived_wal::SPOOLING;
use super::verification::Verification;
use super::{Problem, VerifyError};
use crate::ManifestError;
use crate::failure::is_malformed;

/// Gives the reason for a [`Problem`] if `error`, met in reading `path`, shows what the backup
/// holds. Any other failure says nothing of the backup, and is passed on.
pub(super) fn damage(path: &Path, error: Error) -> Result<String> {
    match error {
        _ if is_malformed(&error) || matches!(error, Error::Damaged(_)) => Ok(error.to_string()),
        Error::Io { cause, .. } if leads_nowhere(&cause) => Ok(cause.to_string()),
        Error::Io { .. } if path.metadata().is_ok_and(|found| !found.is_file()) => {
            Ok("it is not a regular file".into())
        }
        Error::Io { action, path: None, cause, .. } => Err(Error::file(action, path, cause)),
        Error::ShortSource { .. } => Err(Error::file("read", path, error)),
        error => Err(error),
    }
}

/// Reports the archive called `name` as damaged, if that is what `error` shows.
pub(super) fn report_archive(verification: &Verification, name: &str, error: Error) -> Result<()> {
    let reason = damage(&verification.backup.stored().name().join(name), error)?;
    verification.report(Problem::Archive { path: name.into(), reason })
}

/// As [`damage`], for a failure to find or list `path`, which the problem calls `name`.
pub(super) fn dead_end(path: &Path, name: &Path, cause: io::Error) -> Result<Problem> {
    if !leads_nowhere(&cause) {
        return Err(Error::file("read", path, cause));
    }
    Ok(Problem::Unreadable { path: name.into(), reason: cause.to_string() })
}

/// Whether the storage answered that there is no such thing.
fn leads_nowhere(cause: &io::Error) -> bool {
    [ErrorKind::NotFound, ErrorKind::NotADirectory, Errno::LOOP.kind()].contains(&cause.kind())
}

/// Says that `backup` could not be read, unless `error` is a finding or has another cause. The
/// error's kind is kept, and a store's own error is still there for [`Error::downcast_ref`].
pub(super) fn explain(backup: &Path, error: Error) -> Error {
    let cause = match error {
        Error::Io { action, .. } if action != SPOOLING && !error.is_cancelled() => error.into(),
        Error::Other(inner) if !inner.is::<VerifyError>() && !inner.is::<ManifestError>() => {
            io::Error::other(inner)
        }
        Error::Classified { cause: ref inner, .. }
            if !inner.is::<VerifyError>() && !inner.is::<ManifestError>() =>
        {
            error.into()
        }
        error => return error,
    };
    Error::file("read the backup", backup, cause)
}
