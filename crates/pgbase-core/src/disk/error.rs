//! Why a destination is refused for where it lies.

use std::path::PathBuf;

/// A destination is refused for where it lies.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum PlaceError {
    /// One part of a backup would go inside another, and the backup would then not verify.
    #[error("the destination {path:?} is inside {inside:?}, which is another destination")]
    #[non_exhaustive]
    NestedDestination { path: PathBuf, inside: PathBuf },
    /// A destination lies inside another backup, finished or being written.
    #[error("directory {path:?} is inside the backup {backup:?}, which it would spoil")]
    #[non_exhaustive]
    InsideBackup { path: PathBuf, backup: PathBuf },
    /// A directory's path looks like a URL. Only its start is kept, as the rest may be secret.
    #[error(
        "a directory's path begins with {start:?} and looks like a URL; to mean a local \
         directory of that name, put \"./\" in front"
    )]
    #[non_exhaustive]
    Url { start: String },
}

impl From<PlaceError> for astreamer::Error {
    fn from(error: PlaceError) -> Self {
        Self::other(error)
    }
}
