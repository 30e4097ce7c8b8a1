//! The receive buffer that the blocking and the async reader share.

use std::fmt;

use crate::{Decoder, Error, Event, Result};

/// Large enough to empty a socket in one read, small enough to stay in the CPU's cache.
pub(crate) const DEFAULT_CAPACITY: usize = 256 << 10;

/// A header and one byte of CopyData.
const LEAST_CAPACITY: usize = 6;

pub(crate) struct Buffer {
    pub(crate) decoder: Decoder,
    bytes: Vec<u8>,
    /// `bytes[start..end]` has been received and not yet decoded.
    start: usize,
    end: usize,
    /// The size to return to after an oversized message.
    capacity: usize,
}

impl Buffer {
    pub(crate) fn new(capacity: usize, decoder: Decoder) -> Self {
        let capacity = capacity.max(LEAST_CAPACITY);
        Self { decoder, bytes: vec![0; capacity], start: 0, end: 0, capacity }
    }

    #[inline]
    pub(crate) fn pending(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    #[inline]
    pub(crate) fn has_event(&self) -> Result<bool> {
        Ok(self.decoder.wanted(self.pending())? <= self.end - self.start)
    }

    #[inline]
    pub(crate) fn event(&mut self) -> Result<Option<Event<'_>>> {
        let (taken, event) = self.decoder.decode(&self.bytes[self.start..self.end])?;
        self.start += taken;
        Ok(event)
    }

    /// The event that `has_event` has just promised.
    #[inline]
    pub(crate) fn promised_event(&mut self) -> Result<Event<'_>> {
        Ok(self.event()?.expect("the decoder has all the input that it wanted"))
    }

    /// Room for the next read. It is empty only when the buffer is full of events that nobody has taken.
    pub(crate) fn room(&mut self) -> Result<&mut [u8]> {
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        if self.end == self.bytes.len() {
            // Doubling only a full buffer ties memory to what has arrived, not to what was announced.
            let size =
                self.decoder.wanted(self.pending())?.clamp(self.end, self.end.saturating_mul(2));
            self.bytes.reserve_exact(size - self.end);
            self.bytes.resize(size, 0);
        } else if self.end == 0 && self.bytes.len() > self.capacity.max(DEFAULT_CAPACITY) {
            self.bytes = vec![0; self.capacity];
        }
        Ok(&mut self.bytes[self.end..])
    }

    /// Records a read into a non-empty `room`.
    pub(crate) fn received(&mut self, count: usize) -> Result<usize> {
        if count == 0 {
            return Err(Error::Eof { mid_message: self.ends_mid_message() });
        }
        self.end += count;
        Ok(count)
    }

    fn ends_mid_message(&self) -> bool {
        let (mut decoder, mut rest) = (self.decoder.clone(), self.pending());
        while let Ok((taken, Some(_))) = decoder.decode(rest) {
            rest = &rest[taken..];
        }
        !rest.is_empty() || decoder.is_mid_message()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("decoder", &self.decoder)
            .field("pending", &self.pending().len())
            .field("size", &self.bytes.len())
            .finish()
    }
}
