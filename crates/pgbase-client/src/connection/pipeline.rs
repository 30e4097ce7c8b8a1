//! Several `COPY ... TO STDOUT` statements in flight on one connection.

use std::ops::ControlFlow;

use pgbase_core::{Error, Result};
use pgwire_copy::{Event, encode};

use super::{Connection, Reply};
use crate::ClientError;
use crate::error::from_wire;

/// How much a read waits for while at least that much is due.
const GATHER: usize = 256 << 10;

/// How far the oldest unanswered statement of a [`CopyPipeline`] has come.
#[derive(Debug)]
pub enum CopyState {
    /// More of its answer is to come.
    Running,
    /// All of its data has come, and it has succeeded.
    Done,
    /// The server has failed it, perhaps after some data. The next statement is not affected.
    Failed(Error),
}

/// An SQL session that is sent `COPY ... TO STDOUT` statements without waiting for their answers,
/// so that no round trip lies between them. The answers come in the statements' order.
#[derive(Debug)]
pub struct CopyPipeline {
    connection: Connection,
    /// Queries that the transport has not taken yet.
    outgoing: Vec<u8>,
    is_flushed: bool,
    unanswered: usize,
    is_gathering: bool,
    failure: Option<Error>,
}

impl CopyPipeline {
    /// Takes over a session in [`Mode::Sql`](crate::Mode::Sql).
    pub fn new(mut connection: Connection) -> Result<Self> {
        connection.skip_rest_of_command()?;
        Ok(Self {
            connection,
            outgoing: Vec::new(),
            is_flushed: true,
            unanswered: 0,
            is_gathering: false,
            failure: None,
        })
    }

    /// The process that serves the session, as the server announced it.
    pub fn backend_pid(&self) -> u32 {
        self.connection.backend_pid()
    }

    /// Adds a statement, which [`poll`](Self::poll) sends. Does not block.
    pub fn push(&mut self, statement: &str) -> Result<()> {
        if statement.contains('\0') {
            return Err(ClientError::refused("a command cannot hold a zero byte"));
        }
        let body = [statement.as_bytes(), b"\0"].concat();
        encode::message(&mut self.outgoing, b'Q', &body).map_err(from_wire)?;
        (self.is_flushed, self.connection.busy) = (false, true);
        self.unanswered += 1;
        Ok(())
    }

    /// Says how much data is still due. While that is much, [`poll`](Self::poll) wakes less often,
    /// which saves both ends CPU time. Too high a figure only makes it notice the end late.
    pub fn expect_bytes(&mut self, bytes: usize) {
        let should_gather = bytes >= GATHER;
        if should_gather != self.is_gathering {
            self.connection.wire.gather(if should_gather { GATHER } else { 1 });
            self.is_gathering = should_gather;
        }
    }

    /// Sends what it can, and gives `consume` the data that has arrived for the oldest unanswered
    /// statement. Blocks for some hundredths of a second at most.
    ///
    /// After an error, also one of `consume`, the pipeline can only be dropped.
    pub fn poll(&mut self, mut consume: impl FnMut(&[u8]) -> Result<()>) -> Result<CopyState> {
        let wire = &mut self.connection.wire;
        // A server reads no statement while it waits to write, so sending must never keep us from reading.
        if !self.is_flushed {
            self.is_flushed = wire.send_some(&mut self.outgoing)?;
        }
        let polled = wire.poll(|event| match event {
            Event::Data(chunk) => consume(chunk.bytes()).map(ControlFlow::Continue),
            Event::Other { tag: b'Z', .. } => Ok(ControlFlow::Break(())),
            Event::CopyOut(_) | Event::Done | Event::Other { tag: b'C', .. } => {
                Ok(ControlFlow::Continue(()))
            }
            event => Err(Reply::from_event(event)?.unexpected("the data of a copy")),
        });
        match polled {
            Ok(None) => Ok(CopyState::Running),
            Ok(Some(())) => {
                self.unanswered = self.unanswered.saturating_sub(1);
                self.connection.busy = self.unanswered > 0;
                Ok(self.failure.take().map_or(CopyState::Done, CopyState::Failed))
            }
            Err(error) if ends_only_the_statement(&error) => {
                self.failure = Some(error);
                Ok(CopyState::Running)
            }
            Err(error) => Err(error),
        }
    }
}

fn ends_only_the_statement(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(ClientError::Server(it)) if it.severity() == "ERROR")
}
