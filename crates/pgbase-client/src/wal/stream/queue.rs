//! The queue between the thread that receives WAL and the thread that stores it. It lets the
//! connection stay alive while a disk stalls.

use std::mem;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use pgbase_core::{CancelToken, Error, Result};

use super::{Item, Position};
use crate::lock;
use crate::wal::threads::{self, OnDrop};

/// Each item counts as this many bytes more than it holds, so that tiny ones have a limit too.
const ITEM_OVERHEAD: usize = 64;

/// Stores a stream. It runs on a thread of its own, so any method may block.
pub(crate) trait Sink {
    fn write(&mut self, item: Item) -> Result<()>;

    /// Follows each batch of writes. `sync_requested` is set when a status message is due.
    fn end_batch(&mut self, _sync_requested: bool) -> Result<()> {
        Ok(())
    }

    fn progress(&self) -> Progress;

    /// How far it has WAL that it could not make durable when it was asked to.
    fn unsaved(&self) -> Option<Position> {
        None
    }

    /// Ends the stream, and returns the final progress.
    fn finish(self) -> Result<Progress>;
}

/// What the server may be told about a [`Sink`].
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Progress {
    pub written: Option<Position>,
    /// The server moves the slot here, and may remove the WAL before it.
    pub flushed: Option<Position>,
}

pub(crate) struct Queue {
    capacity: usize,
    state: Mutex<State>,
    for_sink: Condvar,
    for_receiver: Condvar,
}

#[derive(Default)]
struct State {
    items: Vec<Item>,
    queued_bytes: usize,
    sync_requested: bool,
    is_sink_busy: bool,
    is_closed: bool,
    progress: Progress,
    unsaved: Option<Position>,
}

impl Queue {
    /// The sink works on one batch of `capacity` bytes while the next one is queued.
    pub fn new(capacity: usize) -> Self {
        let (for_sink, for_receiver) = Default::default();
        Self { capacity, state: Mutex::default(), for_sink, for_receiver }
    }

    /// Runs `receive`, while another thread gives `sink` what is queued. Returns once `sink` has
    /// finished. If either fails, `cancel` is cancelled before the other one learns of it.
    pub fn with_sink<T>(
        &self,
        sink: impl Sink + Send,
        cancel: &CancelToken,
        receive: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        lock(&self.state).progress = sink.progress();
        let store = || {
            let _close = OnDrop(|| self.close());
            threads::cancel_on_failure(cancel, || self.drain_into(sink))
        };
        threads::join("pgbase-wal-sink", cancel, store, || {
            let _close = OnDrop(|| self.close());
            threads::cancel_on_failure(cancel, receive)
        })
    }

    /// Queues `item`, or gives it back if there is still no room after `timeout`.
    pub(super) fn push(&self, item: Item, timeout: Duration) -> Result<Option<Item>> {
        let is_full = |state: &mut State| state.queued_bytes >= self.capacity && !state.is_closed;
        let waited = self.for_receiver.wait_timeout_while(lock(&self.state), timeout, is_full);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if state.is_closed {
            // The sink has failed, and its thread returns the cause.
            return Err(Error::Cancelled);
        }
        if is_full(&mut state) {
            return Ok(Some(item));
        }
        let (Item::History { contents: bytes, .. } | Item::Wal { bytes, .. }) = &item;
        state.queued_bytes += bytes.capacity() + ITEM_OVERHEAD;
        state.items.push(item);
        drop(state);
        self.for_sink.notify_one();
        Ok(None)
    }

    /// Asks the sink to sync what was queued so far, without waiting for it.
    pub(super) fn request_sync(&self) {
        lock(&self.state).sync_requested = true;
        self.for_sink.notify_one();
    }

    /// Waits until the sink has dealt with every item, but no longer than `timeout`.
    pub(super) fn wait_until_idle(&self, timeout: Duration) {
        let has_work =
            |state: &mut State| (state.is_sink_busy || !state.items.is_empty()) && !state.is_closed;
        drop(self.for_receiver.wait_timeout_while(lock(&self.state), timeout, has_work));
    }

    /// The sink's progress at the end of its last batch.
    pub fn progress(&self) -> Progress {
        lock(&self.state).progress
    }

    /// What [`Sink::unsaved`] gave at the end of the last batch.
    pub(super) fn unsaved(&self) -> Option<Position> {
        lock(&self.state).unsaved
    }

    /// Refuses further items. The sink still gets those that are queued.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
        self.for_sink.notify_one();
        self.for_receiver.notify_one();
    }

    /// Gives `sink` all items until the queue is closed and empty.
    pub fn drain_into(&self, mut sink: impl Sink) -> Result<()> {
        let mut batch = Vec::new();
        while let Some(sync_requested) = self.take_batch(&mut batch) {
            batch.drain(..).try_for_each(|item| sink.write(item))?;
            sink.end_batch(sync_requested)?;
            self.publish(sink.progress(), sink.unsaved());
        }
        sink.finish().map(|progress| self.publish(progress, None))
    }

    /// Waits for work, and swaps the queued items with the empty `batch`. Returns whether a sync is
    /// requested after them, or `None` at the end.
    fn take_batch(&self, batch: &mut Vec<Item>) -> Option<bool> {
        let is_idle =
            |state: &mut State| state.items.is_empty() && !state.sync_requested && !state.is_closed;
        let state = self.for_sink.wait_while(lock(&self.state), is_idle);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        mem::swap(batch, &mut state.items);
        state.is_sink_busy = true;
        if mem::take(&mut state.queued_bytes) >= self.capacity {
            self.for_receiver.notify_one();
        }
        (!batch.is_empty() || !state.is_closed).then(|| mem::take(&mut state.sync_requested))
    }

    fn publish(&self, progress: Progress, unsaved: Option<Position>) {
        let mut state = lock(&self.state);
        (state.progress, state.unsaved, state.is_sink_busy) = (progress, unsaved, false);
        drop(state);
        self.for_receiver.notify_one();
    }
}
