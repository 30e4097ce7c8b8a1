use std::fmt;
use std::str::FromStr;

use crate::error::quote;
use crate::native::digits;
use crate::{Error, Result, WalSegment, WalSegmentSize};

/// A position in the write-ahead log, in bytes. As text it is two hexadecimal halves, such as `1/A00028`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u64);

impl Lsn {
    /// Reads the text form. Fails unless it is two runs of one to eight hexadecimal digits around a slash.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let mut halves = text
            .split(|&byte| byte == b'/')
            .map(|half| digits(half, 16).filter(|_| half.len() <= 8));
        match (halves.next(), halves.next(), halves.next()) {
            (Some(Some(high)), Some(Some(low)), None) => {
                Ok(Self(u64::from(high) << 32 | u64::from(low)))
            }
            _ => Err(Error::invalid("LSN", format!("{} is not of the form 0/1A2B3C", quote(text)))),
        }
    }
}

/// Fails unless the text is two hexadecimal numbers with a slash between them.
impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text.as_bytes())
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl fmt::Debug for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lsn({self})")
    }
}

/// A stretch of WAL on one timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WalRange {
    /// The timeline.
    pub timeline: u32,
    /// Where the first record begins.
    pub start: Lsn,
    /// Just past the last record.
    pub end: Lsn,
}

impl WalRange {
    /// The WAL of `timeline` from `start` up to, and not including, `end`.
    pub const fn new(timeline: u32, start: Lsn, end: Lsn) -> Self {
        Self { timeline, start, end }
    }

    /// The segments that hold a byte of the range, in order.
    pub fn segments(&self, size: WalSegmentSize) -> impl Iterator<Item = WalSegment> + use<> {
        let Self { timeline, start, end } = *self;
        let numbers =
            if start < end { start.0 / size.bytes()..end.0.div_ceil(size.bytes()) } else { 0..0 };
        numbers
            .map(move |number| WalSegment::containing(timeline, Lsn(number * size.bytes()), size))
    }
}

impl fmt::Display for WalRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {} on timeline {}", self.start, self.end, self.timeline)
    }
}
