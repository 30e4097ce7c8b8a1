//! Where a backup's WAL ends. A position that was damaged on its way might never be reached.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pgbase_core::Result;

use super::follow::Position;
use crate::ClientError;

pub(super) struct FinishLine {
    end: OnceLock<(Position, Instant)>,
    patience: Option<Duration>,
    confirmed: AtomicBool,
}

impl FinishLine {
    pub fn new(patience: Option<Duration>) -> Self {
        Self { end: OnceLock::new(), patience, confirmed: AtomicBool::new(false) }
    }

    pub fn set(&self, end: Position) {
        self.end.get_or_init(|| (end, Instant::now()));
    }

    pub fn is_reached_at(&self, next: Position) -> bool {
        self.end.get().is_some_and(|(end, _)| next >= *end)
    }

    /// The end, if it is time to ask the server whether it has WAL that far.
    pub fn in_doubt(&self) -> Option<Position> {
        let (end, since) = self.end.get()?;
        (since.elapsed() >= self.patience? && !self.confirmed.load(Ordering::Relaxed))
            .then_some(*end)
    }

    /// Settles the doubt about `end`, given where the server's WAL ends.
    pub fn confirm(&self, end: Position, server: Position) -> Result<()> {
        if server.lsn < end.lsn || server.timeline < end.timeline {
            return Err(ClientError::protocol(format_args!(
                "the backup is said to end at {} on timeline {}, but WAL ends at {} on timeline {}",
                end.lsn, end.timeline, server.lsn, server.timeline
            )));
        }
        self.confirmed.store(true, Ordering::Relaxed);
        Ok(())
    }
}
