//! Permanent replication slots.

use pgbase_core::{CancelToken, Context, Event, Result};

use super::follow::Position;
use crate::replication::quote_slot;
use crate::{ClientError, Config, Connection, Mode};

const DUPLICATE_OBJECT: &str = "42710";

/// A physical replication slot on a server. Each action connects, blocks, and fails with a
/// [`ClientError`].
#[derive(Debug, Clone)]
pub struct ReplicationSlot {
    config: Config,
    name: String,
    context: Context,
}

impl ReplicationSlot {
    /// Names a slot. Nothing is opened yet.
    pub fn new(config: Config, name: impl Into<String>) -> Self {
        Self { config, name: name.into(), context: Context::new() }
    }

    /// Sets the function that receives notices and warnings.
    pub fn observer(self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { context: self.context.with_observer(observer), ..self }
    }

    /// Makes `cancel` stop an action.
    pub fn cancel_token(self, cancel: &CancelToken) -> Self {
        Self { context: self.context.with_cancel_token(cancel), ..self }
    }

    /// Creates the slot, and fails if it exists. It holds WAL only from its first use on.
    pub fn create(&self) -> Result<()> {
        let command = format!("CREATE_REPLICATION_SLOT {} PHYSICAL", quote_slot(&self.name)?);
        self.connect()?.query(command).map(drop)
    }

    /// Creates the slot unless it exists, and says whether it did. Blocks, and fails if the server
    /// cannot be reached or refuses.
    pub fn create_if_absent(&self) -> Result<bool> {
        self.create().map(|()| true).or_else(|error| match error.downcast_ref() {
            Some(ClientError::Server(refusal)) if refusal.code() == DUPLICATE_OBJECT => Ok(false),
            _ => Err(error),
        })
    }

    /// Drops the slot, and fails if it is absent or in use.
    pub fn remove(&self) -> Result<()> {
        self.connect()?.drop_slot(&self.name)
    }

    fn connect(&self) -> Result<Connection> {
        Connection::open(&self.config, Mode::Replication, &self.context)
    }
}

/// The oldest WAL that a slot holds, unless it holds none or the server is too old to say.
pub(super) fn position(connection: &mut Connection, name: &str) -> Result<Option<Position>> {
    if connection.major_version() < 15 {
        return Ok(None);
    }
    let row = connection.query_one(format!("READ_REPLICATION_SLOT {}", quote_slot(name)?))?;
    if row.bytes(0).is_none() {
        return Err(ClientError::refused(format_args!("replication slot {name:?} does not exist")));
    }
    Ok(row.optional(2)?.zip(row.optional(1)?).map(|(timeline, lsn)| Position { timeline, lsn }))
}
