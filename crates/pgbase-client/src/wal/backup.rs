//! Streams the WAL of one backup while its data is sent.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::thread;
use std::time::{Duration, Instant};

use pgbase_core::{Archive, BackupEnd, BackupInfo, CancelToken, Context, Error, Intake, Result};
use pgbase_format::Lsn;

use super::finish_line::FinishLine;
use super::follow::{Consumer, Follower, Item, Position};
use super::new_slot::{NewSlot, TemporarySlot};
use super::segments::Segments;
use super::{BackupSlot, WalStreaming};
use crate::connection::is_timeout;
use crate::{ClientError, Connection, Mode};

/// Each item is at most one receive buffer, so the queue holds 4 MiB or less.
const QUEUE_LENGTH: usize = 8;
/// How long a broken connection is tried again: one and a half stall timeouts, or without one this
/// long. It outlasts the default `wal_sender_timeout`, for which a server may keep a slot for a
/// connection that is gone.
const RECONNECT_FOR: Duration = Duration::from_secs(90);
/// A connection that lasts this long has ended an outage, even if no WAL came over it.
const RECOVERED_AFTER: Duration = Duration::from_secs(5);
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
/// All WAL is in hand by then, so a server that does not answer is simply left.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection and a slot that hold a server's WAL for one backup. A [`Source`](pgbase_core::Source)
/// that gets its data in another way can use it for its WAL.
#[derive(Debug)]
pub struct BackupWal {
    connection: Connection,
    streaming: WalStreaming,
    /// The slot that is streamed through.
    slot: Option<String>,
}

impl BackupWal {
    /// Connects to the server that `peer` reached, and sets up the slot. Call this before the
    /// backup's checkpoint. Blocks, and fails with a [`ClientError`].
    pub(crate) fn reserve(peer: &Connection, streaming: &WalStreaming) -> Result<Self> {
        let connection = peer.open_sibling(Mode::Replication)?;
        let mut wal = Self { connection, streaming: streaming.clone(), slot: None };
        match &streaming.slot {
            BackupSlot::Temporary => wal.create_temporary_slot()?,
            BackupSlot::Existing(name) => wal.slot = Some(name.clone()),
            BackupSlot::Create(name) => {
                NewSlot::check_name(&mut wal.connection, name)?;
                wal.create_temporary_slot()?;
            }
            BackupSlot::None => {}
        }
        Ok(wal)
    }

    /// The slot's name, if it outlasts the backup.
    pub(crate) fn permanent_slot(&self) -> Option<&str> {
        match &self.streaming.slot {
            BackupSlot::Existing(name) | BackupSlot::Create(name) => Some(name),
            BackupSlot::Temporary | BackupSlot::None => None,
        }
    }

    fn has_temporary_slot(&self) -> bool {
        matches!(self.streaming.slot, BackupSlot::Temporary | BackupSlot::Create(_))
    }

    fn create_temporary_slot(&mut self) -> Result<()> {
        let name = format!("pgbase_{}", self.connection.backend_pid());
        self.connection.create_slot(&name, true)?;
        self.slot = Some(name);
        Ok(())
    }

    /// Runs `send_data` on this thread while two others give `intake` the WAL archive, from the
    /// backup's start to the end that `send_data` returns. Blocks until all three are done.
    ///
    /// A lost connection is opened again. When any of the three fails, the others are cancelled
    /// through `intake`'s token, and that failure is returned.
    pub fn stream_beside(
        mut self,
        info: &BackupInfo,
        intake: &Intake<'_>,
        send_data: impl FnOnce() -> Result<BackupEnd>,
    ) -> Result<BackupEnd> {
        let cancel = intake.context().cancel_token();
        let start = Position::segment_start(
            info.start_timeline(),
            info.start_lsn(),
            info.wal_segment_size(),
        );
        let end = FinishLine::new(self.connection.stall_timeout());
        let stored = AtomicU64::new(start.lsn.0);
        let (sender, receiver) = mpsc::sync_channel(QUEUE_LENGTH);
        let queue = Queue { sender, end: &end, stored: self.slot.is_some().then_some(&stored) };
        let follower =
            Follower::new(queue, start, info.wal_segment_size(), self.streaming.status_interval);
        let segments = Segments::new(intake.members(Archive::Wal)?, info);

        let sent = thread::scope(|scope| {
            let spawn = |name: &str, work: Box<dyn FnOnce() -> Result<()> + Send>| {
                let spawned = thread::Builder::new()
                    .name(name.into())
                    .spawn_scoped(scope, || or_cancel(cancel, work));
                or_cancel(cancel, || spawned.map_err(|cause| Error::io("start a thread", cause)))
            };
            let storing =
                spawn("pgbase-wal-sink", Box::new(|| store(receiver, segments, &stored, cancel)))?;
            let receiving = spawn(
                "pgbase-wal",
                Box::new(|| self.receive(follower, &end, info, intake.context())),
            )?;
            let sent = or_cancel(cancel, send_data).inspect(|sent| {
                end.set(Position { timeline: sent.end_timeline(), lsn: sent.end_lsn() });
            });
            let outcomes = [receiving, storing]
                .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
            outcomes.into_iter().fold(sent, |sent, outcome| match (sent, outcome) {
                (Ok(_) | Err(Error::Cancelled), Err(cause)) => Err(cause),
                (sent, _) => sent,
            })
        })?;
        if let (BackupSlot::Create(permanent), Some(name)) = (self.streaming.slot, self.slot) {
            let temporary = TemporarySlot { connection: self.connection, name };
            let start = Lsn(stored.into_inner());
            intake.tie_to_commit(NewSlot::new(permanent, temporary, info, start));
        }
        Ok(sent)
    }

    fn receive(
        &mut self,
        mut follower: Follower<Queue<'_>>,
        end: &FinishLine,
        info: &BackupInfo,
        context: &Context,
    ) -> Result<()> {
        let stall_timeout = self.connection.stall_timeout();
        let patience = stall_timeout.map_or(RECONNECT_FOR, |it| it.saturating_add(it / 2));
        let mut outage: Option<(Position, Instant)> = None;
        let mut connected = Ok(());
        let mut connected_at = Instant::now();
        while let Err(error) = connected.and_then(|()| self.follow(&mut follower, end, info)) {
            let transient = error.downcast_ref().is_some_and(ClientError::is_transient);
            // The time that a stall took to show is no sign of health.
            let stalled =
                if is_timeout(&error) { self.connection.wire.silent_for() } else { Duration::ZERO };
            let recovered = connected_at.elapsed().saturating_sub(stalled) >= RECOVERED_AFTER;
            outage.take_if(|(position, _)| recovered || *position != follower.position());
            if !transient || outage.is_some_and(|(_, since)| since.elapsed() > patience) {
                return Err(error);
            }
            // If the whole server is gone, the data connection ends the backup within this pause.
            context.cancel_token().sleep(RECONNECT_PAUSE)?;
            outage.get_or_insert_with(|| {
                context.warn(format_args!("reconnecting the WAL stream: {error}"));
                (follower.position(), Instant::now())
            });
            connected = self.reconnect();
            connected_at = Instant::now();
        }
        // Waiting for the server means that the slot is free, or gone, when the backup returns.
        self.connection.wire.set_deadline(Some(Instant::now() + GOODBYE_TIMEOUT));
        if follower.stop(&mut self.connection).is_ok()
            && let (BackupSlot::Temporary, Some(name)) = (&self.streaming.slot, &self.slot)
        {
            let _dropped_with_the_session_otherwise = self.connection.drop_slot(name);
        }
        Ok(())
    }

    fn follow(
        &mut self,
        follower: &mut Follower<Queue<'_>>,
        end: &FinishLine,
        info: &BackupInfo,
    ) -> Result<()> {
        loop {
            let doubted = end.in_doubt();
            let server = self.connection.query_one("IDENTIFY_SYSTEM")?;
            let found: u64 = server.get(0)?;
            if info.system_identifier().is_some_and(|expected| expected != found) {
                return Err(ClientError::refused(
                    "the WAL connection reached another cluster than the backup's",
                ));
            }
            if let Some(doubted) = doubted {
                end.confirm(doubted, Position { timeline: server.get(1)?, lsn: server.get(2)? })?;
            }
            follower.follow(&mut self.connection, self.slot.as_deref())?;
            if end.is_reached_at(follower.position()) {
                return Ok(());
            }
            follower.stop(&mut self.connection)?;
        }
    }

    fn reconnect(&mut self) -> Result<()> {
        self.connection = self.connection.open_sibling(Mode::Replication)?;
        if self.has_temporary_slot() { self.create_temporary_slot() } else { Ok(()) }
    }
}

/// Runs `work`, and stops the operation's other threads if it fails or panics.
pub(super) fn or_cancel<T>(cancel: &CancelToken, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    if !matches!(outcome, Ok(Ok(_))) {
        cancel.cancel();
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

fn store(
    queue: Receiver<Item>,
    mut segments: Segments,
    stored: &AtomicU64,
    cancel: &CancelToken,
) -> Result<()> {
    for item in queue {
        segments.take(item)?;
        stored.fetch_max(segments.complete_through().0, Ordering::Relaxed);
    }
    cancel.check()?;
    segments.finish()
}

struct Queue<'a> {
    sender: SyncSender<Item>,
    end: &'a FinishLine,
    /// How far the target has whole segments, if there is a slot to advance.
    stored: Option<&'a AtomicU64>,
}

impl Consumer for Queue<'_> {
    fn offer(&mut self, item: Item) -> Result<Option<Item>> {
        match self.sender.try_send(item) {
            Ok(()) => Ok(None),
            Err(TrySendError::Full(item)) => Ok(Some(item)),
            // The storing thread has failed, and has the reason.
            Err(TrySendError::Disconnected(_)) => Err(Error::Cancelled),
        }
    }

    /// These segments are durable only at commit. The slot is let go of them all the same, since a
    /// backup that fails needs none of its WAL, and a long one must not fill the server's disk.
    fn progress(&self, next: Position) -> (Lsn, Lsn) {
        (next.lsn, Lsn(self.stored.map_or(0, |stored| stored.load(Ordering::Relaxed))))
    }

    fn has_enough(&self, next: Position) -> bool {
        self.end.is_reached_at(next) || self.end.in_doubt().is_some()
    }
}
