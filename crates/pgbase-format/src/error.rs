use std::io;

/// The result of this crate's parsers.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why input was refused. It names the format; the caller knows the file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input breaks the format's rules, or a limit of this crate.
    #[error("invalid {what}: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The format or value.
        what: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// The input does not match the checksum that it carries.
    #[error("{what} is damaged: it does not match its own checksum")]
    #[non_exhaustive]
    ChecksumMismatch {
        /// The format.
        what: &'static str,
    },
    /// The input is in a version of its format that this crate does not know.
    #[error("{what} has the unsupported version {version}")]
    #[non_exhaustive]
    UnsupportedVersion {
        /// The format.
        what: &'static str,
        /// The version that the input states.
        version: u64,
    },
    /// The manifest's reader failed.
    #[error("could not read the backup manifest: {0}")]
    Io(io::Error),
}

impl Error {
    /// Says that a `what`, such as "backup label", is malformed, and why.
    pub fn invalid(what: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid { what, reason: reason.into() }
    }
}

/// Quotes input for a message: escaped, and cut if long.
pub(crate) fn quote(text: impl AsRef<[u8]>) -> String {
    let text = text.as_ref();
    let shown = &text[..text.len().min(120)];
    format!("\"{}{}\"", shown.escape_ascii(), if shown.len() < text.len() { "..." } else { "" })
}
