//! A replication connection, and what WAL its server has.

use std::ops::ControlFlow;

use pgbase_core::{Error, Result};
use pgbase_format::{Lsn, TimelineHistory, WalSegment, WalSegmentSize};
use pgwire_copy::wal::{Decoder, Message, Status, Timestamp};
use pgwire_copy::{Event, encode};

use super::stream::Position;
use crate::connection::Reply;
use crate::error::from_wire;
use crate::replication::quote_slot;
use crate::{ClientError, Connection, ServerIdentity};

/// The SQLSTATE for WAL that the server has removed.
const UNDEFINED_FILE: &str = "58P01";

pub(super) struct Server {
    pub connection: Connection,
    pub system_identifier: u64,
    pub end: Position,
    pub history: TimelineHistory,
}

impl Server {
    pub fn identify(mut connection: Connection) -> Result<Self> {
        let ServerIdentity { system_identifier, history, position } = connection.identify()?;
        let end = Position { timeline: history.timeline(), lsn: position };
        Ok(Self { connection, system_identifier, end, history })
    }

    /// Fails if the address of a backup's server now leads to another cluster.
    pub fn of_backup(connection: Connection, system_identifier: Option<u64>) -> Result<Self> {
        let server = Self::identify(connection)?;
        if system_identifier.is_some_and(|expected| expected != server.system_identifier) {
            return Err(ClientError::refused(
                "a connection reached another cluster than the backup's",
            ));
        }
        Ok(server)
    }

    /// The start of the segment that holds `lsn`, on the newest timeline that has a part of it.
    pub fn segment_start(&self, lsn: Lsn, size: WalSegmentSize) -> Position {
        let segment = WalSegment::containing(self.end.timeline, lsn, size);
        let timeline = self.history.timeline_at(Lsn(segment.end().0 - 1));
        Position { timeline, lsn: segment.start() }
    }

    /// Where the server's history leaves `timeline`, and for which, if it does.
    pub fn fork_from(&self, timeline: u32) -> Option<Position> {
        let mut rest = self.history.ancestors().iter().skip_while(|it| it.timeline != timeline);
        let lsn = rest.next()?.end;
        Some(Position { timeline: rest.next().map_or(self.end.timeline, |it| it.timeline), lsn })
    }

    /// A segment from which on the server has all WAL, and whose predecessor it has removed.
    pub fn oldest_segment(&mut self, size: WalSegmentSize) -> Result<Position> {
        // There is no segment zero.
        let (mut absent, mut present) = (0, self.end.lsn.0 / size.bytes());
        while absent + 1 < present {
            let middle = absent.midpoint(present);
            match self.begin_stream(None, self.segment_start(Lsn(middle * size.bytes()), size)) {
                Ok(()) => present = middle,
                Err(error) if is_removed_wal(&error) => absent = middle,
                Err(error) => return Err(error),
            }
        }
        Ok(self.segment_start(Lsn(present * size.bytes()), size))
    }

    /// Makes `slot` hold WAL from `start` on, which may be further back than it does now. Fails if
    /// the server has removed that WAL.
    pub fn move_slot(&mut self, slot: &str, start: Position) -> Result<()> {
        self.begin_stream(Some(slot), start)
    }

    /// Streams only until the server has shown that it has the WAL at `start`.
    fn begin_stream(&mut self, slot: Option<&str>, start: Position) -> Result<()> {
        let connection = &mut self.connection;
        connection.send_command(start_replication(slot, start)?.as_bytes())?;
        match connection.wire.reply()? {
            Reply::CopyBoth => {}
            reply => return Err(reply.unexpected("the start of the WAL stream")),
        }
        if slot.is_some() {
            send_status(connection, start.lsn, start.lsn, false)?;
        }
        if start.lsn < self.end.lsn {
            let mut decoder = Decoder::new();
            connection.wire.receive(|event| match event {
                Event::Data(chunk) => match decoder.decode(chunk).map_err(from_wire)? {
                    Some(Message::Data { .. }) => Ok(ControlFlow::Break(())),
                    _ => Ok(ControlFlow::Continue(())),
                },
                event => Err(Reply::from_event(event)?.unexpected("WAL")),
            })?;
        }
        send_done(connection)?;
        connection.skip_rest_of_command()
    }
}

/// Returns the cluster's system identifier, and where its WAL ends.
pub(super) fn identify_system(connection: &mut Connection) -> Result<(u64, Position)> {
    let row = connection.query_one("IDENTIFY_SYSTEM")?;
    Ok((row.get(0)?, Position { timeline: row.get(1)?, lsn: row.get(2)? }))
}

/// The command that streams from `start`.
pub(super) fn start_replication(slot: Option<&str>, start: Position) -> Result<String> {
    let slot = slot.map(quote_slot).transpose()?.map(|name| format!("SLOT {name} "));
    let Position { timeline, lsn } = start;
    Ok(format!("START_REPLICATION {}{lsn} TIMELINE {timeline}", slot.unwrap_or_default()))
}

pub(super) fn send_status(
    connection: &mut Connection,
    written: Lsn,
    flushed: Lsn,
    requests_reply: bool,
) -> Result<()> {
    let mut message = Vec::new();
    let status = Status::new(written.0, flushed.0, 0, Timestamp::now());
    status.with_reply_requested(requests_reply).encode(&mut message);
    connection.wire.send(&message)
}

pub(super) fn send_done(connection: &mut Connection) -> Result<()> {
    let mut message = Vec::new();
    encode::done(&mut message);
    connection.wire.send(&message)
}

/// The SQLSTATE of `error`, if the server reported it.
pub(super) fn sqlstate(error: &Error) -> Option<&str> {
    match error.downcast_ref() {
        Some(ClientError::Server(refusal)) => Some(refusal.code()),
        _ => None,
    }
}

pub(super) fn is_removed_wal(error: &Error) -> bool {
    sqlstate(error) == Some(UNDEFINED_FILE)
}
