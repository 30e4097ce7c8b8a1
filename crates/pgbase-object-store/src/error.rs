//! This crate's errors. They travel inside [`Error::Other`].

use pgbase_core::Error;

/// A bucket cannot take or give a backup. Get it with [`Error::downcast_ref`].
///
/// What the service does not find is an [`Error::Io`] of the kind `NotFound`, as with any store.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum BucketError {
    /// The URL is malformed. What follows a `?` or precedes an `@` is left out, as it may be secret.
    #[error("invalid storage URL {url:?}: {reason}")]
    #[non_exhaustive]
    InvalidUrl { url: String, reason: String },
    /// A variable or an option cannot be used.
    #[error("the settings for {url} cannot be used: {reason}")]
    #[non_exhaustive]
    InvalidSettings { url: String, reason: String },
    /// The service refused a request, or kept failing for longer than the store's patience.
    #[error("could not {action} {url}: {reason}")]
    #[non_exhaustive]
    Request { action: &'static str, url: String, reason: String },
    /// The prefix already holds something.
    #[error("{url} is not empty (it holds {entry:?}); a backup needs a prefix of its own")]
    #[non_exhaustive]
    NotEmpty { url: String, entry: String },
    /// The prefix lies below that of a finished backup.
    #[error("{url} is inside the backup {backup}, which would no longer verify")]
    #[non_exhaustive]
    InsideBackup { url: String, backup: String },
    /// The prefix holds another run's claim.
    #[error(
        "{url} is claimed by another run ({claim:?}); if that run was killed, remove all objects \
         under this prefix, abort its multipart uploads, and try again"
    )]
    #[non_exhaustive]
    Claimed { url: String, claim: String },
    /// Someone removed this run's claim, so another run may be using the prefix.
    #[error("the claim on {url} was removed while the backup ran")]
    #[non_exhaustive]
    ClaimLost { url: String },
    /// An object is, or is certain to become, larger than its parts can hold.
    #[error(
        "{url} needs at least {bytes} bytes, but one object can hold only {limit} with this \
         service and part size; use compression, tablespaces or larger parts"
    )]
    #[non_exhaustive]
    TooLarge { url: String, bytes: u64, limit: u64 },
    /// The service does not list an object as it was uploaded.
    #[error("{url} was uploaded with {bytes} bytes, but the service does not list it so")]
    #[non_exhaustive]
    NotStored { url: String, bytes: u64 },
    /// An object was replaced while it was being read.
    #[error("{url} changed while it was being read")]
    #[non_exhaustive]
    Changed { url: String },
}

impl From<BucketError> for Error {
    fn from(error: BucketError) -> Self {
        Self::other(error)
    }
}
