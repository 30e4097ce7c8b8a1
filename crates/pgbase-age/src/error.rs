//! This crate's errors. They travel inside an [`Error`].

use std::path::PathBuf;

use astreamer::{Error, ErrorKind};

/// A key or an encrypted file cannot be used. Get it with [`Error::downcast_ref`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum AgeError {
    /// A public key is malformed. The text is left out, since it may be a secret key.
    #[error("invalid age recipient: {reason}")]
    #[non_exhaustive]
    InvalidRecipient { reason: &'static str },
    /// A secret key is malformed.
    #[error("invalid age identity: {reason}")]
    #[non_exhaustive]
    InvalidIdentity { reason: &'static str },
    /// A file does not hold secret keys.
    #[error("the identity file {path:?} cannot be used: {reason}")]
    #[non_exhaustive]
    InvalidIdentityFile { path: PathBuf, reason: String },
    /// There are no recipients, too many, or some that do not go together.
    #[error("cannot encrypt: {reason}")]
    #[non_exhaustive]
    UnusableRecipients { reason: String },
    /// A file is encrypted, and there is no secret key at all.
    #[error("{name:?} is encrypted, but no identity was given")]
    #[non_exhaustive]
    NoIdentity { name: String },
    /// None of the secret keys opens a file.
    #[error("could not decrypt {name:?}: wrong key (it was encrypted to none of these identities)")]
    #[non_exhaustive]
    WrongKey { name: String },
    /// A file is not in the binary age format, or needs a passphrase.
    #[error("could not decrypt {name:?}: {reason}")]
    #[non_exhaustive]
    Unsupported { name: String, reason: &'static str },
    /// A file's header is cut or altered.
    #[error("could not decrypt {name:?}: its header is truncated or altered")]
    #[non_exhaustive]
    DamagedHeader { name: String },
    /// A file's contents are cut or altered. All before `offset` was authentic.
    #[error("could not decrypt {name:?}: it is truncated or altered after {offset} bytes of data")]
    #[non_exhaustive]
    Damaged { name: String, offset: u64 },
}

impl From<AgeError> for Error {
    fn from(error: AgeError) -> Self {
        match error {
            AgeError::DamagedHeader { .. } | AgeError::Damaged { .. } => {
                Self::Damaged(error.into())
            }
            AgeError::NoIdentity { .. } | AgeError::WrongKey { .. } => {
                Self::new(ErrorKind::Denied, error)
            }
            AgeError::Unsupported { .. } => Self::new(ErrorKind::Unsupported, error),
            _ => Self::other(error),
        }
    }
}
