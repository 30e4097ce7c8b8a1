//! The permanent slot that a backup leaves behind.
//!
//! A forgotten slot fills the server's disk, and a client that is killed or cut off cannot drop
//! one. So the backup runs under a temporary slot, and the permanent one takes over at the commit.

use std::time::{Duration, Instant};

use pgbase_core::{BackupInfo, CancelToken, Context, Error, Result, SideEffect};
use pgbase_format::{Lsn, WalSegmentSize};

use super::server::{Server, sqlstate};
use super::slot::DUPLICATE_OBJECT;
use crate::connection::Endpoint;
use crate::{ClientError, Connection, Mode};

const UNDEFINED_OBJECT: &str = "42704";
/// The SQLSTATE for a server whose slots are all in use.
const LIMIT_EXCEEDED: &str = "53400";
/// This limit is long, because a whole backup is lost if the slot cannot be made.
const CREATE_TIMEOUT: Duration = Duration::from_secs(60);
/// This limit is short, because someone may be waiting for a cancelled backup to end.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// The session whose temporary slot holds the WAL until the permanent slot does.
pub(super) struct TemporarySlot {
    pub connection: Connection,
    pub name: String,
}

pub(super) struct NewSlot {
    name: String,
    server: Endpoint,
    context: Context,
    system_identifier: Option<u64>,
    /// The start of the first segment that the backup does not hold whole.
    start: Lsn,
    segment_size: WalSegmentSize,
    temporary: Option<TemporarySlot>,
    /// Whether this backup may have created the slot, and has not succeeded yet.
    is_provisional: bool,
}

impl NewSlot {
    /// Fails if no slot of this name could be created now, so that no backup is taken in vain.
    pub fn check_name(connection: &mut Connection, name: &str) -> Result<()> {
        connection.create_slot(name, true)?;
        connection.drop_slot(name)
    }

    /// The slot `name`, which is to hold WAL from `start` on. Nothing is created yet.
    pub fn new(name: String, temporary: TemporarySlot, info: &BackupInfo, start: Lsn) -> Self {
        Self {
            name,
            server: Endpoint::of(&temporary.connection),
            context: temporary.connection.wire.context().clone(),
            system_identifier: info.system_identifier(),
            start,
            segment_size: info.wal_segment_size(),
            temporary: Some(temporary),
            is_provisional: false,
        }
    }

    /// Fails if the address now leads to another cluster, whose slots must not be touched.
    fn connect(&self, context: &Context, deadline: Instant) -> Result<Server> {
        let connection = self.server.open(Mode::Replication, context, deadline)?;
        Server::of_backup(connection, self.system_identifier)
    }

    /// Waits for the answer in spite of a cancellation. Until the server has answered, a `DROP` could
    /// overtake this command and find no slot.
    fn create(&self, connection: &mut Connection, deadline: Instant) -> Result<()> {
        connection.wire.set_context(self.context.clone().with_cancel_token(&CancelToken::new()));
        connection.wire.set_deadline(Some(deadline.min(Instant::now() + CLEANUP_TIMEOUT)));
        let outcome = connection.create_slot(&self.name, false);
        connection.wire.set_context(self.context.clone());
        connection.wire.set_deadline(Some(deadline));
        outcome
    }

    /// Uses a new connection, because any error in a session drops its temporary slots.
    fn try_to_create(&mut self, deadline: Instant) -> Result<()> {
        let mut server = self.connect(&self.context, deadline)?;
        // A command whose answer is lost may still have been carried out.
        let was_tried = std::mem::replace(&mut self.is_provisional, true);
        if let Err(error) = self.create(&mut server.connection, deadline) {
            match sqlstate(&error) {
                Some(DUPLICATE_OBJECT) if was_tried => {}
                Some(DUPLICATE_OBJECT) => {
                    self.is_provisional = false;
                    return Err(error);
                }
                Some(LIMIT_EXCEEDED) => {
                    self.is_provisional = false;
                    self.remove_temporary();
                    return Err(error);
                }
                _ => return Err(error),
            }
        }
        // A new slot holds WAL only from the latest checkpoint on, which may be after the backup.
        server.move_slot(&self.name, server.segment_start(self.start, self.segment_size))
    }

    fn remove_temporary(&mut self) {
        if let Some(TemporarySlot { mut connection, name }) = self.temporary.take() {
            connection.wire.set_deadline(Some(Instant::now() + CLEANUP_TIMEOUT));
            let _dropped_with_the_session_otherwise = connection.drop_slot(&name);
        }
    }

    fn try_to_drop(&self, context: &Context, deadline: Instant) -> Result<()> {
        match self.connect(context, deadline)?.connection.drop_slot(&self.name) {
            Err(error) if sqlstate(&error) == Some(UNDEFINED_OBJECT) => Ok(()),
            outcome => outcome,
        }
    }
}

impl SideEffect for NewSlot {
    fn apply(&mut self) -> Result<()> {
        let cancel = self.context.cancel_token().clone();
        retry(CREATE_TIMEOUT, &cancel, |deadline| self.try_to_create(deadline))?;
        self.remove_temporary();
        Ok(())
    }

    fn keep(mut self: Box<Self>) {
        self.is_provisional = false;
    }
}

impl Drop for NewSlot {
    fn drop(&mut self) {
        if !self.is_provisional {
            return;
        }
        // The backup's own token may be cancelled.
        let context = Context::new();
        let attempt = |deadline| self.try_to_drop(&context, deadline);
        if let Err(error) = retry(CLEANUP_TIMEOUT, context.cancel_token(), attempt) {
            self.context.warn(format_args!(
                "could not drop the new replication slot {:?}, which holds WAL until it is \
                 dropped: {error}",
                self.name
            ));
        }
    }
}

/// Repeats `attempt`, which is given the deadline, for as long as waiting may help.
fn retry(
    timeout: Duration,
    cancel: &CancelToken,
    mut attempt: impl FnMut(Instant) -> Result<()>,
) -> Result<()> {
    let deadline = Instant::now() + timeout;
    let may_pass = |error: &Error| {
        error.downcast_ref().is_some_and(ClientError::is_transient)
            || sqlstate(error) == Some(LIMIT_EXCEEDED)
    };
    loop {
        match attempt(deadline) {
            Err(error) if may_pass(&error) && Instant::now() + RETRY_PAUSE < deadline => {
                cancel.sleep(RETRY_PAUSE)?;
            }
            outcome => return outcome,
        }
    }
}
