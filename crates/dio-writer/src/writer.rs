//! Writing a file from its start to its end.

use std::sync::Arc;
use std::{fmt, io, mem};

use crate::error::Action;
use crate::file::{OpenFile, Step};
use crate::job::Job;
use crate::ring::unfit;
use crate::sys::{self, Buffer};
use crate::{Error, Result, Ring, SMALL_FILE};

/// Up to this size, copying a file for another thread to write costs less than writing it.
const MAX_HELD: u64 = 64 << 10;

/// Writes one new file in order, from [`Ring::writer`] or [`Ring::create`].
///
/// Data is copied into the ring and written in the background, so a failure shows at a later call,
/// here or on another of the ring's writers. Calls block while every buffer is queued.
///
/// Dropping it closes the file in the background with all that was appended, and [`Ring::drain`]
/// gives the outcome. Only [`discard`](Self::discard) and a failure throw data away.
///
/// With the `tokio` feature it is an `AsyncWrite`, whose `shutdown` is `finish`.
pub struct Writer {
    pub(crate) file: Arc<OpenFile>,
    pub(crate) phase: Phase,
    route: Route,
    buffer: Option<Buffer>,
    filled: usize,
    length: u64,
    /// Everything so far is kept in memory, for another thread to write.
    holding: bool,
    /// The partial block at the end of a flush, with which the next aligned write must begin.
    carry: Vec<u8>,
    /// Last, as dropping it may wait for the file.
    _ring: Ring,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Phase {
    Open,
    /// A flush is queued, and nothing may be written until it is done.
    Flushing,
    Closed,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// Said to be small: written by the caller's thread, without a buffer.
    Straight,
    /// Said to be small, but in need of a buffer after all. Its offsets may be unaligned.
    Cached,
    /// Of unknown size, and small so far.
    Undecided,
    Large,
}

impl Writer {
    pub(crate) fn new(ring: Ring, file: Arc<OpenFile>, size: Option<u64>) -> Self {
        let route = match size {
            None => Route::Undecided,
            Some(size) if size < SMALL_FILE => Route::Straight,
            Some(_) => Route::Large,
        };
        let (phase, carry) = (Phase::Open, Vec::new());
        let holding = size.is_some_and(|size| size <= MAX_HELD) && file.is_batched();
        Self { file, phase, route, buffer: None, filled: 0, length: 0, holding, carry, _ring: ring }
    }

    /// Adds all of `bytes` to the file. Fails with the ring's first error.
    pub fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.ready()?;
        let end = self.length + bytes.len() as u64;
        if self.route == Route::Straight && end < SMALL_FILE {
            self.holding &= end <= MAX_HELD;
            if self.holding {
                self.file.hold(bytes);
            } else {
                self.file.write_straight(bytes, self.length)?;
            }
            self.length = end;
            return Ok(());
        }
        while !bytes.is_empty() {
            self.wait_for_buffer()?;
            bytes = &bytes[self.copy_in(bytes)..];
        }
        Ok(())
    }

    /// Lends the free part of a buffer to `read`, and appends as many bytes as it says it put at
    /// the start, saving the copy that `append` makes. Returns that number.
    ///
    /// The slice is never empty, and holds stale data. An error from `read` is passed on and
    /// appends nothing. Blocks and fails as `append` does.
    ///
    /// ```
    /// # use std::io::Read;
    /// # let dir = tempfile::tempdir()?;
    /// # let mut source = &b"some bytes"[..];
    /// let mut writer = dio_writer::Ring::new()?.create(dir.path().join("copy"), None)?;
    /// while writer.fill(|buffer| source.read(buffer))? > 0 {}
    /// writer.finish()?;
    /// # assert_eq!(std::fs::read(dir.path().join("copy"))?, b"some bytes");
    /// # std::io::Result::Ok(())
    /// ```
    pub fn fill<E: From<Error>>(
        &mut self,
        read: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        self.ready()?;
        self.wait_for_buffer()?;
        let room = self.room();
        let limit = room.len();
        let count = read(room)?;
        if count > limit {
            let cause = unfit("more bytes were reported than the buffer holds");
            return Err(self.file.error(Action::Write, cause).into());
        }
        self.advance(count);
        Ok(count)
    }

    /// Blocks until everything appended so far is durable; writing can go on afterwards. The
    /// file's entry in its directory is left to the caller.
    ///
    /// Until it is closed, a file that was given a size may have zeros after the data, up to that
    /// size. A failure is final, and fails the ring.
    pub fn sync(&mut self) -> Result<()> {
        self.flush_and_wait(true)
    }

    /// Queues the last write, the cut to the true length and the close. Their outcome comes from
    /// [`Ring::drain`]; this fails only with an earlier error, and then discards the file.
    ///
    /// Returns at once, unless 128 files (or a quarter of the descriptor limit) are closing.
    pub fn close_in_background(mut self) -> Result<()> {
        self.close_in_place()
    }

    /// Closes, and blocks until this file is complete, or fails with the ring's first error. The
    /// file is durable only under [`Builder::sync_on_close`](crate::Builder::sync_on_close).
    pub fn finish(mut self) -> Result<()> {
        self.file.leave_batch();
        self.close_in_place()?;
        self.file.scheduler.wait_until_idle(&self.file)
    }

    /// Gives up the file: in the background, queued writes are skipped and it is cut back to its
    /// length at the last flush or sync. [`Ring::drain`] before reusing it. Does not fail the ring.
    pub fn discard(mut self) {
        if self.phase != Phase::Closed {
            self.file.abandon();
            self.filled = 0;
            self.queue_close();
        }
    }

    fn close_in_place(&mut self) -> Result<()> {
        if self.phase != Phase::Closed {
            self.ready()?;
            self.file.scheduler.wait_for_room_to_close()?;
            self.queue_close();
        }
        self.file.scheduler.check()
    }

    fn flush_and_wait(&mut self, durable: bool) -> Result<()> {
        self.ready()?;
        self.queue_flush(durable);
        self.ready()
    }

    /// Waits out a flush, and fails unless the writer can take data.
    fn ready(&mut self) -> Result<()> {
        if self.phase == Phase::Flushing {
            self.file.scheduler.wait_until_idle(&self.file)?;
            self.phase = Phase::Open;
        }
        self.check_open()
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.file.scheduler.check()?;
        if self.phase == Phase::Closed {
            return Err(self.file.error(Action::Write, unfit("it has been shut down")));
        }
        Ok(())
    }

    fn wait_for_buffer(&mut self) -> Result<()> {
        if !self.has_buffer() {
            self.file.scheduler.check()?;
            let buffer = self.file.scheduler.buffer(&self.file)?;
            self.adopt(buffer);
        }
        Ok(())
    }

    pub(crate) fn has_buffer(&self) -> bool {
        self.buffer.is_some()
    }

    pub(crate) fn adopt(&mut self, mut buffer: Buffer) {
        if self.route == Route::Straight {
            self.route = Route::Cached;
            self.file.leave_batch();
        }
        self.filled = self.carry.len();
        buffer[..self.filled].copy_from_slice(&self.carry);
        self.carry.clear();
        self.buffer = Some(buffer);
    }

    fn room(&mut self) -> &mut [u8] {
        self.buffer.as_mut().map_or(&mut [], |buffer| &mut buffer[self.filled..])
    }

    /// Appends as much as the current buffer takes.
    pub(crate) fn copy_in(&mut self, bytes: &[u8]) -> usize {
        let direct = self.file.volume.is_direct();
        let room = self.room();
        let count = room.len().min(bytes.len());
        sys::copy_to_cold(&mut room[..count], &bytes[..count], direct);
        self.advance(count);
        count
    }

    fn advance(&mut self, count: usize) {
        self.filled += count;
        self.length += count as u64;
        if self.room().is_empty() {
            self.submit();
        }
    }

    fn submit(&mut self) {
        let Some(mut buffer) = self.buffer.take() else { return };
        let filled = mem::take(&mut self.filled);
        if filled == 0 {
            return self.file.scheduler.release(buffer);
        }
        if self.route == Route::Undecided && (filled == buffer.len() || self.length >= SMALL_FILE) {
            self.route = Route::Large;
        }
        let block = sys::block_size();
        if self.route != Route::Cached && self.phase == Phase::Flushing {
            self.carry.extend_from_slice(&buffer[filled - filled % block..filled]);
        }
        let reserve = self.route == Route::Large;
        let direct = reserve && self.file.volume.is_direct();
        let len = if direct { filled.next_multiple_of(block) } else { filled };
        buffer[filled..len].fill(0);
        let (file, offset) = (Arc::clone(&self.file), self.length - filled as u64);
        self.file.scheduler.submit(Job { file, buffer, len, offset, direct, reserve });
    }

    pub(crate) fn queue_flush(&mut self, durable: bool) {
        (self.phase, self.holding) = (Phase::Flushing, false);
        self.submit();
        self.file.scheduler.then(&self.file, Step::Flush { length: Some(self.length), durable });
    }

    pub(crate) fn queue_close(&mut self) {
        self.phase = Phase::Closed;
        self.submit();
        let straight = self.route == Route::Straight && self.length > 0;
        self.file.scheduler.then(&self.file, Step::Close { length: Some(self.length), straight });
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.phase != Phase::Closed {
            self.file.note_dropped();
            self.queue_close();
        }
    }
}

/// `flush` blocks until the data so far can be read from the file, and does not make it durable.
impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(self.flush_and_wait(false)?)
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer")
            .field("name", &self.file.name)
            .field("length", &self.length)
            .finish_non_exhaustive()
    }
}
