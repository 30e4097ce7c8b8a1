//! The state of a WAL stream, and every decision about it. It does no I/O and reads no clock.

use std::time::{Duration, Instant};

use pgbase_core::Result;
use pgbase_format::{Lsn, WalSegmentSize};

use super::continuity::{BoundaryCheck, Discontinuity, Overlap, RecentWal};
use super::validator::RecordValidator;
use super::{Item, Position, Progress};
use crate::ClientError;

/// While the queue is full, the server's requests for a status go unread. So a status is sent this
/// often, which is within any practical `wal_sender_timeout`.
const BLOCKED_STATUS_INTERVAL: Duration = Duration::from_millis(200);
/// An idle server is asked for a sign of life this many times in one stall timeout.
const PINGS: u32 = 4;
/// After this long a silence, the rest of a record may never come.
const TORN_AFTER: Duration = Duration::from_secs(5);

/// Where a stream is to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum End {
    Unknown,
    Now,
    /// Once this byte has arrived, on any timeline.
    After(Lsn),
    /// At a position that the server is said to have reached already.
    At(Position),
}

impl End {
    fn is_reached_at(self, next: Position) -> bool {
        match self {
            Self::Unknown => false,
            Self::Now => true,
            Self::After(last) => next.lsn > last,
            Self::At(end) => next >= end,
        }
    }
}

/// What the loop has observed of its connection.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Activity {
    /// How long no byte has arrived.
    pub silence: Duration,
    pub is_inside_message: bool,
    pub reply_requested: bool,
    /// Where the server's WAL ends, according to its latest data message.
    pub server_end: Option<Lsn>,
}

/// What the loop is to do after a read, in this order.
#[derive(Debug)]
pub(super) struct Actions {
    /// Store these bytes of an unfinished record, although they are unchecked.
    pub release: Option<Item>,
    /// The server has no more WAL, so a commit may be waiting for the sink.
    pub is_caught_up: bool,
    /// Have the sink sync, and send a status.
    pub is_status_due: bool,
    /// Ask for a reply in that status.
    pub pings: bool,
}

/// Outlives a connection, so that the stream can go on over the next one.
pub(crate) struct StreamState {
    segment_size: WalSegmentSize,
    /// The first byte that has never arrived.
    next: Position,
    /// The newest timeline whose history was passed on. The first timeline has none.
    history_through: u32,
    validator: Option<RecordValidator>,
    recent: Option<RecentWal>,
    overlap: Option<Overlap>,
    boundary: Option<BoundaryCheck>,

    status_interval: Option<Duration>,
    stall_timeout: Option<Duration>,
    last_status: Instant,
    last_ping: Instant,
    reported_flush: Lsn,
    end_known_since: Option<Instant>,
    is_end_confirmed: bool,
}

impl StreamState {
    pub fn new(
        start: Position,
        segment_size: WalSegmentSize,
        status_interval: Option<Duration>,
        stall_timeout: Option<Duration>,
        now: Instant,
    ) -> Self {
        Self {
            segment_size,
            next: start,
            history_through: 1,
            validator: None,
            recent: None,
            overlap: None,
            boundary: None,
            status_interval,
            stall_timeout,
            last_status: now,
            last_ping: now,
            reported_flush: Lsn(0),
            end_known_since: None,
            is_end_confirmed: false,
        }
    }

    /// Passes on only records that passed their CRCs, and fails at one that does not.
    pub fn validate_records(&mut self, system_identifier: u64) {
        self.validator = Some(RecordValidator::new(self.segment_size, system_identifier));
    }

    /// Fails unless the stream passes `boundary`, and each new connection repeats the latest WAL.
    pub fn prove_continuity(&mut self, boundary: Option<BoundaryCheck>) {
        (self.boundary, self.recent) = (boundary, Some(RecentWal::default()));
    }

    pub fn position(&self) -> Position {
        self.next
    }

    /// The next byte that the server is to send.
    pub(super) fn expected(&self) -> Position {
        Position { lsn: self.overlap.as_ref().map_or(self.next.lsn, Overlap::next), ..self.next }
    }

    pub(super) fn is_in_overlap(&self) -> bool {
        self.overlap.is_some()
    }

    /// Whether the history of the present timeline must be fetched before its WAL.
    pub(super) fn needs_history(&self) -> bool {
        self.next.timeline > self.history_through
    }

    pub(super) fn receive_history(&mut self, contents: Vec<u8>) -> Item {
        self.history_through = self.next.timeline;
        Item::History { timeline: self.next.timeline, contents }
    }

    /// Takes the bytes that follow [`expected`](Self::expected), and returns what may be stored.
    pub(super) fn receive(&mut self, mut bytes: Vec<u8>) -> Result<[Option<Item>; 2]> {
        if let Some(overlap) = &mut self.overlap {
            overlap.take(&mut bytes)?;
            self.overlap.take_if(|overlap| overlap.is_repeated());
        }
        if bytes.is_empty() {
            return Ok([None, None]);
        }
        let (start, length) = (self.next, bytes.len() as u64);
        if let Some(boundary) = &mut self.boundary
            && boundary.take(start.lsn, &bytes)?
        {
            self.boundary = None;
        }
        if let Some(recent) = &mut self.recent {
            recent.push(start.lsn, &bytes);
        }
        let items = match &mut self.validator {
            Some(validator) => validator.pass(start, bytes)?,
            None => [Some(Item::Wal { start, bytes }), None],
        };
        self.next.lsn.0 += length;
        Ok(items)
    }

    /// Goes on with a later timeline, whose first segment repeats its parent's up to `switch`.
    /// Returns the torn record that ended the parent, since recovery may need the segment it fills.
    pub(super) fn switch_timeline(&mut self, switch: Position) -> Result<Option<Item>> {
        let reached = self.expected();
        if switch.timeline <= reached.timeline || switch.lsn > reached.lsn {
            return Err(ClientError::protocol(format_args!(
                "timeline {} at {} cannot follow timeline {} at {}",
                switch.timeline, switch.lsn, reached.timeline, reached.lsn
            )));
        }
        if let Some(recent) = &mut self.recent {
            *recent = RecentWal::default();
        }
        self.overlap = None;
        self.next = Position::segment_start(switch.timeline, switch.lsn, self.segment_size);
        Ok(self.validator.as_mut().and_then(RecordValidator::restart))
    }

    /// Prepares for a new connection, to a server whose history leaves our timeline at `fork`.
    pub(super) fn resume(&mut self, fork: Option<Position>) -> Result<(), Discontinuity> {
        let Some(recent) = &self.recent else { return Ok(()) };
        // A standby that had received less than we had forks behind us when it is promoted.
        if fork.is_some_and(|fork| fork.lsn < self.next.lsn) {
            return Err(Discontinuity::Unproven);
        }
        let overlap = recent.overlap(self.next.lsn, self.segment_size);
        self.overlap = Some(overlap.ok_or(Discontinuity::Unproven)?);
        // Another server may have another history under the same timeline number.
        self.history_through = 1;
        Ok(())
    }

    /// Decides what follows a read, whether or not that brought anything.
    pub(super) fn after_read(&mut self, activity: Activity, end: End, now: Instant) -> Actions {
        let Activity { silence, is_inside_message, reply_requested, server_end } = activity;
        let ping_after = self.stall_timeout.map_or(Duration::MAX, |timeout| timeout / PINGS);
        // Inside a message whose length was damaged, the replies would pass for WAL.
        let pings = !is_inside_message && silence.min(now - self.last_ping) >= ping_after;
        if pings {
            self.last_ping = now;
        }
        let ends_torn = (pings || silence >= TORN_AFTER) && end.is_reached_at(self.next);
        // A standby that shuts down waits until all is acknowledged, even half a record.
        let validator = self.validator.as_mut().filter(|_| reply_requested || ends_torn);
        let is_periodic = self.status_interval.is_some_and(|every| now - self.last_status >= every);
        Actions {
            release: validator.and_then(RecordValidator::release),
            is_caught_up: server_end.is_some_and(|end| end <= self.next.lsn),
            // A server that is pinged never asks for a status itself.
            is_status_due: reply_requested || pings || is_periodic,
            pings,
        }
    }

    /// Whether a status is due while the queue is full.
    pub(super) fn is_status_due_while_blocked(&self, now: Instant) -> bool {
        now - self.last_status >= BLOCKED_STATUS_INTERVAL
    }

    /// Whether the server has yet to hear of a flush, which a commit may be waiting for.
    pub(super) fn has_new_flush(&self, progress: Progress) -> bool {
        self.reportable(progress).1 != self.reported_flush
    }

    /// Notes that a status is sent, and returns its written and flushed positions.
    pub(super) fn status(&mut self, progress: Progress, now: Instant) -> (Lsn, Lsn) {
        let (written, flushed) = self.reportable(progress);
        (self.last_status, self.reported_flush) = (now, flushed);
        (written, flushed)
    }

    /// The position to report as written, with no flush position, to a server that asks for a reply.
    ///
    /// A server that shuts down waits until all its WAL is flushed or, if a client reports no flush
    /// position, written. Such a report moves no slot and confirms no commit.
    pub(super) fn written_only(&self, unsaved: Option<Position>) -> Option<Lsn> {
        unsaved.filter(|it| *it == self.next && self.overlap.is_none()).map(|it| it.lsn)
    }

    fn reportable(&self, progress: Progress) -> (Lsn, Lsn) {
        if let Some(overlap) = &self.overlap {
            // Nothing counts as flushed for a server that may have other WAL.
            return (overlap.next(), Lsn(0));
        }
        // What an earlier timeline holds past the switch says nothing about this one.
        let lsn = |position: Option<Position>| {
            position.filter(|it| it.timeline == self.next.timeline).map_or(Lsn(0), |it| it.lsn)
        };
        (lsn(progress.written), lsn(progress.flushed))
    }

    /// Whether all WAL up to `end` was passed on.
    pub(super) fn has_reached(&self, end: End) -> bool {
        let held_from = self.validator.as_ref().and_then(RecordValidator::held_from);
        end.is_reached_at(held_from.unwrap_or(self.next))
    }

    /// Returns the end, if it has been awaited so long that the server should confirm it. A
    /// position that was damaged on its way might never be reached.
    pub(super) fn overdue_end(&mut self, end: End, now: Instant) -> Option<Position> {
        let End::At(end) = end else { return None };
        let waited = now - *self.end_known_since.get_or_insert(now);
        (waited >= self.stall_timeout? && !self.is_end_confirmed).then_some(end)
    }

    /// Fails unless the server, whose WAL ends at `server_end`, has WAL as far as `end`.
    pub(super) fn confirm_end(&mut self, end: Position, server_end: Position) -> Result<()> {
        if server_end.lsn < end.lsn || server_end.timeline < end.timeline {
            return Err(ClientError::protocol(format_args!(
                "the backup is said to end at {} on timeline {}, but WAL ends at {} on timeline {}",
                end.lsn, end.timeline, server_end.lsn, server_end.timeline
            )));
        }
        self.is_end_confirmed = true;
        Ok(())
    }
}
