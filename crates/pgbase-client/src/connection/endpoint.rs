//! The server that a session reached, for further sessions beside that session or after it.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use pgbase_core::{Context, Result};

use super::dial::Address;
use super::login::Login;
use super::{Connection, Mode};
use crate::config::Settings;

pub(crate) struct Endpoint {
    settings: Arc<Settings>,
    address: Address,
}

impl Endpoint {
    pub fn of(connection: &Connection) -> Self {
        Self { settings: Arc::clone(&connection.settings), address: connection.address.clone() }
    }

    /// Logs in without asking for a password. Every wait of the session ends at `deadline`.
    pub fn open(&self, mode: Mode, context: &Context, deadline: Instant) -> Result<Connection> {
        let Self { settings, address } = self;
        // A role for replication seldom has a database of its own name.
        let lacks_database = mode == Mode::Sql && settings.values.bytes("dbname").is_none();
        let database = if lacks_database { b"postgres" } else { settings.database(mode) };
        Login { settings, address, mode, context }.run_until(database, Some(deadline))
    }

    /// Logs in without asking for a password, for a session that only the stall timeout limits.
    pub fn open_without_deadline(&self, mode: Mode, context: &Context) -> Result<Connection> {
        let Self { settings, address } = self;
        let mut connection = Login { settings, address, mode, context }.run()?;
        connection.wire.set_deadline(None);
        Ok(connection)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("address", &self.address).finish_non_exhaustive()
    }
}

/// Opens sessions at the very address that one [`Connection`] reached, with its context. It asks for
/// no password, and uses one that was typed for that connection.
#[derive(Debug)]
pub struct Siblings {
    endpoint: Endpoint,
    context: Context,
}

impl Siblings {
    pub(super) fn of(connection: &Connection) -> Self {
        Self { endpoint: Endpoint::of(connection), context: connection.wire.context().clone() }
    }

    /// Logs in. Blocks, and fails with a [`ClientError`](crate::ClientError).
    pub fn open(&self, mode: Mode) -> Result<Connection> {
        self.endpoint.open_without_deadline(mode, &self.context)
    }
}
