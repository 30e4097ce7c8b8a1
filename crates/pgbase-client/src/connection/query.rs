//! Simple queries and replication commands.

use std::ops::ControlFlow;

use pgbase_core::Result;
use pgwire_copy::{Event, encode};

use super::{Connection, Reply, Row};
use crate::ClientError;
use crate::error::from_wire;

/// The most that a collected result may take in memory. `query_each` has no such limit.
const RESULT_LIMIT: usize = 16 << 20;

/// Why a server has stopped sending rows.
enum ResultEnd {
    Complete,
    WantsData,
}

impl Connection {
    /// Runs `command` and returns its rows, blocking until the server is ready for the next one.
    ///
    /// Fails with [`ClientError::Server`] if the server refuses it, after which the connection can
    /// still be used, and fails if the rows take more than 16 MiB. A `COPY` from or to the client
    /// fails.
    pub fn query(&mut self, command: impl AsRef<[u8]>) -> Result<Vec<Row>> {
        self.send_command(command.as_ref())?;
        self.rows_until(b'Z')
    }

    /// Does as [`query`](Self::query), and fails unless there is exactly one row.
    pub fn query_one(&mut self, command: impl AsRef<[u8]>) -> Result<Row> {
        only_row(self.query(command)?)
    }

    /// Does as [`query`](Self::query), but gives each row to `consume` as it arrives.
    pub fn query_each(
        &mut self,
        command: impl AsRef<[u8]>,
        mut consume: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        self.send_command(command.as_ref())?;
        self.each_row_until(b'Z', |body| consume(Row::parse(body)?))
    }

    pub(crate) fn send_command(&mut self, command: &[u8]) -> Result<()> {
        if command.contains(&0) {
            return Err(ClientError::refused("a command cannot hold a zero byte"));
        }
        self.skip_rest_of_command()?;
        self.busy = true;
        let mut message = Vec::new();
        encode::message(&mut message, b'Q', &[command, b"\0"].concat()).map_err(from_wire)?;
        self.wire.send(&message)
    }

    /// Reads past what is left of a command that failed or was stopped.
    pub(crate) fn skip_rest_of_command(&mut self) -> Result<()> {
        if self.busy {
            self.wire.receive(|event| match event {
                Event::Other { tag: b'Z', .. } => Ok(ControlFlow::Break(())),
                _ => Ok(ControlFlow::Continue(())),
            })?;
            self.busy = false;
        }
        Ok(())
    }

    /// Collects rows up to the message `last`: `C` ends one result, and `Z` the whole command.
    pub(crate) fn rows_until(&mut self, last: u8) -> Result<Vec<Row>> {
        let (mut rows, mut size) = (Vec::new(), 0);
        self.each_row_until(last, |body| {
            let row = Row::parse(body)?;
            size += row.memory();
            if size > RESULT_LIMIT {
                return Err(ClientError::protocol(format_args!(
                    "a result is over {RESULT_LIMIT} bytes"
                )));
            }
            rows.push(row);
            Ok(())
        })?;
        Ok(rows)
    }

    fn each_row_until(
        &mut self,
        last: u8,
        mut consume: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut handle = |event: Event<'_>| match event {
            Event::Other { tag, .. } if tag == last => Ok(ControlFlow::Break(ResultEnd::Complete)),
            Event::CopyIn(_) => Ok(ControlFlow::Break(ResultEnd::WantsData)),
            Event::Other { tag: b'D', body } => consume(body).map(ControlFlow::Continue),
            Event::Other { tag: b'T' | b'C' | b'I', .. } => Ok(ControlFlow::Continue(())),
            event => Err(Reply::from_event(event)?.unexpected("a result")),
        };
        while let ResultEnd::WantsData = self.wire.receive(&mut handle)? {
            // Unanswered, the server would wait for ever, and the next command with it.
            let mut refusal = Vec::new();
            encode::fail(&mut refusal, "this connection sends no COPY data");
            self.wire.send(&refusal)?;
        }
        self.busy = last != b'Z';
        Ok(())
    }
}

pub(crate) fn only_row(rows: Vec<Row>) -> Result<Row> {
    let [row] = <[Row; 1]>::try_from(rows).map_err(|rows| {
        ClientError::protocol(format_args!("expected one row, but got {}", rows.len()))
    })?;
    Ok(row)
}
