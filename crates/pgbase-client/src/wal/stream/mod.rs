//! The WAL streaming loop, for both a backup and [`ReceiveWal`](crate::ReceiveWal).
//!
//! This file does the I/O and reads the clock. [`StreamState`] and [`Retries`] make the decisions.
//! The WAL goes through a [`Queue`] to a [`Sink`].

mod backoff;
mod continuity;
mod queue;
mod state;
#[cfg(test)]
mod tests;
mod validator;

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use pgbase_core::{Error, Result};
use pgbase_format::{Lsn, WalSegment, WalSegmentSize};
use pgwire_copy::Event;
use pgwire_copy::wal::{Decoder, Message};

use super::server::{
    Server, identify_system, is_removed_wal, send_done, send_status, start_replication,
};
use crate::connection::{Reply, TICK, is_timeout, only_row};
use crate::error::from_wire;
use crate::{ClientError, Connection};
pub(super) use backoff::{Backoff, Retries, Retry};
pub(super) use continuity::{BoundaryCheck, Discontinuity, OVERLAP_BYTES};
pub(super) use queue::{Progress, Queue, Sink};
use state::Activity;
pub(super) use state::{End, StreamState};

/// How long the connection goes unattended while a commit waits for a slow sync.
const SYNC_TIMEOUT: Duration = Duration::from_millis(100);

/// A point in a server's history. Later timelines compare as greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The timeline.
    pub timeline: u32,
    /// The place in its WAL.
    pub lsn: Lsn,
}

impl Position {
    pub(crate) fn segment_start(timeline: u32, lsn: Lsn, size: WalSegmentSize) -> Self {
        Self { timeline, lsn: WalSegment::containing(timeline, lsn, size).start() }
    }

    /// Cuts `bytes`, which begin here, where segments end. Each part comes with its segment and
    /// the position that follows it.
    pub(crate) fn split(
        mut self,
        mut bytes: &[u8],
        size: WalSegmentSize,
    ) -> impl Iterator<Item = (WalSegment, &[u8], Self)> {
        std::iter::from_fn(move || {
            let segment = WalSegment::containing(self.timeline, self.lsn, size);
            let length = bytes.len().min((segment.end().0 - self.lsn.0) as usize);
            let part = bytes.split_off(..length).filter(|part| !part.is_empty())?;
            self.lsn.0 += length as u64;
            Some((segment, part, self))
        })
    }
}

/// WAL comes without gaps, and each timeline begins with its history and at a segment's start.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Item {
    History { timeline: u32, contents: Vec<u8> },
    Wal { start: Position, bytes: Vec<u8> },
}

/// The operation that a stream is part of.
pub(super) trait StreamOwner {
    fn slot(&self) -> Option<&str>;

    /// Where the stream ends. It is asked after every read, so the answer may change.
    fn end(&self) -> End;

    /// Tells the user of `cause`, pauses, and connects to a server of the same cluster that can go
    /// on from `position`.
    fn reconnect(&mut self, cause: &Error, retry: Retry, position: Position) -> Result<Server>;

    /// Learns that the server has begun to send WAL, which is new from `start` on.
    fn on_start(&self, _start: Position) {}

    /// Whether commits on the server may be waiting for the sink.
    fn is_synchronous(&self) -> bool {
        false
    }
}

/// A stream that has ended with a usable connection.
pub(super) struct Stopped {
    pub server: Server,
    /// Why this server cannot continue the stream: a [`Discontinuity`], or WAL that it has removed.
    /// If there is none, the end was reached, and the connection awaits [`Stream::close`].
    pub obstacle: Option<Error>,
}

pub(super) struct Stream<'a, O> {
    pub state: StreamState,
    pub retries: &'a mut Retries,
    pub queue: &'a Queue,
    pub owner: &'a mut O,
}

/// Why the loop left the server's `COPY`.
enum CopyEnd {
    Reached,
    Overdue(Position),
    EndOfTimeline,
}

impl<O: StreamOwner> Stream<'_, O> {
    /// Streams over one connection after another, beginning with the outcome of a `first` attempt.
    pub fn run(&mut self, first: Result<Server>) -> Result<Stopped> {
        let mut server = first.or_else(|error| self.reconnect(None, error))?;
        let obstacle = loop {
            let (position, began) = (self.state.position(), Instant::now());
            let Err(error) = self.follow_timelines(&mut server.connection) else {
                return Ok(Stopped { server, obstacle: None });
            };
            // The time that a stall took to show is no sign of health.
            let wire = &server.connection.wire;
            let stalled = if is_timeout(&error) { wire.silent_for() } else { Duration::ZERO };
            let worked_for = began.elapsed().saturating_sub(stalled);
            self.retries.note_connection(self.state.position() != position, worked_for);

            if let Some(Discontinuity::Overlap(_)) = error.downcast_ref() {
                if let Err(lost) = self.close(&mut server.connection) {
                    server = self.reconnect(Some(server), lost)?;
                }
                break error;
            }
            if is_removed_wal(&error) {
                let is_only_the_proof = self.state.is_in_overlap();
                break if is_only_the_proof { Discontinuity::Unproven.into() } else { error };
            }
            self.queue.request_sync();
            server = self.reconnect(Some(server), error)?;
            let fork = server.fork_from(self.state.position().timeline);
            if let Err(unproven) = self.state.resume(fork) {
                break unproven.into();
            }
        };
        Ok(Stopped { server, obstacle: Some(obstacle) })
    }

    /// Sends a last status and leaves the `COPY`, which frees the slot.
    pub fn close(&mut self, connection: &mut Connection) -> Result<()> {
        self.send_status(connection, false)?;
        send_done(connection)?;
        connection.skip_rest_of_command()
    }

    fn reconnect(&mut self, lost: Option<Server>, mut error: Error) -> Result<Server> {
        // The lost session may still hold the slot.
        drop(lost);
        loop {
            if self.owner.end() == End::Now {
                return Err(Error::Cancelled);
            }
            let Some(retry) = self.retries.after(&error, Instant::now()) else { return Err(error) };
            match self.owner.reconnect(&error, retry, self.state.position()) {
                Ok(server) => return Ok(server),
                Err(next) => error = next,
            }
        }
    }

    /// Streams over one connection until the end is reached.
    pub fn follow_timelines(&mut self, connection: &mut Connection) -> Result<()> {
        loop {
            if self.state.needs_history() {
                let contents = connection.timeline_history(self.state.position().timeline)?;
                let history = self.state.receive_history(contents);
                self.store(connection, false, [Some(history)])?;
            }
            let command = start_replication(self.owner.slot(), self.state.expected())?;
            connection.send_command(command.as_bytes())?;
            match connection.wire.reply()? {
                Reply::CopyBoth => match self.copy(connection)? {
                    CopyEnd::Reached => return Ok(()),
                    CopyEnd::Overdue(end) => {
                        self.close(connection)?;
                        self.state.confirm_end(end, identify_system(connection)?.1)?;
                        continue;
                    }
                    CopyEnd::EndOfTimeline => leave_ended_copy(connection)?,
                },
                // Asked to start right at a timeline's end, the server just names the next one.
                Reply::Other { tag: b'T', .. } => {}
                reply => return Err(reply.unexpected("the start of the WAL stream")),
            }
            let row = only_row(connection.rows_until(b'Z')?)?;
            let switch = Position { timeline: row.get(0)?, lsn: row.get(1)? };
            let torn_record = self.state.switch_timeline(switch)?;
            self.store(connection, false, [torn_record])?;
        }
    }

    fn copy(&mut self, connection: &mut Connection) -> Result<CopyEnd> {
        let (mut decoder, mut activity) = (Decoder::new(), Activity::default());
        self.owner.on_start(self.state.position());
        self.send_status(connection, false)?;
        loop {
            let end = self.owner.end();
            if !activity.is_inside_message {
                if self.state.has_reached(end) {
                    return Ok(CopyEnd::Reached);
                } else if let Some(end) = self.state.overdue_end(end, Instant::now()) {
                    return Ok(CopyEnd::Overdue(end));
                }
            }
            let (start, mut bytes) = (self.state.expected().lsn, Vec::new());
            let has_ended = read(connection, &mut decoder, &mut activity, start, &mut bytes);
            // What came before an error may be the last that this server ever sends. A refusal of
            // those bytes is final, so a lost connection must not hide it.
            let items = self.state.receive(bytes)?;
            let stored = self.store(connection, true, items);
            if has_ended.and_then(|has_ended| stored.map(|()| has_ended))? {
                return Ok(CopyEnd::EndOfTimeline);
            }

            let actions = self.state.after_read(activity, end, Instant::now());
            self.store(connection, true, [actions.release])?;
            if actions.is_caught_up && self.owner.is_synchronous() {
                self.queue.wait_until_idle(SYNC_TIMEOUT);
            }
            if actions.is_status_due {
                self.queue.request_sync();
            }
            if actions.is_status_due || self.state.has_new_flush(self.queue.progress()) {
                self.send_status(connection, actions.pings)?;
            }
            if activity.reply_requested
                && let Some(written) = self.state.written_only(self.queue.unsaved())
            {
                send_status(connection, written, Lsn(0), false)?;
            }
        }
    }

    /// Waits until `items` are queued, even if the connection is lost meanwhile.
    fn store(
        &mut self,
        connection: &mut Connection,
        is_in_copy: bool,
        items: impl IntoIterator<Item = Option<Item>>,
    ) -> Result<()> {
        let mut connected = Ok(());
        for mut item in items.into_iter().flatten() {
            while let Some(refused) = self.queue.push(item, TICK)? {
                item = refused;
                connection.wire.context().cancel_token().check()?;
                if is_in_copy && self.state.is_status_due_while_blocked(Instant::now()) {
                    connected = connected.and_then(|()| self.send_status(connection, false));
                }
            }
        }
        connected
    }

    fn send_status(&mut self, connection: &mut Connection, requests_reply: bool) -> Result<()> {
        let (written, flushed) = self.state.status(self.queue.progress(), Instant::now());
        send_status(connection, written, flushed, requests_reply)
    }
}

/// Appends the WAL that has arrived to `batch`, which begins at `batch_start`. Waits for one tick at
/// most, and returns whether the timeline has ended.
fn read(
    connection: &mut Connection,
    decoder: &mut Decoder,
    activity: &mut Activity,
    batch_start: Lsn,
    batch: &mut Vec<u8>,
) -> Result<bool> {
    activity.reply_requested = false;
    let ended = connection.wire.poll(|event| {
        let chunk = match event {
            Event::Data(chunk) => chunk,
            Event::Done => return Ok(ControlFlow::Break(())),
            Event::Other { tag: b'C', .. } => {
                let cause = std::io::Error::other("the server is shutting down");
                return Err(ClientError::lost(cause));
            }
            event => return Err(Reply::from_event(event)?.unexpected("WAL")),
        };
        activity.is_inside_message = !chunk.is_last();
        match decoder.decode(chunk).map_err(from_wire)? {
            Some(Message::Data { start, server_end, bytes, .. }) => {
                let expected = Lsn(batch_start.0.wrapping_add(batch.len() as u64));
                if start != expected.0 || start.checked_add(bytes.len() as u64).is_none() {
                    let problem =
                        format_args!("WAL from {} came in place of {expected}", Lsn(start));
                    return Err(ClientError::protocol(problem));
                }
                batch.extend_from_slice(bytes);
                activity.server_end = Some(Lsn(server_end));
            }
            Some(Message::Keepalive { reply_requested, .. }) => {
                activity.reply_requested |= reply_requested;
            }
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    })?;
    activity.silence = connection.wire.silent_for();
    Ok(ended.is_some())
}

/// Answers the server's CopyDone, and reads to the start of the result that names the next timeline.
fn leave_ended_copy(connection: &mut Connection) -> Result<()> {
    send_done(connection)?;
    connection.wire.receive(|event| match event {
        // The protocol forbids it, but a server sends keepalives until it has our answer.
        Event::Data(_) => Ok(ControlFlow::Continue(())),
        Event::Other { tag: b'T', .. } => Ok(ControlFlow::Break(())),
        event => Err(Reply::from_event(event)?.unexpected("the next timeline")),
    })
}
