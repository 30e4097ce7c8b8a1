//! Writing into a file by position.

use std::fmt;
use std::sync::Arc;

use crate::error::Action;
use crate::file::{OpenFile, Step};
use crate::job::Job;
use crate::ring::unfit;
use crate::scheduler::Scheduler;
use crate::sys::{self, Buffer};
use crate::{Error, Result, Ring};

/// Writes at any offsets of a file, from any number of threads; from [`Ring::positional`].
///
/// Where writes overlap, one made after another has returned wins. Writes of whole pages at page
/// boundaries are direct. Others go through the page cache, and each switch between the two kinds
/// waits for the file's queued writes.
///
/// As with [`Writer`](crate::Writer), a failure shows at a later call. Dropping it closes the file
/// in the background, behind its writes, and [`Ring::drain`] gives the outcome.
pub struct PositionalWriter {
    file: Arc<OpenFile>,
    large: bool,
    closed: bool,
    /// Last, as dropping it may wait for the file.
    _ring: Ring,
}

/// Returns a buffer to the ring if the caller's code fails or panics.
struct BufferGuard<'a>(&'a Scheduler, Option<Buffer>);

impl Drop for BufferGuard<'_> {
    fn drop(&mut self) {
        if let Some(buffer) = self.1.take() {
            self.0.release(buffer);
        }
    }
}

impl PositionalWriter {
    pub(crate) fn new(ring: Ring, file: Arc<OpenFile>, large: bool) -> Self {
        Self { file, large, closed: false, _ring: ring }
    }

    /// Queues `bytes` to be written at `offset`, growing the file if they end past it.
    ///
    /// Blocks while every buffer is queued. Fails with the ring's first error, or if the range
    /// lies beyond what any file can hold.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.fill_at(offset, bytes.len() as u64, |buffer, position| {
            buffer.copy_from_slice(&bytes[(position - offset) as usize..][..buffer.len()]);
            Ok(())
        })
    }

    /// Writes `len` bytes at `offset` without the copy that `write_at` makes. `read` is called for
    /// each piece in order, with a buffer that it must fill whole and the piece's offset in this
    /// file.
    ///
    /// An error from `read` is passed on, with the earlier pieces still queued. Blocks and fails
    /// as `write_at` does.
    pub fn fill_at<E: From<Error>>(
        &self,
        mut offset: u64,
        len: u64,
        mut read: impl FnMut(&mut [u8], u64) -> Result<(), E>,
    ) -> Result<(), E> {
        let scheduler = &*self.file.scheduler;
        scheduler.check()?;
        let end = offset.checked_add(len).filter(|&end| i64::try_from(end).is_ok());
        let end = end.ok_or_else(|| self.file.error(Action::Write, unfit("offset too large")))?;
        let block = sys::block_size() as u64;
        while offset < end {
            let mut guard = BufferGuard(scheduler, None);
            let buffer = guard.1.insert(scheduler.buffer(&self.file)?);
            // Ending a piece on a boundary aligns the rest of a long write.
            let len = (end - offset).min(buffer.len() as u64 - offset % block);
            read(&mut buffer[..len as usize], offset)?;

            let aligned = offset.is_multiple_of(block) && len.is_multiple_of(block);
            let direct = aligned && self.large && self.file.volume.is_direct();
            if let Some(buffer) = guard.1.take() {
                let (file, len) = (Arc::clone(&self.file), len as usize);
                let job = Job { file, buffer, len, offset, direct, reserve: false };
                scheduler.submit_in_order(job)?;
            }
            scheduler.check()?;
            offset += len;
        }
        Ok(())
    }

    /// Blocks until the writes so far can be read from the file, as before changing the same
    /// bytes by other means. Fails with the ring's first error.
    pub fn flush(&mut self) -> Result<()> {
        self.file.scheduler.wait_until_idle(&self.file)
    }

    /// Blocks until the writes so far are durable. A failure is final, and fails the ring.
    pub fn sync(&mut self) -> Result<()> {
        self.file.scheduler.check()?;
        self.file.scheduler.then(&self.file, Step::Flush { length: None, durable: true });
        self.flush()
    }

    /// Queues the close behind the writes, as [`Writer::close_in_background`](crate::Writer::close_in_background) does.
    pub fn close_in_background(mut self) -> Result<()> {
        self.file.scheduler.wait_for_room_to_close()?;
        self.queue_close();
        Ok(())
    }

    /// Closes and blocks for this file, as [`Writer::finish`](crate::Writer::finish) does.
    pub fn finish(mut self) -> Result<()> {
        self.file.scheduler.check()?;
        self.file.leave_batch();
        self.queue_close();
        self.flush()
    }

    /// Closes without the writes that are still queued, so each write since the last flush or sync
    /// may or may not have happened. Does not fail the ring.
    pub fn discard(mut self) {
        self.file.abandon();
        self.queue_close();
    }

    fn queue_close(&mut self) {
        self.closed = true;
        self.file.scheduler.then(&self.file, Step::Close { length: None, straight: false });
    }
}

impl Drop for PositionalWriter {
    fn drop(&mut self) {
        if !self.closed {
            self.file.note_dropped();
            self.queue_close();
        }
    }
}

impl fmt::Debug for PositionalWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PositionalWriter").field("name", &self.file.name).finish_non_exhaustive()
    }
}
