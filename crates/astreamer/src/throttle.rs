//! Holds chains to a rate.

use std::fmt;
use std::fs::File;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::{ByteSink, CancelToken, Flush, Member, MemberSink, Result};

/// The most idle time that can be made up for by going faster.
const MAX_CREDIT: Duration = Duration::from_millis(125);
/// A shorter debt is carried over, so that small writes do not each cost a sleep.
const MIN_SLEEP: Duration = Duration::from_millis(5);

/// A budget of bytes per second. Clones share it, so it can cover several chains together.
#[derive(Debug, Clone)]
pub struct RateLimit {
    bytes_per_second: NonZeroU64,
    /// When all bytes so far will have been paid for. `None` until the first.
    paid_at: Arc<Mutex<Option<Instant>>>,
}

impl RateLimit {
    /// A budget that starts with the first byte. A pause earns at most an eighth of a second of it.
    pub fn new(bytes_per_second: NonZeroU64) -> Self {
        Self { bytes_per_second, paid_at: Arc::default() }
    }

    /// The most to pass at once. A power of two, so that ranges stay aligned for cloning.
    fn step(&self) -> u64 {
        1 << (self.bytes_per_second.get() / 8).clamp(1, 1 << 30).ilog2()
    }

    /// Books at most one step, and returns how long to wait before passing it.
    fn book(&self, bytes: u64, now: Instant) -> Duration {
        let cost = (bytes * 1_000_000_000).div_ceil(self.bytes_per_second.get());
        let earliest = now.checked_sub(MAX_CREDIT).unwrap_or(now);
        let mut paid_at = crate::lock(&self.paid_at);
        let due = paid_at.unwrap_or(now).max(earliest) + Duration::from_nanos(cost);
        *paid_at = Some(due);
        due.saturating_duration_since(now)
    }
}

/// Slows a stream, or the contents of members, to a [`RateLimit`] by blocking.
pub struct Throttle<S: ?Sized> {
    limit: RateLimit,
    cancel: CancelToken,
    next: Box<S>,
}

impl<S: ?Sized> Throttle<S> {
    /// Long writes are passed on in pieces. Setting `cancel` ends a wait at once, with an error.
    pub fn new(limit: RateLimit, cancel: &CancelToken, next: Box<S>) -> Self {
        Self { limit, cancel: cancel.clone(), next }
    }

    fn pay(&self, bytes: u64) -> Result<()> {
        match self.limit.book(bytes, Instant::now()) {
            wait if wait < MIN_SLEEP => self.cancel.check(),
            wait => self.cancel.sleep(wait),
        }
    }

    fn pass(&mut self, bytes: &[u8], give: fn(&mut S, &[u8]) -> Result<()>) -> Result<()> {
        bytes.chunks(self.limit.step() as usize).try_for_each(|piece| {
            self.pay(piece.len() as u64)?;
            give(&mut self.next, piece)
        })
    }
}

impl<S: ?Sized> fmt::Debug for Throttle<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Throttle").field("limit", &self.limit).finish_non_exhaustive()
    }
}

impl<S: ByteSink + ?Sized> ByteSink for Throttle<S> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.pass(bytes, S::write)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.next.flush(how)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}

impl<S: MemberSink + ?Sized> MemberSink for Throttle<S> {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.next.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.pass(bytes, S::data)
    }

    fn data_from(&mut self, file: &File, mut range: Range<u64>) -> Result<()> {
        while !range.is_empty() {
            let length = self.limit.step().min(range.end - range.start);
            self.pay(length)?;
            self.next.data_from(file, range.start..range.start + length)?;
            range.start += length;
        }
        Ok(())
    }

    fn end(&mut self) -> Result<()> {
        self.next.end()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clones_share_a_budget_and_a_pause_earns_little() {
        let limit = RateLimit::new(NonZeroU64::new(1000).unwrap());
        let (start, ms) = (Instant::now(), Duration::from_millis);
        assert_eq!(limit.book(50, start), ms(50));
        assert_eq!(limit.clone().book(50, start), ms(100));
        assert_eq!(limit.book(50, start + ms(120)), ms(30));
        let later = start + ms(60_000);
        assert_eq!([0; 3].map(|_| limit.book(60, later)), [ms(0), ms(0), ms(55)]);
    }
}
