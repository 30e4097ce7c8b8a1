use std::io;

/// The result of this crate's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a message could not be read or written.
///
/// Only [`Error::Io`] can be retried. After any other error from a decoder the stream has lost its meaning.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A read failed. Nothing that had been received is lost.
    #[error("could not read from the connection: {0}")]
    Io(io::Error),
    /// The input ended.
    #[error("the connection was closed{}", if *mid_message { " in the middle of a message" } else { "" })]
    #[non_exhaustive]
    Eof {
        /// Whether a part of a message had arrived.
        mid_message: bool,
    },
    /// A message's length field is negative, or too small to count itself.
    #[error("message '{}' has the invalid length {length}", tag.escape_ascii())]
    #[non_exhaustive]
    InvalidLength {
        /// The message's type byte.
        tag: u8,
        /// The length field as received.
        length: i32,
    },
    /// A message that must be held whole is over the limit.
    #[error("message '{}' of {size} bytes is over the limit of {limit} bytes", tag.escape_ascii())]
    #[non_exhaustive]
    TooLarge {
        /// The message's type byte.
        tag: u8,
        /// The size of its body, as far as is known.
        size: usize,
        /// The largest body allowed.
        limit: usize,
    },
    /// A message's body does not have the layout of its type.
    #[error("malformed {message} message: {reason}")]
    #[non_exhaustive]
    Malformed {
        /// The kind of message.
        message: &'static str,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// A CopyData message starts with a type byte that its stream does not define.
    #[error("unknown message type '{}' in the {stream} stream", tag.escape_ascii())]
    #[non_exhaustive]
    UnknownType {
        /// The kind of stream.
        stream: &'static str,
        /// The type byte.
        tag: u8,
    },
}

impl Error {
    /// Whether a read only timed out or would have blocked, so that the call can be repeated.
    ///
    /// `ETIMEDOUT` on Unix is not that: it means that TCP has given the connection up.
    pub fn is_timeout(&self) -> bool {
        let Self::Io(error) = self else { return false };
        match error.kind() {
            io::ErrorKind::TimedOut => !cfg!(unix) || error.raw_os_error().is_none(),
            kind => kind == io::ErrorKind::WouldBlock,
        }
    }

    /// Whether the input ended.
    pub fn is_eof(&self) -> bool {
        matches!(self, Self::Eof { .. })
    }

    pub(crate) fn malformed(message: &'static str, reason: &'static str) -> Self {
        Self::Malformed { message, reason }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            Error::Eof { .. } => Self::new(io::ErrorKind::UnexpectedEof, error),
            _ => Self::new(io::ErrorKind::InvalidData, error),
        }
    }
}
