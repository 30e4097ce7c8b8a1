//! Turns pieces of runs, cut wherever a decoder cut them, into long aligned writes.

use std::io::Read;

use dio_writer::PositionalWriter;
use pgbase_core::{Error, Result};

/// No page is larger. Only writes of whole pages bypass the page cache.
const ALIGNMENT: u64 = 64 << 10;
/// Less than this waits for more.
const WORTH_WRITING: usize = 256 << 10;

pub(super) struct Scatter {
    writer: PositionalWriter,
    /// What is yet to be written, and where.
    held: Vec<u8>,
    offset: u64,
}

impl Scatter {
    pub fn new(writer: PositionalWriter) -> Self {
        Self { writer, held: Vec::new(), offset: 0 }
    }

    /// `ends_run` says that the next piece, if there is one, does not follow on from this one.
    pub fn write(&mut self, offset: u64, bytes: &[u8], ends_run: bool) -> Result<()> {
        if self.held.is_empty() {
            self.offset = offset;
        }
        debug_assert_eq!(self.offset + self.held.len() as u64, offset);
        let end = offset + bytes.len() as u64;
        let kept = match ends_run {
            true => 0,
            false if self.held.len() + bytes.len() < WORTH_WRITING => usize::MAX,
            false => (end % ALIGNMENT) as usize,
        };
        let Some((now, later)) = bytes.len().checked_sub(kept).map(|at| bytes.split_at(at)) else {
            self.held.extend_from_slice(bytes);
            return Ok(());
        };
        let mut parts = self.held.as_slice().chain(now);
        let length = (self.held.len() + now.len()) as u64;
        self.writer.fill_at(self.offset, length, |room, _| {
            parts.read_exact(room).map_err(|cause| Error::io("gather a write", cause))
        })?;
        self.offset += length;
        self.held.clear();
        self.held.extend_from_slice(later);
        Ok(())
    }

    /// The last run must have ended.
    pub fn close(self) -> Result<()> {
        debug_assert!(self.held.is_empty());
        Ok(self.writer.close_in_background()?)
    }
}
