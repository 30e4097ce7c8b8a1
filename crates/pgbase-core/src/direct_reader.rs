//! Reads the cold parts of a large file past the page cache.

use std::fs::File;
use std::ops::Range;

use dio_writer::DirectBuffer;

/// The kernel cuts one read of this size into requests that are all in flight at once.
const WINDOW: u64 = 4 << 20;
/// What direct reads must start and end on.
const ALIGNMENT: u64 = 4096;

/// Speeds up one pass over a long range of a file that is not in the page cache.
///
/// Direct reads keep the disk's queue full whatever its read-ahead setting, take a fraction of the
/// CPU time that filling the cache does, and push nothing out of it. What is cached, and all on a
/// system or file system without the means, is left to ordinary reads. It takes 4 MiB once it is used.
#[derive(Debug, Default)]
pub struct DirectReader {
    buffer: Option<DirectBuffer>,
    /// The part of the file that is in the buffer.
    held: Range<u64>,
    /// From the end of what is left to ordinary reads, to the end of the pass.
    ahead: Range<u64>,
}

impl DirectReader {
    /// Begins a pass over `range` of a file, and forgets any earlier one.
    pub fn start(&mut self, range: Range<u64>) {
        let is_long = range.end.saturating_sub(range.start) >= WINDOW;
        (self.held, self.ahead) = (0..0, if is_long { range } else { 0..0 });
    }

    /// Some bytes of the pass from `offset` on, or `None` if the caller is to read there itself.
    /// That is also how it learns of an error. No other thread may be using `file`.
    pub fn read(&mut self, file: &File, offset: u64) -> Option<&[u8]> {
        if !self.held.contains(&offset) {
            self.fill(file, offset)?;
        }
        let part = (offset - self.held.start) as usize..(self.held.end - self.held.start) as usize;
        Some(&self.buffer.as_ref()?[part])
    }

    /// Fills the front of `buffer` from `offset` as far as [`read`](Self::read) goes, and says how far.
    pub fn copy(&mut self, file: &File, offset: u64, buffer: &mut [u8]) -> usize {
        let mut filled = 0;
        while filled < buffer.len()
            && let Some(bytes) = self.read(file, offset + filled as u64)
        {
            let length = bytes.len().min(buffer.len() - filled);
            buffer[filled..][..length].copy_from_slice(&bytes[..length]);
            filled += length;
        }
        filled
    }

    fn fill(&mut self, file: &File, offset: u64) -> Option<()> {
        if !self.ahead.contains(&offset) {
            return None;
        }
        let start = offset - offset % ALIGNMENT;
        let end = self.ahead.end.min(start.saturating_add(WINDOW));
        (self.held, self.ahead.start) = (0..0, end);
        if !kernel::is_cold(file, start..end) {
            return None;
        }
        if self.buffer.is_none() {
            self.buffer = DirectBuffer::new(WINDOW as usize).ok();
        }
        let buffer = self.buffer.as_mut()?;
        let length = (end - start).next_multiple_of(ALIGNMENT) as usize;
        let read = kernel::read_directly(file, &mut buffer[..length], start).unwrap_or(0) as u64;
        if start + read <= offset {
            self.ahead = 0..0;
            return None;
        }
        self.held = start..end.min(start + read);
        Some(())
    }
}

#[cfg(all(target_os = "linux", not(pgbase_portable)))]
mod kernel {
    use std::hash::{BuildHasher, RandomState};
    use std::io::IoSliceMut;

    use rustix::fs::{Advice, OFlags, fadvise, fcntl_getfl, fcntl_setfl};
    use rustix::io::{Errno, ReadWriteFlags, pread, preadv2};

    use super::*;

    /// Judges by one page. Asking fetches that page, so each pass asks about another one.
    pub fn is_cold(file: &File, range: Range<u64>) -> bool {
        // Read-ahead from the window before may reach into the first half.
        let half = (range.end - range.start).div_ceil(2);
        let offset = range.end - 1 - RandomState::new().hash_one(()) % half;
        let _ = fadvise(file, 0, None, Advice::Random);
        let read = preadv2(file, &mut [IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT);
        let _ = fadvise(file, 0, None, Advice::Sequential);
        read == Err(Errno::AGAIN)
    }

    pub fn read_directly(file: &File, buffer: &mut [u8], offset: u64) -> Option<usize> {
        let flags = fcntl_getfl(file).ok()?;
        fcntl_setfl(file, flags | OFlags::DIRECT).ok()?;
        let read = pread(file, buffer, offset);
        fcntl_setfl(file, flags).and(read).ok()
    }
}

#[cfg(any(not(target_os = "linux"), pgbase_portable))]
mod kernel {
    use super::*;

    pub fn is_cold(_: &File, _: Range<u64>) -> bool {
        false
    }

    pub fn read_directly(_: &File, _: &mut [u8], _: u64) -> Option<usize> {
        None
    }
}
