use std::fmt;

use crate::native::digits;
use crate::{Error, Lsn, Result};

/// The size of a cluster's WAL files. The default is 16 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WalSegmentSize(u32);

impl WalSegmentSize {
    /// Fails unless `bytes` is a power of two from 1 MiB to 1 GiB.
    pub fn new(bytes: u64) -> Result<Self> {
        if bytes.is_power_of_two() && (1 << 20..=1 << 30).contains(&bytes) {
            return Ok(Self(bytes as u32));
        }
        Err(Error::invalid(
            "WAL segment size",
            format!("{bytes} bytes is not a power of two from 1 MiB to 1 GiB"),
        ))
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u64 {
        self.0 as u64
    }
}

impl Default for WalSegmentSize {
    fn default() -> Self {
        Self(16 << 20)
    }
}

/// One WAL file. It displays as its file name, and sorts as names do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WalSegment {
    timeline: u32,
    start: Lsn,
    size: WalSegmentSize,
}

impl WalSegment {
    /// The segment that holds the byte at `lsn`.
    pub fn containing(timeline: u32, lsn: Lsn, size: WalSegmentSize) -> Self {
        Self { timeline, start: Lsn(lsn.0 & !(size.bytes() - 1)), size }
    }

    /// Reads a bare file name. Gives `None` unless a server with this segment size could have made it: 24 upper-case
    /// hexadecimal digits and no suffix.
    pub fn parse(name: &[u8], size: WalSegmentSize) -> Option<Self> {
        let ([timeline, high, low], []) = name.as_chunks::<8>() else { return None };
        if name.iter().any(u8::is_ascii_lowercase) {
            return None;
        }
        let timeline = digits(timeline, 16).filter(|&timeline| timeline != 0)?;
        let offset = digits(low, 16)?.checked_mul(size.0)?;
        Some(Self {
            timeline,
            start: Lsn(u64::from(digits(high, 16)?) << 32 | u64::from(offset)),
            size,
        })
    }

    /// The timeline in its name.
    pub fn timeline(&self) -> u32 {
        self.timeline
    }

    /// The position of its first byte.
    pub fn start(&self) -> Lsn {
        self.start
    }

    /// The position just past its last byte, where the next segment starts. Saturates for the last possible segment.
    pub fn end(&self) -> Lsn {
        Lsn(self.start.0.saturating_add(self.size.bytes()))
    }

    /// Its size.
    pub fn size(&self) -> WalSegmentSize {
        self.size
    }
}

impl fmt::Display for WalSegment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:08X}{:08X}{:08X}",
            self.timeline,
            self.start.0 >> 32,
            self.start.0 as u32 / self.size.0
        )
    }
}
