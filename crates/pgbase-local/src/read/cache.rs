//! Reads a file, and leaves the page cache as it was.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::kernel::{self, Hint};

/// Pages are given back in steps that no large folio straddles, since those would stay.
const RELEASE_STEP: u64 = 8 << 20;

enum Policy {
    /// These ranges were not cached at the start, and are dropped once read.
    Restore { uncached: Vec<Range<u64>>, released: u64 },
    /// The kernel drops what it fetches. Second best: it can fetch a large folio several times,
    /// and keeps what it was asked to prefetch.
    Uncached,
    /// There is no way to tell the database's pages from ours, so all stay.
    Keep,
}

/// A file that is being read. The pages that this brings into the page cache are dropped again.
pub(super) struct CacheNeutralFile<'a> {
    file: &'a File,
    policy: Policy,
}

impl<'a> CacheNeutralFile<'a> {
    pub fn new(file: &'a File, status: &Metadata, pattern: Hint) -> Self {
        let policy = match kernel::uncached_ranges(file, status) {
            Some(uncached) => Policy::Restore { uncached, released: 0 },
            None => Policy::Uncached,
        };
        let opened = Self { file, policy };
        if !opened.is_all_cached() {
            kernel::advise(file, 0..0, pattern);
        }
        opened
    }

    pub fn is_all_cached(&self) -> bool {
        matches!(&self.policy, Policy::Restore { uncached, .. } if uncached.is_empty())
    }

    /// Whether what was read stays in the cache.
    pub fn leaves_traces(&self) -> bool {
        matches!(self.policy, Policy::Keep)
    }

    /// Starts reading what is missing of `range`.
    pub fn prefetch(&self, range: Range<u64>) {
        match self.policy {
            Policy::Restore { .. } => self.advise_uncached(range, Hint::WillNeed),
            Policy::Uncached => {}
            Policy::Keep => kernel::advise(self.file, range, Hint::WillNeed),
        }
    }

    /// Fills `buffer`, going on after a short read. Returns less only at the end of the file.
    pub fn read(&mut self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        fill(buffer, offset, |buffer, offset| {
            if let Policy::Uncached = self.policy {
                match kernel::read_uncached(self.file, buffer, offset).map_err(|e| (e.kind(), e)) {
                    Err((ErrorKind::Unsupported | ErrorKind::InvalidInput, _)) => {
                        self.policy = Policy::Keep;
                    }
                    outcome => return outcome.map_err(|(_, error)| error),
                }
            }
            self.file.read_at(buffer, offset)
        })
    }

    /// Says that nothing before `offset` will be read again.
    pub fn release_before(&mut self, offset: u64) {
        let end = offset - offset % RELEASE_STEP;
        if let Policy::Restore { released, .. } = &mut self.policy
            && *released < end
        {
            let start = std::mem::replace(released, end);
            self.advise_uncached(start..end, Hint::DontNeed);
        }
    }

    fn advise_uncached(&self, range: Range<u64>, hint: Hint) {
        let Policy::Restore { uncached, .. } = &self.policy else { return };
        let from = uncached.partition_point(|gap| gap.end <= range.start);
        for gap in uncached[from..].iter().take_while(|gap| gap.start < range.end) {
            kernel::advise(self.file, gap.start.max(range.start)..gap.end.min(range.end), hint);
        }
    }
}

impl Drop for CacheNeutralFile<'_> {
    fn drop(&mut self) {
        if let Policy::Restore { released, .. } = self.policy {
            self.advise_uncached(released..u64::MAX, Hint::DontNeed);
        }
    }
}

/// Calls `read` until `buffer` is full or the file ends.
pub(crate) fn fill(
    buffer: &mut [u8],
    offset: u64,
    mut read: impl FnMut(&mut [u8], u64) -> io::Result<usize>,
) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() {
        match read(&mut buffer[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_interrupted_reads_are_continued() {
        let (source, mut calls) = (pgbase_testkit::noise(1, 1000), 0);
        let mut buffer = [0; 2000];
        let filled = fill(&mut buffer, 10, |buffer, offset| {
            calls += 1;
            if calls % 3 == 0 {
                return Err(ErrorKind::Interrupted.into());
            }
            io::Read::read(&mut &source[offset as usize..], &mut buffer[..7])
        });
        assert_eq!(buffer[..filled.unwrap()], source[10..]);
    }
}
