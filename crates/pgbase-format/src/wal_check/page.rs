//! The header that starts each WAL page.

use super::WalFaultKind;
use crate::control::is_page_size;
use crate::native::{u16_at, u32_at, u64_at};
use crate::{Lsn, WalSegment};

pub(super) const SHORT_HEADER: usize = 24;
/// A segment's first page also describes the cluster.
pub(super) const LONG_HEADER: usize = 40;

/// PostgreSQL 13 to 18.
const MAGICS: [u16; 6] = [0xD106, 0xD10D, 0xD110, 0xD113, 0xD116, 0xD118];

const CONTINUES: u16 = 1;
const IS_LONG: u16 = 2;
const OVERWRITES: u16 = 8;
const KNOWN_FLAGS: u16 = 0xF;

/// What a page's payload starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Opening {
    /// A new record.
    Record,
    /// The rest of an earlier record, of which this many bytes are still to come.
    Rest(u32),
    /// A new record, written after a crash over the place where an unfinished one would have gone on.
    Overwrite,
}

/// What every page of an unbroken stretch of WAL has in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    pub(super) magic: u16,
    system_identifier: u64,
    pub(super) page_size: u32,
}

impl Identity {
    /// Reads a segment's long header.
    pub(super) fn read(
        header: &[u8],
        segment: WalSegment,
        expected: Option<u64>,
    ) -> Result<Self, WalFaultKind> {
        let magic = u16_at(header, 0);
        check_magic(header, MAGICS.contains(&magic))?;
        let (system_identifier, segment_size, page_size) =
            (u64_at(header, 24), u32_at(header, 32), u32_at(header, 36));
        if expected.is_some_and(|expected| expected != system_identifier) {
            return Err(WalFaultKind::SystemIdentifier(system_identifier));
        }
        if u64::from(segment_size) != segment.size().bytes() {
            return Err(WalFaultKind::SegmentSize(segment_size));
        }
        if !is_page_size(page_size) {
            return Err(WalFaultKind::PageHeader);
        }
        Ok(Self { magic, system_identifier, page_size })
    }

    /// Checks that this segment can follow an `earlier` one.
    pub(super) fn follows(self, earlier: Self) -> Result<(), WalFaultKind> {
        if self.magic != earlier.magic {
            Err(WalFaultKind::PageMagic(self.magic))
        } else if self.system_identifier != earlier.system_identifier {
            Err(WalFaultKind::SystemIdentifier(self.system_identifier))
        } else if self.page_size != earlier.page_size {
            Err(WalFaultKind::PageHeader)
        } else {
            Ok(())
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Page {
    pub(super) timeline: u32,
    pub(super) opening: Opening,
}

impl Page {
    /// Reads the header of the page at `address`, checking all that does not depend on the pages before it.
    pub(super) fn read(
        header: &[u8],
        address: u64,
        segment: WalSegment,
        identity: Identity,
    ) -> Result<Self, WalFaultKind> {
        check_magic(header, u16_at(header, 0) == identity.magic)?;
        let (flags, timeline, found, rest) =
            (u16_at(header, 2), u32_at(header, 4), u64_at(header, 8), u32_at(header, 16));
        if found != address {
            return Err(WalFaultKind::PageAddress(Lsn(found)));
        }
        // A timeline's first segment starts with pages that it took over from older ones.
        if !(1..=segment.timeline()).contains(&timeline) {
            return Err(WalFaultKind::PageTimeline(timeline));
        }
        if flags & !KNOWN_FLAGS != 0 || (flags & IS_LONG != 0) != (address == segment.start().0) {
            return Err(WalFaultKind::PageHeader);
        }
        let opening = match (flags & (CONTINUES | OVERWRITES), rest) {
            (0, 0) => Opening::Record,
            (CONTINUES, 1..) => Opening::Rest(rest),
            (OVERWRITES, 0) => Opening::Overwrite,
            _ => return Err(WalFaultKind::PageHeader),
        };
        Ok(Self { timeline, opening })
    }
}

fn check_magic(header: &[u8], is_right: bool) -> Result<(), WalFaultKind> {
    if is_right {
        Ok(())
    } else if header.iter().all(|&byte| byte == 0) {
        Err(WalFaultKind::NoRecord)
    } else {
        Err(WalFaultKind::PageMagic(u16_at(header, 0)))
    }
}
