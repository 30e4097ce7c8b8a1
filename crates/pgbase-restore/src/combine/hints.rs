//! Tells the kernel what will be read, so that the disk works while we do. Hints never fail a run.

use std::fs::File;
use std::ops::Range;

/// How far ahead of the reads the hints go.
const WINDOW: u64 = 8 << 20;
/// The kernel cuts a longer hint short.
pub(super) const STEP: usize = 512 << 10;

/// Hints for a file that is read from front to back.
pub(super) struct ReadAhead {
    hinted: u64,
    size: u64,
}

impl ReadAhead {
    pub fn new(size: u64) -> Self {
        // The kernel's own read-ahead covers a small file.
        Self { hinted: if size <= STEP as u64 { size } else { 0 }, size }
    }

    pub fn reach(&mut self, file: &File, position: u64) {
        self.hinted = self.hinted.max(position);
        while self.hinted < self.size.min(position + WINDOW) {
            will_need(file, self.hinted..self.hinted + STEP as u64);
            self.hinted += STEP as u64;
        }
    }
}

/// Hints for scattered ranges of a file, each of at most [`STEP`] bytes.
pub(super) struct Scattered<'a, I> {
    file: &'a File,
    ranges: I,
    outstanding: u64,
}

impl<'a, I: Iterator<Item = Range<u64>>> Scattered<'a, I> {
    /// Starts reading the first of `ranges`.
    pub fn start(file: &'a File, ranges: I) -> Self {
        let mut hints = Self { file, ranges, outstanding: 0 };
        hints.consumed(0);
        hints
    }

    /// Moves the window on by `bytes` that were read.
    pub fn consumed(&mut self, bytes: u64) {
        self.outstanding = self.outstanding.saturating_sub(bytes);
        while self.outstanding < WINDOW
            && let Some(range) = self.ranges.next()
        {
            self.outstanding += range.end - range.start;
            will_need(self.file, range);
        }
    }
}

#[cfg(all(target_os = "linux", not(pgbase_portable)))]
fn will_need(file: &File, range: Range<u64>) {
    if let Some(len) = std::num::NonZeroU64::new(range.end - range.start) {
        let _ = rustix::fs::fadvise(file, range.start, Some(len), rustix::fs::Advice::WillNeed);
    }
}

#[cfg(any(not(target_os = "linux"), pgbase_portable))]
fn will_need(_: &File, _: Range<u64>) {}
