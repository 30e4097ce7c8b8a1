//! Which buffers are free, and when a writer gets a spare instead.

use std::io;

use crate::sys::{self, Buffer};

const SPARE_SIZE: usize = 64 << 10;
const MAX_QUEUED_SPARES: usize = 8;

pub(crate) struct Pool {
    /// A stack: reusing the buffer freed last leaves the ones never needed untouched.
    free: Vec<Buffer>,
    queued: usize,
    queued_spares: usize,
}

impl Pool {
    pub fn new(count: u16, size: usize) -> io::Result<Self> {
        let mut free = Buffer::ring(count, size)?;
        free.reverse();
        Ok(Self { free, queued: 0, queued_spares: 0 })
    }

    /// `None` means that a queued write will free a buffer. When open writers hold them all, none
    /// might ever come back, so the caller gets a small spare.
    pub fn take(&mut self) -> Option<io::Result<Buffer>> {
        if let Some(buffer) = self.free.pop() {
            return Some(Ok(buffer));
        }
        (self.queued == 0 && self.queued_spares < MAX_QUEUED_SPARES)
            .then(|| Buffer::spare(SPARE_SIZE.max(sys::block_size())))
    }

    pub fn put(&mut self, buffer: Buffer) {
        if !buffer.is_spare() {
            self.free.push(buffer);
        }
    }

    pub fn note_queued(&mut self, buffer: &Buffer) {
        *self.count_for(buffer) += 1;
    }

    pub fn put_written(&mut self, buffer: Buffer) {
        *self.count_for(&buffer) -= 1;
        self.put(buffer);
    }

    /// Waking a writer for each buffer costs a context switch each; a quarter at a time does not.
    pub fn worth_waking_for(&self) -> bool {
        self.free.len() * 3 >= self.queued
    }

    fn count_for(&mut self, buffer: &Buffer) -> &mut usize {
        if buffer.is_spare() { &mut self.queued_spares } else { &mut self.queued }
    }
}
