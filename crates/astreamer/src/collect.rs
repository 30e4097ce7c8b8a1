//! The end of a chain that keeps a stream in memory.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::{ByteSink, Error, Flush, Result};

/// Keeps a stream in memory, to be read through a [`Collected`]. It makes nothing durable.
#[derive(Debug)]
pub struct Collect {
    limit: usize,
    collected: Collected,
}

impl Collect {
    /// A sink and its handle. A write that would make it hold more than `limit` bytes fails with
    /// [`Error::CollectLimit`].
    pub fn new(limit: usize) -> (Self, Collected) {
        let collected = Collected(Arc::default());
        (Self { limit, collected: collected.clone() }, collected)
    }
}

impl ByteSink for Collect {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let held = &mut self.collected.state().bytes;
        if bytes.len() > self.limit - held.len() {
            return Err(Error::CollectLimit(self.limit));
        }
        if bytes.len() > held.capacity() - held.len() {
            // Double as a `Vec` would, but not past the limit.
            held.reserve_exact(bytes.len().max(held.len()).min(self.limit - held.len()));
        }
        held.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self, _: Flush) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.collected.state().finished = true;
        Ok(())
    }
}

/// What a [`Collect`] has been given. Clones share it.
#[derive(Clone)]
pub struct Collected(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    bytes: Vec<u8>,
    finished: bool,
}

impl Collected {
    /// Removes and returns the bytes so far.
    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut self.state().bytes)
    }

    /// Whether the sink was finished, so that no part of the stream is missing.
    pub fn is_finished(&self) -> bool {
        self.state().finished
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.0)
    }
}

impl fmt::Debug for Collected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state();
        f.debug_struct("Collected")
            .field("len", &state.bytes.len())
            .field("finished", &state.finished)
            .finish()
    }
}
