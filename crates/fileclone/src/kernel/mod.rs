//! The system calls that a file system may lack or get wrong.

use std::fs::File;

use rustix::io::{Errno, Result};

#[cfg(all(
    target_os = "linux",
    not(any(target_arch = "sparc", target_arch = "sparc64", pgbase_portable))
))]
mod linux;

/// The running kernel.
pub(crate) struct Host;

/// The defaults are those of a system that has none of these calls.
pub(crate) trait Kernel {
    /// What the offsets and the length of a range clone must be multiples of.
    fn clone_unit(&self, _file: &File) -> u64 {
        4096
    }

    fn clone_file(&self, _from: &File, _to: &File) -> Result<()> {
        Err(Errno::NOSYS)
    }

    fn clone_range(&self, _from: &File, _to: &File, _span: Span) -> Result<()> {
        Err(Errno::NOSYS)
    }

    /// Copies the start of the span, and returns how many bytes that was.
    fn copy_range(&self, _from: &File, _to: &File, _span: Span) -> Result<u64> {
        Err(Errno::NOSYS)
    }

    /// The first offset from `offset` on that holds data. Moves the file's position.
    fn seek_data(&self, _file: &File, _offset: u64) -> Result<u64> {
        Err(Errno::NOSYS)
    }

    /// The first offset from `offset` on that is in a hole, or the end. Moves the file's position.
    fn seek_hole(&self, _file: &File, _offset: u64) -> Result<u64> {
        Err(Errno::NOSYS)
    }

    fn punch_hole(&self, _file: &File, _offset: u64, _length: u64) -> Result<()> {
        Err(Errno::NOSYS)
    }
}

#[cfg(not(all(
    target_os = "linux",
    not(any(target_arch = "sparc", target_arch = "sparc64", pgbase_portable))
)))]
impl Kernel for Host {}

/// Bytes of the source, and where they go in the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub from: u64,
    pub to: u64,
    pub length: u64,
}

impl Span {
    pub fn is_empty(self) -> bool {
        self.length == 0
    }

    pub fn source_end(self) -> u64 {
        self.from + self.length
    }

    pub fn destination_end(self) -> u64 {
        self.to + self.length
    }

    /// The first `length` bytes at most.
    pub fn take(self, length: u64) -> Self {
        Self { length: length.min(self.length), ..self }
    }

    /// What follows the first `length` bytes.
    pub fn skip(self, length: u64) -> Self {
        let length = length.min(self.length);
        Self { from: self.from + length, to: self.to + length, length: self.length - length }
    }
}
