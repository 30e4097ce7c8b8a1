//! The WAL conversation without threads or files, for the fuzz targets.

use std::time::Instant;

use pgbase_core::{Error, Result};
use pgbase_format::{Lsn, WalSegmentSize};

use super::server::Server;
use super::stream::{
    Backoff, End, Item, Position, Progress, Queue, Retries, Retry, Sink, Stream, StreamOwner,
    StreamState,
};
use crate::Connection;

struct CallbackSink<F>(F);

impl<F: FnMut(u32, Lsn, &[u8])> Sink for CallbackSink<F> {
    fn write(&mut self, item: Item) -> Result<()> {
        if let Item::Wal { start, bytes } = item {
            self.0(start.timeline, start.lsn, &bytes);
        }
        Ok(())
    }

    fn progress(&self) -> Progress {
        Progress::default()
    }

    fn finish(self) -> Result<Progress> {
        Ok(self.progress())
    }
}

struct Endless;

impl StreamOwner for Endless {
    fn slot(&self) -> Option<&str> {
        None
    }

    fn end(&self) -> End {
        End::Unknown
    }

    fn reconnect(&mut self, _: &Error, _: Retry, _: Position) -> Result<Server> {
        Err(Error::Cancelled)
    }
}

/// Shows `on_wal` all WAL from the start of timeline 1, until the connection fails.
pub fn follow(connection: &mut Connection, on_wal: impl FnMut(u32, Lsn, &[u8])) -> Result<()> {
    let start = Position { timeline: 1, lsn: Lsn(0) };
    let state = StreamState::new(start, WalSegmentSize::default(), None, None, Instant::now());
    let (queue, retries) = (&Queue::new(usize::MAX), &mut Retries::new(Backoff::Never));
    let outcome =
        Stream { state, retries, queue, owner: &mut Endless }.follow_timelines(connection);
    queue.close();
    queue.drain_into(CallbackSink(on_wal)).and(outcome)
}
