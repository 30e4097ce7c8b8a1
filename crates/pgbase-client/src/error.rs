//! The client's own errors. They travel inside [`Error::Other`].

use std::{fmt, io};

use pgbase_core::Error;
use pgwire_copy::Fields;

/// Why talking to a server failed. Get it with [`Error::downcast_ref`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// The connection settings are malformed, or ask for what this client cannot do.
    #[error("invalid connection settings: {0}")]
    Config(String),
    /// The server could not be reached.
    #[error("could not connect to {address}: {cause}")]
    #[non_exhaustive]
    Connect {
        /// The host and port, or the socket.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
    /// The server wants a password and there is none.
    #[error("the server asks for a password for user {user:?}, but none was supplied")]
    #[non_exhaustive]
    PasswordRequired {
        /// The role that tried to log in.
        user: String,
    },
    /// The login could not be carried through on this side.
    #[error("authentication failed: {0}")]
    Authentication(String),
    /// The server refused a login or a command.
    #[error("{0}")]
    Server(ServerError),
    /// The connection broke, or the server closed it.
    #[error("the connection to the server was lost: {0}")]
    ConnectionLost(io::Error),
    /// The server sent what the protocol does not allow.
    #[error("protocol violation by the server: {0}")]
    Protocol(String),
    /// What was asked for cannot be done, at all or with this server. The message says what to do.
    #[error("{0}")]
    Refused(String),
}

impl ClientError {
    pub(crate) fn protocol(problem: impl fmt::Display) -> Error {
        Self::Protocol(problem.to_string()).into()
    }

    pub(crate) fn refused(reason: impl fmt::Display) -> Error {
        Self::Refused(reason.to_string()).into()
    }

    /// Whether a new connection might succeed where this one failed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Connect { .. } | Self::ConnectionLost(_) => true,
            // Shutdown, restart or idle timeout; no free connection; a slot that our former session still holds.
            Self::Server(error) => {
                matches!(error.code(), "57P01" | "57P02" | "57P03" | "57P05" | "53300" | "55006")
            }
            _ => false,
        }
    }
}

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        Self::other(error)
    }
}

pub(crate) fn from_wire(error: pgwire_copy::Error) -> Error {
    match error {
        pgwire_copy::Error::Io(_) | pgwire_copy::Error::Eof { .. } => {
            ClientError::ConnectionLost(error.into()).into()
        }
        error => ClientError::protocol(error),
    }
}

/// An error that the server reported. Its text shows the severity, message, detail and hint.
#[derive(Debug, Clone)]
pub struct ServerError {
    code: String,
    message: String,
    text: String,
}

impl ServerError {
    pub(crate) fn new(fields: &Fields<'_>) -> Self {
        let string = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self {
            code: string(fields.code()),
            message: string(fields.message()),
            text: fields.to_string(),
        }
    }

    /// The SQLSTATE, such as `28P01`.
    pub fn code(&self) -> &str {
        &self.code
    }

    /// The primary message.
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
