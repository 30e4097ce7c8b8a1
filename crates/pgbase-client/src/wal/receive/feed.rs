//! Passes the stream to the storing thread, and tells the server how far that has come.

use std::time::Duration;

use pgbase_core::Result;
use pgbase_format::Lsn;

use super::handover::Handover;
use super::{ReceiveWal, WalEvent, WalSync};
use crate::wal::follow::{Consumer, Item, Position};

/// How long the connection goes unattended while a commit waits for a slow sync.
const SYNC_PATIENCE: Duration = Duration::from_millis(100);

pub(super) struct Feed<'a> {
    pub options: &'a ReceiveWal,
    pub handover: &'a Handover,
    /// How far the directory had its WAL before this stream.
    pub stored: Option<Position>,
}

impl Consumer for Feed<'_> {
    fn offer(&mut self, item: Item) -> Result<Option<Item>> {
        self.handover.offer(item)
    }

    fn progress(&self, next: Position) -> (Lsn, Lsn) {
        let [written, synced] = self.handover.progress();
        // Repeated WAL must not move a slot back, towards WAL that the server is about to remove.
        let synced = synced.filter(|_| synced >= self.stored);
        // What an earlier timeline holds past the switch says nothing about this one.
        let [written, synced] = [written, synced].map(|position| {
            position.filter(|it| it.timeline == next.timeline).map_or(Lsn(0), |it| it.lsn)
        });
        // A flush position lets the server choose this client as its synchronous standby.
        let is_wanted = self.options.slot.is_some() || self.options.sync == WalSync::Immediate;
        (written, if is_wanted { synced } else { Lsn(0) })
    }

    fn has_enough(&self, next: Position) -> bool {
        self.options.context.cancel_token().is_cancelled()
            || self.options.stop_after.is_some_and(|last| next.lsn > last)
    }

    fn began(&self, Position { timeline, lsn }: Position) {
        self.options.emit(WalEvent::Streaming { timeline, start: lsn });
    }

    fn want_sync(&self) {
        self.handover.want_sync();
    }

    fn caught_up(&self, next: Position) {
        if self.options.sync == WalSync::Immediate {
            self.handover.await_sync(next, SYNC_PATIENCE);
        }
    }
}
