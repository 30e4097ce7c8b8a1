//! The WAL conversation without threads or files, for the fuzz targets.

use pgbase_core::Result;
use pgbase_format::{Lsn, WalSegmentSize};

use super::follow::{Consumer, Follower, Item, Position};
use crate::Connection;

struct Shown<F>(F);

impl<F: FnMut(u32, Lsn, &[u8])> Consumer for Shown<F> {
    fn offer(&mut self, item: Item) -> Result<Option<Item>> {
        if let Item::Wal { start, bytes } = item {
            self.0(start.timeline, start.lsn, &bytes);
        }
        Ok(None)
    }

    fn progress(&self, next: Position) -> (Lsn, Lsn) {
        (next.lsn, next.lsn)
    }

    fn has_enough(&self, _: Position) -> bool {
        false
    }
}

/// Shows `on_wal` all WAL from the start of timeline 1, until the connection fails.
pub fn follow(connection: &mut Connection, on_wal: impl FnMut(u32, Lsn, &[u8])) -> Result<()> {
    let start = Position { timeline: 1, lsn: Lsn(0) };
    Follower::new(Shown(on_wal), start, WalSegmentSize::default(), None).follow(connection, None)
}
