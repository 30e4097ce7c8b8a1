//! The names of WAL files, and of the objects that hold them.

use std::fmt;

use pgbase_core::{Result, names};
use pgbase_format::{Lsn, TimelineHistory, WalSegment, WalSegmentSize};

use super::{WAL, WalArchiveError};
use crate::Repository;

/// A file in the archive. It displays as its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum WalFile {
    /// The history of this timeline.
    History(u32),
    /// A whole segment.
    Segment(WalSegment),
    /// The segment in which a server was promoted. It has the full size, and its WAL ends somewhere.
    Partial(WalSegment),
    /// The start of a segment that was still being received.
    Snapshot {
        /// The segment.
        segment: WalSegment,
        /// How many of its bytes there are.
        length: u32,
    },
    /// A server's note of a backup. Recovery does not read it.
    BackupHistory {
        /// The segment in which the backup starts.
        segment: WalSegment,
        /// Where in that segment.
        offset: u32,
    },
}

impl WalFile {
    /// Reads the name of a file of a cluster whose segments have `size`.
    pub fn parse(name: &str, size: WalSegmentSize) -> Option<Self> {
        let parts: Vec<_> = name.split('.').collect();
        let segment = || WalSegment::parse(parts[0].as_bytes(), size);
        let offset = |text| parse_hex(text).filter(|offset| u64::from(*offset) < size.bytes());
        Some(match parts[1..] {
            [] => Self::Segment(segment()?),
            ["history"] => Self::History(parse_hex(parts[0]).filter(|timeline| *timeline > 0)?),
            ["partial"] => Self::Partial(segment()?),
            [length, "partial"] => Self::Snapshot { segment: segment()?, length: offset(length)? },
            [start, "backup"] => {
                Self::BackupHistory { segment: segment()?, offset: offset(start)? }
            }
            _ => return None,
        })
    }

    /// Reads a name that a server can have made, before the size of its segments is known. The
    /// result has the right kind and name, but not the right position.
    pub(super) fn parse_unsized(name: &str) -> Result<Self> {
        let sizes = (20..=30).filter_map(|bits| WalSegmentSize::new(1 << bits).ok());
        let mut readings = sizes.filter_map(|size| Self::parse(name, size));
        match readings.next() {
            None | Some(Self::Snapshot { .. }) => {
                Err(WalArchiveError::InvalidName(name.into()).into())
            }
            Some(file) => Ok(file),
        }
    }

    /// The segment that its name begins with. A timeline's history has none.
    pub fn segment(&self) -> Option<WalSegment> {
        match *self {
            Self::History(_) => None,
            Self::Segment(segment)
            | Self::Partial(segment)
            | Self::Snapshot { segment, .. }
            | Self::BackupHistory { segment, .. } => Some(segment),
        }
    }

    /// The segment whose WAL it holds, in whole or in part.
    pub(super) fn wal(&self) -> Option<WalSegment> {
        self.segment().filter(|_| !matches!(self, Self::BackupHistory { .. }))
    }
}

impl fmt::Display for WalFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::History(timeline) => f.write_str(&TimelineHistory::file_name(*timeline)),
            Self::Segment(segment) => write!(f, "{segment}"),
            Self::Partial(segment) => write!(f, "{segment}.partial"),
            Self::Snapshot { segment, length } => write!(f, "{segment}.{length:08X}.partial"),
            Self::BackupHistory { segment, offset } => write!(f, "{segment}.{offset:08X}.backup"),
        }
    }
}

/// Reads eight upper-case hexadecimal digits.
pub(super) fn parse_hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text, 16).ok().filter(|number| format!("{number:08X}") == text)
}

/// The following segment of the same timeline.
pub(super) fn next(segment: WalSegment) -> WalSegment {
    WalSegment::containing(segment.timeline(), segment.end(), segment.size())
}

/// The preceding segment of the same timeline.
pub(super) fn previous(segment: WalSegment) -> Option<WalSegment> {
    let last_byte = Lsn(segment.start().0.checked_sub(1)?);
    Some(WalSegment::containing(segment.timeline(), last_byte, segment.size()))
}

/// The objects for 4 GiB of one timeline, whose names share their first sixteen digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Directory {
    pub timeline: u32,
    pub log: u32,
}

impl Directory {
    pub fn of(segment: WalSegment) -> Self {
        Self { timeline: segment.timeline(), log: (segment.start().0 >> 32) as u32 }
    }

    pub fn prefix(self) -> String {
        format!("{WAL}{:08X}{:08X}/", self.timeline, self.log)
    }
}

impl Repository {
    /// The name of the object that holds `file`, as the storage has it.
    pub(super) fn wal_object(&self, file: WalFile) -> String {
        let Some(segment) = file.segment() else { return format!("{WAL}{file}") };
        let mut name = format!("{}{file}", Directory::of(segment).prefix());
        if let Some(compression) = self.settings().compression() {
            name = format!("{name}.{}", compression.codec().extension());
        }
        if self.settings().is_encrypted() {
            name += names::ENCRYPTED_SUFFIX;
        }
        name
    }

    /// The file that the object called `object` holds, if it is one of the archive's files.
    pub(super) fn wal_file(&self, object: &str, size: WalSegmentSize) -> Option<WalFile> {
        let name = object.rsplit('/').next()?;
        let ends = name.match_indices('.').map(|(end, _)| end).chain([name.len()]);
        let mut readings = ends.filter_map(|end| WalFile::parse(&name[..end], size));
        readings.find(|file| self.wal_object(*file) == object)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_survive_parsing_and_others_are_refused() {
        let segment = "0000000A00000003000000FE";
        for suffix in ["", ".partial", ".00000028.backup", ".00ABCDE8.partial"] {
            let name = format!("{segment}{suffix}");
            assert_eq!(WalFile::parse(&name, WalSegmentSize::default()).unwrap().to_string(), name);
        }
        for name in [
            "0000000B.history",
            "000000010000000000000FFF",
            "000000010000000000000003.3FFFFFF8.backup",
        ] {
            assert_eq!(WalFile::parse_unsized(name).unwrap().to_string(), name);
        }
        for suffix in [".", ".zst", ".28.backup", ".+0000028.backup", ".00000028.partial", "/x"] {
            WalFile::parse_unsized(&format!("{segment}{suffix}")).unwrap_err();
        }
        for name in ["", "00000000.history", "0000000b.history", "../0000000B.history"] {
            WalFile::parse_unsized(name).unwrap_err();
        }
    }
}
