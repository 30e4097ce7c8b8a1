//! Follows a server's WAL across timelines on one connection, and keeps that connection alive.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use pgbase_core::Result;
use pgbase_format::{Lsn, WalSegment, WalSegmentSize};
use pgwire_copy::wal::{Decoder, Message, Status, Timestamp};
use pgwire_copy::{Event, encode};

use super::continuity::{Overlap, Recent, Seam};
use super::screen::Screen;
use super::server_wal::start_replication;
use crate::connection::{Reply, only_row};
use crate::error::from_wire;
use crate::{ClientError, Connection};

/// While the consumer is full the server's requests for a status go unread, so one is sent this
/// often, which is within any practical `wal_sender_timeout`.
const STALLED_STATUS_INTERVAL: Duration = Duration::from_millis(200);
const STALLED_RETRY: Duration = Duration::from_millis(2);
/// An idle server is asked for a sign of life this often in one stall timeout.
const PINGS: u32 = 4;
/// After this long a silence, the rest of a record may never come.
const TORN_AFTER: Duration = Duration::from_secs(5);

/// A point in a server's history. Later timelines compare as greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub timeline: u32,
    pub lsn: Lsn,
}

impl Position {
    pub fn segment_start(timeline: u32, lsn: Lsn, size: WalSegmentSize) -> Self {
        Self { timeline, lsn: WalSegment::containing(timeline, lsn, size).start() }
    }
}

/// WAL comes without gaps, and each timeline begins with its history and at a segment's start.
#[derive(Debug)]
pub(crate) enum Item {
    History { timeline: u32, contents: Vec<u8> },
    Wal { start: Position, bytes: Vec<u8> },
}

/// Takes what a [`Follower`] receives. Only [`caught_up`](Self::caught_up) may block.
pub(crate) trait Consumer {
    /// Takes `item`, or gives it back if there is no room yet.
    fn offer(&mut self, item: Item) -> Result<Option<Item>>;
    /// The positions that the server is told are written and flushed, or zero, now that all before
    /// `next` was taken.
    fn progress(&self, next: Position) -> (Lsn, Lsn);
    /// Whether the stream can end, now that all before `next` was taken.
    fn has_enough(&self, next: Position) -> bool;
    /// Learns that a stream began.
    fn began(&self, _start: Position) {}
    /// Learns that a status is due. If it then flushes more, another is sent.
    fn want_sync(&self) {}
    /// Learns that the server has no more than `next`, so that a commit may be waiting. It can
    /// block for a moment to flush.
    fn caught_up(&self, _next: Position) {}
}

/// Remembers its place, so that it can go on over a new connection.
pub(crate) struct Follower<C> {
    consumer: C,
    segment_size: WalSegmentSize,
    status_interval: Option<Duration>,
    next: Position,
    /// The newest timeline whose history the consumer has. The first timeline has none.
    history_through: u32,
    last_status: Instant,
    reported_flush: Lsn,
    screen: Option<Screen>,
    recent: Option<Recent>,
    overlap: Option<Overlap>,
    seam: Option<Seam>,
}

/// Why a copy ended.
enum Ending {
    Enough,
    EndOfTimeline,
}

impl<C: Consumer> Follower<C> {
    pub fn new(
        consumer: C,
        start: Position,
        segment_size: WalSegmentSize,
        status_interval: Option<Duration>,
    ) -> Self {
        Self {
            consumer,
            segment_size,
            status_interval,
            next: start,
            history_through: 1,
            last_status: Instant::now(),
            reported_flush: Lsn(0),
            screen: None,
            recent: None,
            overlap: None,
            seam: None,
        }
    }

    /// Gives the consumer only records that passed their CRCs, and fails at one that does not.
    pub fn check_wal_of(&mut self, system_identifier: u64) {
        self.screen = Some(Screen::new(self.segment_size, system_identifier));
    }

    /// Fails unless the stream fits `seam`, and remembers the latest WAL from now on.
    pub fn prove_continuity(&mut self, seam: Option<Seam>) {
        (self.seam, self.recent) = (seam, Some(Recent::default()));
    }

    /// Has the next connection send the timeline's history and the latest WAL again, and fail if
    /// that WAL differs. Says whether there is any to compare.
    pub fn ask_for_overlap(&mut self) -> bool {
        self.history_through = 1;
        let recent = self.recent.as_ref();
        self.overlap = recent.and_then(|it| it.overlap(self.next.lsn, self.segment_size));
        self.is_in_overlap()
    }

    pub fn is_in_overlap(&self) -> bool {
        self.overlap.is_some()
    }

    /// The next byte that the server is to send.
    fn expected(&self) -> Position {
        Position { lsn: self.overlap.as_ref().map_or(self.next.lsn, Overlap::next), ..self.next }
    }

    /// What the server is told. Nothing counts as flushed for one that may have other WAL.
    fn progress(&self) -> (Lsn, Lsn) {
        match &self.overlap {
            Some(overlap) => (overlap.next(), Lsn(0)),
            None => self.consumer.progress(self.taken()),
        }
    }

    /// How far the consumer has got.
    fn taken(&self) -> Position {
        self.screen.as_ref().and_then(Screen::held_from).unwrap_or(self.next)
    }

    pub fn position(&self) -> Position {
        self.next
    }

    /// Goes on with a later timeline, whose first segment repeats its parent's up to the switch.
    fn switch_timeline(
        &mut self,
        connection: &Connection,
        timeline: u32,
        switch_point: Lsn,
    ) -> Result<()> {
        // A timeline may end in a torn record, and recovery may need the segment that it fills.
        let mut torn = self.screen.as_mut().and_then(Screen::release);
        while let Some(item) = torn {
            torn = self.offer(connection, item)?;
        }
        self.screen.iter_mut().for_each(Screen::restart);
        self.recent.iter_mut().for_each(|recent| *recent = Recent::default());
        self.overlap = None;
        self.next = Position::segment_start(timeline, switch_point, self.segment_size);
        Ok(())
    }

    /// Streams until the consumer has enough. The connection is then still in its copy.
    pub fn follow(&mut self, connection: &mut Connection, slot: Option<&str>) -> Result<()> {
        loop {
            let timeline = self.next.timeline;
            if timeline > self.history_through {
                let mut history = Some(Item::History {
                    timeline,
                    contents: connection.timeline_history(timeline)?,
                });
                while let Some(item) = history {
                    history = self.offer(connection, item)?;
                }
                self.history_through = timeline;
            }
            connection.send_command(start_replication(slot, self.expected())?.as_bytes())?;
            match connection.wire.reply()? {
                Reply::CopyBoth => match self.copy(connection)? {
                    Ending::Enough => return Ok(()),
                    Ending::EndOfTimeline => leave_ended_copy(connection)?,
                },
                // Asked to start right at a timeline's end, the server just names the next one.
                Reply::Other { tag: b'T', .. } => {}
                reply => return Err(reply.unexpected("the start of the WAL stream")),
            }
            let switch = only_row(connection.rows_until(b'Z')?)?;
            let (next_timeline, switch_point): (u32, Lsn) = (switch.get(0)?, switch.get(1)?);
            let reached = self.expected().lsn;
            if next_timeline <= timeline || switch_point > reached {
                return Err(ClientError::protocol(format_args!(
                    "timeline {next_timeline} at {switch_point} cannot follow timeline {timeline} at {reached}"
                )));
            }
            self.switch_timeline(connection, next_timeline, switch_point)?;
        }
    }

    /// Ends the copy that [`follow`](Self::follow) left open.
    pub fn stop(&mut self, connection: &mut Connection) -> Result<()> {
        self.send_status(connection)?;
        send_done(connection)?;
        connection.skip_rest_of_command()
    }

    fn copy(&mut self, connection: &mut Connection) -> Result<Ending> {
        let mut decoder = Decoder::new();
        let (mut in_message, mut server_has) = (false, None);
        self.consumer.began(self.next);
        self.send_status(connection)?;
        let ping_after = connection.stall_timeout().map_or(Duration::MAX, |it| it / PINGS);
        let mut last_ping = Instant::now();
        while in_message || !self.consumer.has_enough(self.taken()) {
            let mut batch = Vec::new();
            let mut status_wanted = false;
            let batch_start = self.expected().lsn;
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
                in_message = !chunk.is_last();
                match decoder.decode(chunk).map_err(from_wire)? {
                    Some(Message::Data { start, server_end, bytes, .. }) => {
                        let expected = Lsn(batch_start.0.wrapping_add(batch.len() as u64));
                        if start != expected.0 || start.checked_add(bytes.len() as u64).is_none() {
                            let problem =
                                format_args!("WAL from {} came in place of {expected}", Lsn(start));
                            return Err(ClientError::protocol(problem));
                        }
                        batch.extend_from_slice(bytes);
                        server_has = Some(Lsn(server_end));
                    }
                    Some(Message::Keepalive { reply_requested, .. }) => {
                        status_wanted |= reply_requested
                    }
                    _ => {}
                }
                Ok(ControlFlow::Continue(()))
            });
            // What came before an error may be the last that this server ever sends.
            match (self.deliver(connection, batch), ended) {
                // A refusal of these bytes is final, so a lost connection must not hide it.
                (Err(refusal), _) if refusal.downcast_ref::<ClientError>().is_none() => {
                    return Err(refusal);
                }
                (_, Err(error)) | (Err(error), _) => return Err(error),
                (Ok(()), Ok(Some(()))) => return Ok(Ending::EndOfTimeline),
                (Ok(()), Ok(None)) => {}
            }
            let silence = connection.wire.silent_for();
            // Inside a message whose length was damaged, the answers would pass for WAL.
            let pings = !in_message && silence >= ping_after && last_ping.elapsed() >= ping_after;
            let ends_torn = (pings || silence >= TORN_AFTER) && self.consumer.has_enough(self.next);
            // A standby that shuts down waits until all is acknowledged, half a record too.
            if status_wanted || ends_torn {
                let held = self.screen.as_mut().and_then(Screen::release);
                self.hand_over(connection, [held, None])?;
            }
            if server_has.is_some_and(|end| end <= self.next.lsn) {
                self.consumer.caught_up(self.taken());
            }
            if pings {
                last_ping = Instant::now();
                self.report(connection, true)?;
            }
            // A server that is pinged never asks for a status itself.
            let is_due = status_wanted
                || pings
                || self.status_interval.is_some_and(|every| self.last_status.elapsed() >= every);
            if is_due {
                self.consumer.want_sync();
            }
            if is_due || self.progress().1 != self.reported_flush {
                self.send_status(connection)?;
            }
        }
        Ok(Ending::Enough)
    }

    fn deliver(&mut self, connection: &mut Connection, mut bytes: Vec<u8>) -> Result<()> {
        if let Some(overlap) = &mut self.overlap {
            overlap.take(&mut bytes)?;
            self.overlap.take_if(|overlap| overlap.is_repeated());
        }
        if bytes.is_empty() {
            return Ok(());
        }
        let (start, length) = (self.next, bytes.len() as u64);
        if let Some(seam) = &mut self.seam
            && seam.take(start.lsn, &bytes)?
        {
            self.seam = None;
        }
        self.recent.iter_mut().for_each(|recent| recent.push(start.lsn, &bytes));
        let items = match &mut self.screen {
            Some(screen) => screen.pass(start, bytes)?,
            None => [Some(Item::Wal { start, bytes }), None],
        };
        self.next.lsn.0 += length;
        self.hand_over(connection, items)
    }

    /// Waits until the consumer has taken `items`, even if the connection is lost meanwhile.
    fn hand_over(&mut self, connection: &mut Connection, items: [Option<Item>; 2]) -> Result<()> {
        let mut connected = Ok(());
        for mut waiting in items {
            while let Some(item) = waiting {
                waiting = self.offer(connection, item)?;
                if waiting.is_some() && self.last_status.elapsed() >= STALLED_STATUS_INTERVAL {
                    connected = connected.and_then(|()| self.send_status(connection));
                }
            }
        }
        connected
    }

    /// Offers `item` once, and pauses if it comes back.
    fn offer(&mut self, connection: &Connection, item: Item) -> Result<Option<Item>> {
        let refused = self.consumer.offer(item)?;
        if refused.is_some() {
            connection.wire.context().cancel_token().sleep(STALLED_RETRY)?;
        }
        Ok(refused)
    }

    fn send_status(&mut self, connection: &mut Connection) -> Result<()> {
        self.report(connection, false)
    }

    fn report(&mut self, connection: &mut Connection, wants_reply: bool) -> Result<()> {
        let mut message = Vec::new();
        let (written, flushed) = self.progress();
        Status::new(written.0, flushed.0, 0, Timestamp::now())
            .with_reply_requested(wants_reply)
            .encode(&mut message);
        (self.last_status, self.reported_flush) = (Instant::now(), flushed);
        connection.wire.send(&message)
    }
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

pub(super) fn send_done(connection: &mut Connection) -> Result<()> {
    let mut message = Vec::new();
    encode::done(&mut message);
    connection.wire.send(&message)
}
