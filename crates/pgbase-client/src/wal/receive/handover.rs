//! What passes between the thread that receives WAL and the thread that stores it.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pgbase_core::{Error, Result};

use crate::lock;
use crate::wal::follow::{Item, Position};

/// The storing thread works on one queue while another fills, so twice this much may be held.
const QUEUE_BYTES: usize = 8 << 20;
/// What an item is counted as beside its bytes, so that tiny ones have a limit too.
const ITEM_OVERHEAD: usize = 64;

#[derive(Default)]
pub(super) struct Handover {
    state: Mutex<State>,
    for_storer: Condvar,
    for_receiver: Condvar,
}

#[derive(Default)]
struct State {
    items: Vec<Item>,
    queued_bytes: usize,
    sync_wanted: bool,
    closed: bool,
    written: Option<Position>,
    synced: Option<Position>,
}

impl Handover {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Queues `item`, or gives it back if there is no room.
    pub fn offer(&self, item: Item) -> Result<Option<Item>> {
        let mut state = self.state();
        if state.closed {
            // The storing thread has failed, and has the reason.
            return Err(Error::Cancelled);
        }
        if state.queued_bytes >= QUEUE_BYTES {
            return Ok(Some(item));
        }
        let (Item::History { contents: bytes, .. } | Item::Wal { bytes, .. }) = &item;
        state.queued_bytes += bytes.capacity() + ITEM_OVERHEAD;
        state.items.push(item);
        drop(state);
        self.for_storer.notify_one();
        Ok(None)
    }

    /// Asks that what was queued so far be synced. Does not wait.
    pub fn want_sync(&self) {
        self.state().sync_wanted = true;
        self.for_storer.notify_one();
    }

    /// Waits until all before `position` is synced, but no longer than `patience`.
    pub fn await_sync(&self, position: Position, patience: Duration) {
        let is_behind = |state: &mut State| state.synced < Some(position) && !state.closed;
        drop(self.for_receiver.wait_timeout_while(self.state(), patience, is_behind));
    }

    /// How far WAL is written, and how far it is synced.
    pub fn progress(&self) -> [Option<Position>; 2] {
        let state = self.state();
        [state.written, state.synced]
    }

    /// Lets nothing more in. What is queued can still be taken.
    pub fn close(&self) {
        self.state().closed = true;
        self.for_storer.notify_one();
        self.for_receiver.notify_one();
    }

    /// Waits for work, and swaps the queue with `items`, which is empty. Gives whether a sync is
    /// wanted after them, or `None` at the end.
    pub fn take(&self, items: &mut Vec<Item>) -> Option<bool> {
        let is_idle =
            |state: &mut State| state.items.is_empty() && !state.sync_wanted && !state.closed;
        let state = self.for_storer.wait_while(self.state(), is_idle);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        std::mem::swap(items, &mut state.items);
        state.queued_bytes = 0;
        (!items.is_empty() || !state.closed).then(|| std::mem::take(&mut state.sync_wanted))
    }

    pub fn note_written(&self, position: Option<Position>) {
        self.state().written = position;
    }

    pub fn note_synced(&self, position: Option<Position>) {
        let mut state = self.state();
        (state.written, state.synced) = (position, position);
        drop(state);
        self.for_receiver.notify_one();
    }
}
