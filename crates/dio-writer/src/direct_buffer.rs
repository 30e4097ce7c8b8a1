//! Memory for direct reads, which gain from the same kind as the ring's writes do.

use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use crate::sys;

/// Zeros that are aligned for direct I/O, and that lie in huge pages where the system gives them.
///
/// A disk takes only so many pieces of memory in one request, so small pages make its requests small.
/// Unlike the heap's memory, this goes back to the system when it is dropped.
pub struct DirectBuffer(sys::Buffer);

impl DirectBuffer {
    /// A buffer of `len` bytes. It costs memory only once it is used.
    pub fn new(len: usize) -> io::Result<Self> {
        Ok(Self(sys::Buffer::ring(1, len)?.remove(0)))
    }
}

impl Deref for DirectBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for DirectBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl fmt::Debug for DirectBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DirectBuffer").field("len", &self.len()).finish()
    }
}
