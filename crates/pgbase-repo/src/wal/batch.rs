//! `wal/pushing/FIRST-LAST`: an empty object that stands while segments are pushed side by side.
//!
//! They arrive in any order, and the server may die meanwhile. A gap among them is then no hole: the
//! server was never told that the missing segment is archived, so the archive simply ends there.

use pgbase_core::{CancelToken, Result};
use pgbase_format::{WalSegment, WalSegmentSize};

use crate::Repository;

const PUSHING: &str = "wal/pushing/";

/// A batch has at most this many segments.
pub(super) const MAX_SEGMENTS: u64 = 64;

/// Consecutive segments that one call pushes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Batch {
    pub first: WalSegment,
    pub last: WalSegment,
}

impl Batch {
    pub fn marker(self) -> String {
        format!("{PUSHING}{}-{}", self.first, self.last)
    }

    pub fn of_marker(object: &str, size: WalSegmentSize) -> Option<Self> {
        let (first, last) = object.strip_prefix(PUSHING)?.split_once('-')?;
        let parse = |name: &str| WalSegment::parse(name.as_bytes(), size);
        Some(Self { first: parse(first)?, last: parse(last)? })
    }

    /// Whether `missing` may be yet to come, on a timeline whose WAL reaches to `newest`. Once the
    /// archive has grown beyond a batch, a marker that was left behind excuses nothing.
    pub fn excuses(self, missing: WalSegment, newest: WalSegment) -> bool {
        self.first <= missing && newest <= self.last
    }
}

impl Repository {
    pub(super) fn unfinished_batches(
        &self,
        size: WalSegmentSize,
        cancel: &CancelToken,
    ) -> Result<Vec<Batch>> {
        let markers = self.storage().list(PUSHING, cancel)?;
        markers.filter_map(|it| it.map(|it| Batch::of_marker(&it.name, size)).transpose()).collect()
    }
}
