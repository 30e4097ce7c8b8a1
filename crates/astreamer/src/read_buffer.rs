//! Memory for the kernel to copy a file's pages into.

use std::ops::{Deref, DerefMut, Range};

const PAGE: usize = 4096;

/// Zeros that begin at a page boundary.
///
/// A large `Vec` begins 16 bytes past one, and on AMD's Zen 3 a read into it takes five times as
/// long.
#[derive(Debug)]
pub struct ReadBuffer {
    memory: Vec<u8>,
    aligned: Range<usize>,
}

impl ReadBuffer {
    /// A buffer of `len` bytes.
    pub fn new(len: usize) -> Self {
        let memory = vec![0; len + PAGE];
        let start = memory.as_ptr().addr().wrapping_neg() % PAGE;
        Self { memory, aligned: start..start + len }
    }
}

impl Deref for ReadBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.aligned.clone()]
    }
}

impl DerefMut for ReadBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.aligned.clone()]
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_length_is_aligned() {
        for len in [0, 1, 5000, 1 << 20] {
            let buffer = super::ReadBuffer::new(len);
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % super::PAGE), (len, 0));
        }
    }
}
