//! Streams the WAL of one backup while its data is sent.

use std::fmt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use pgbase_core::{Archive, BackupEnd, BackupInfo, Context, Error, Intake, Result};

use super::archive_sink::ArchiveSink;
use super::new_slot::{NewSlot, TemporarySlot};
use super::server::Server;
use super::stream::{
    Backoff, End, Position, Queue, Retries, Retry, Stopped, Stream, StreamOwner, StreamState,
};
use super::{BackupSlot, WalStreaming, threads};
use crate::connection::Endpoint;
use crate::{Connection, Mode};

const QUEUE_BYTES: usize = 2 << 20;
/// How long the server has to end the stream. All WAL has arrived by then, so it may be left.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

type ConnectionCheck = Box<dyn Fn(&Connection) -> Result<()> + Send + Sync>;

/// A connection and a slot that hold a server's WAL for one backup. A [`Source`](pgbase_core::Source)
/// that gets its data in another way can use it for its WAL.
pub struct BackupWal {
    connection: Connection,
    streaming: WalStreaming,
    /// The slot that is streamed through.
    slot: Option<String>,
    check: ConnectionCheck,
}

impl BackupWal {
    /// Connects to the server that `peer` reached, and sets up the slot. Call this before the
    /// backup's checkpoint. Blocks, and fails with a [`ClientError`](crate::ClientError).
    pub(crate) fn reserve(peer: &Connection, streaming: &WalStreaming) -> Result<Self> {
        let mut connection = peer.open_sibling(Mode::Replication)?;
        if let BackupSlot::Create(name) = &streaming.slot {
            NewSlot::check_name(&mut connection, name)?;
        }
        let slot = prepare_slot(&mut connection, &streaming.slot)?;
        Ok(Self { connection, streaming: streaming.clone(), slot, check: Box::new(|_| Ok(())) })
    }

    /// Puts the stream's connection to `check` now, and later each one that replaces it. An error
    /// of `check` fails the backup.
    pub fn check_connections(
        &mut self,
        check: impl Fn(&Connection) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        self.check = Box::new(check);
        (self.check)(&self.connection)
    }

    /// The slot's name, if it outlasts the backup.
    pub(crate) fn permanent_slot(&self) -> Option<&str> {
        match &self.streaming.slot {
            BackupSlot::Existing(name) | BackupSlot::Create(name) => Some(name),
            BackupSlot::Temporary | BackupSlot::None => None,
        }
    }

    /// Runs `send_data` on this thread while two others give `intake` the WAL archive, from the
    /// backup's start to the end that `send_data` returns. Blocks until all three are done.
    ///
    /// A lost connection is opened again. When any of the three fails, the others are cancelled
    /// through `intake`'s token, and that failure is returned.
    pub fn stream_beside(
        self,
        info: &BackupInfo,
        intake: &Intake<'_>,
        send_data: impl FnOnce() -> Result<BackupEnd>,
    ) -> Result<BackupEnd> {
        let Self { connection, streaming, slot, check } = self;
        let (context, size) = (intake.context(), info.wal_segment_size());
        let (cancel, stall_timeout) = (context.cancel_token(), connection.stall_timeout());
        let start = Position::segment_start(info.start_timeline(), info.start_lsn(), size);
        let members = intake.members(Archive::Wal)?;
        let sink = ArchiveSink::new(members, cancel, info, start, slot.is_some());
        let (queue, end) = (Queue::new(QUEUE_BYTES), OnceLock::new());
        let (endpoint, kind) = (Endpoint::of(&connection), &streaming.slot);
        let mut owner = BackupStream { endpoint, context, info, kind, slot, check, end: &end };

        let mut temporary = None;
        let receive = || {
            let first = Server::of_backup(connection, info.system_identifier());
            let interval = streaming.status_interval;
            let mut stream = Stream {
                state: StreamState::new(start, size, interval, stall_timeout, Instant::now()),
                retries: &mut Retries::new(Backoff::for_backup(stall_timeout)),
                queue: &queue,
                owner: &mut owner,
            };
            let Stopped { server: Server { mut connection, .. }, obstacle } = stream.run(first)?;
            obstacle.map_or(Ok(()), Err)?;
            // Waiting for the server means that the slot is free, or gone, when the backup returns.
            connection.wire.set_deadline(Some(Instant::now() + CLOSE_TIMEOUT));
            let is_closed = stream.close(&mut connection).is_ok();
            match (kind, owner.slot.take()) {
                (BackupSlot::Create(_), Some(name)) => {
                    temporary = Some(TemporarySlot { connection, name });
                }
                (BackupSlot::Temporary, Some(name)) if is_closed => {
                    let _dropped_with_the_session_otherwise = connection.drop_slot(&name);
                }
                _ => {}
            }
            Ok(())
        };
        let stream_wal = || queue.with_sink(sink, cancel, receive);
        let sent = threads::join("pgbase-wal", cancel, stream_wal, || {
            let sent = send_data()?;
            end.get_or_init(|| Position { timeline: sent.end_timeline(), lsn: sent.end_lsn() });
            Ok(sent)
        })?;
        if let (BackupSlot::Create(name), Some(temporary)) = (streaming.slot, temporary) {
            let stored = queue.progress().flushed.unwrap_or(start);
            intake.tie_to_commit(NewSlot::new(name, temporary, info, stored.lsn));
        }
        Ok(sent)
    }
}

impl fmt::Debug for BackupWal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BackupWal")
            .field("connection", &self.connection)
            .field("streaming", &self.streaming)
            .field("slot", &self.slot)
            .finish_non_exhaustive()
    }
}

/// Returns the name of the slot to stream through, after creating it if it is a temporary one.
fn prepare_slot(connection: &mut Connection, kind: &BackupSlot) -> Result<Option<String>> {
    match kind {
        BackupSlot::Temporary | BackupSlot::Create(_) => {
            let name = format!("pgbase_{}", connection.backend_pid());
            connection.create_slot(&name, true)?;
            Ok(Some(name))
        }
        BackupSlot::Existing(name) => Ok(Some(name.clone())),
        BackupSlot::None => Ok(None),
    }
}

/// A backup's side of its stream, which stays with one server.
struct BackupStream<'a> {
    endpoint: Endpoint,
    context: &'a Context,
    info: &'a BackupInfo,
    kind: &'a BackupSlot,
    slot: Option<String>,
    check: ConnectionCheck,
    /// Set once the backup's data is sent.
    end: &'a OnceLock<Position>,
}

impl StreamOwner for BackupStream<'_> {
    fn slot(&self) -> Option<&str> {
        self.slot.as_deref()
    }

    fn end(&self) -> End {
        self.end.get().map_or(End::Unknown, |end| End::At(*end))
    }

    fn reconnect(&mut self, cause: &Error, retry: Retry, _: Position) -> Result<Server> {
        // If the whole server is gone, the data connection ends the backup within this pause.
        self.context.cancel_token().sleep(retry.pause)?;
        if retry.is_first_of_outage {
            self.context.warn(format_args!("reconnecting the WAL stream: {cause}"));
        }
        let mut connection =
            self.endpoint.open_without_deadline(Mode::Replication, self.context)?;
        (self.check)(&connection)?;
        self.slot = prepare_slot(&mut connection, self.kind)?;
        Server::of_backup(connection, self.info.system_identifier())
    }
}
