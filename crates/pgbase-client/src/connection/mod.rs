//! One session with a server.

mod auth;
mod dial;
mod low_water;
mod query;
mod row;
mod transport;
mod wire;

use std::fmt;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use pgbase_core::{Context, Result};
use postgres_protocol::message::frontend;

pub(crate) use query::only_row;
pub use row::Row;
pub(crate) use wire::Reply;

use crate::{ClientError, Config};
use dial::Address;
use wire::Wire;

/// What a connection is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Physical replication commands. The role needs `REPLICATION`.
    Replication,
    /// SQL, in one database.
    Sql,
}

/// A blocking session with a server. Every wait ends soon after the context's token is cancelled,
/// and the server's notices go to the context's observer.
pub struct Connection {
    pub(crate) wire: Wire,
    config: Config,
    address: Address,
    backend_pid: u32,
    major_version: u32,
    /// Whether the server has yet to say that it is ready for a command.
    busy: bool,
}

impl Connection {
    /// Connects and logs in. Fails with a [`ClientError`].
    pub fn open(config: &Config, mode: Mode, context: &Context) -> Result<Self> {
        if let Some(sslmode) =
            config.get("sslmode").filter(|it| !["disable", "allow", "prefer"].contains(&&**it))
        {
            return Err(ClientError::Config(format!("sslmode {sslmode:?} is not supported")).into());
        }
        let mut outcome = Err(ClientError::Config("no host to connect to".into()).into());
        for address in dial::resolve(config, context.cancel_token())? {
            outcome = Self::open_at(config, address, mode, context);
            let unreachable = |error: &pgbase_core::Error| {
                matches!(error.downcast_ref(), Some(ClientError::Connect { .. }))
            };
            if !outcome.as_ref().is_err_and(unreachable) {
                break;
            }
        }
        outcome
    }

    /// Opens another session with the very server that this one reached, even if this one is broken.
    pub fn open_sibling(&self, mode: Mode) -> Result<Self> {
        Self::open_at(&self.config, self.address.clone(), mode, self.wire.context())
    }

    fn open_at(config: &Config, address: Address, mode: Mode, context: &Context) -> Result<Self> {
        let seconds = config.number::<i32>("connect_timeout")?.filter(|seconds| *seconds > 0);
        let deadline = seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds as u64));
        let socket = dial::dial(&address, deadline, context.cancel_token())?;
        let wire = Wire::new(Box::new(socket), context);
        let mut connection = Self {
            wire,
            config: config.clone(),
            address,
            backend_pid: 0,
            major_version: 0,
            busy: true,
        };
        connection.wire.set_deadline(deadline);
        connection.start_up(mode)?;
        connection.wire.set_deadline(None);
        Ok(connection)
    }

    fn start_up(&mut self, mode: Mode) -> Result<()> {
        let config = &self.config;
        let no_user =
            || ClientError::Config("no user was given, and this process's user has no name".into());
        let user = config.get("user").or_else(|| whoami::username().ok()).ok_or_else(no_user)?;
        let parameters = [
            ("user", Some(user.clone())),
            ("database", config.get("dbname")),
            ("replication", (mode == Mode::Replication).then(|| "true".into())),
            ("application_name", config.get("application_name").or(Some("pgbase".into()))),
            ("options", config.get("options")),
        ];
        let parameters =
            parameters.iter().filter_map(|(name, value)| Some((*name, value.as_deref()?)));
        let mut message = BytesMut::new();
        frontend::startup_message(parameters, &mut message)
            .map_err(|cause| ClientError::Config(cause.to_string()))?;
        self.wire.send(&message)?;
        auth::authenticate(&mut self.wire, &user, config.get("password").as_deref())?;

        // A role without REPLICATION is refused only now, after its password was accepted.
        while self.busy {
            match self.wire.reply()? {
                Reply::Other { tag: b'K', ref body } if let Some(pid) = body.first_chunk() => {
                    self.backend_pid = u32::from_be_bytes(*pid);
                }
                Reply::Other { tag: b'Z', .. } => self.busy = false,
                reply => return Err(reply.unexpected("the end of the login")),
            }
        }
        let version = self.wire.parameter("server_version").unwrap_or("");
        let major = version.split(|character: char| !character.is_ascii_digit()).next();
        self.major_version = major.and_then(|major| major.parse().ok()).ok_or_else(|| {
            ClientError::protocol(format_args!("unreadable server version {version:?}"))
        })?;
        Ok(())
    }

    /// The settings for a standby's `primary_conninfo`, not yet quoted for a configuration file.
    pub fn standby_conninfo(&self) -> String {
        let keywords = "user password connect_timeout host hostaddr port options application_name sslmode";
        let pair = |keyword| {
            let value = self.config.get(keyword)?.replace('\\', r"\\").replace('\'', r"\'");
            Some(format!("{keyword}='{value}'"))
        };
        keywords.split(' ').filter_map(pair).collect::<Vec<_>>().join(" ")
    }

    /// The server's major version, such as 18.
    pub fn major_version(&self) -> u32 {
        self.major_version
    }

    /// The process that serves this session.
    pub fn backend_pid(&self) -> u32 {
        self.backend_pid
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.busy {
            self.wire.say_goodbye();
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("address", &self.address)
            .field("backend_pid", &self.backend_pid)
            .finish_non_exhaustive()
    }
}
