//! Hints for a file that is written through the page cache, without a [`Ring`](crate::Ring).
//!
//! They cannot fail: the writes and syncs that follow report what is wrong.

use std::fs::File;
use std::ops::Range;

use crate::sys;

/// Allocates the first `size` bytes of `file` in one step, on a file system where a ring would.
/// A shorter file may grow to that size.
pub fn preallocate(file: &File, size: u64) {
    if sys::probe(file).preallocate {
        let _ = sys::preallocate(file, 0..size);
    }
}

/// Starts writing `range` of `file` to the disk, so that a later sync has less to wait for. The
/// bytes stay in the page cache.
pub fn start_write_back(file: &File, range: Range<u64>) {
    if !range.is_empty() {
        let _ = sys::start_write_back(file, range);
    }
}
