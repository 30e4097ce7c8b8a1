//! Blanks the pages that a recycled file has kept from its earlier life.
//!
//! After a switch record a primary writes zeros to the segment's end. A standby whose stream breaks
//! there never receives them, and would offer other bytes than its primary for the same WAL.

use pgbase_format::WalSegment;

const MAGIC: std::ops::Range<usize> = 0..2;
const PAGE_ADDRESS: usize = 8;
const PAGE_SIZE: usize = 36;

pub(super) struct StalePages {
    segment: WalSegment,
    /// The magic number and the page size, from the segment's header.
    format: Option<([u8; 2], usize)>,
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

impl StalePages {
    pub fn new(segment: WalSegment) -> Self {
        Self { segment, format: None }
    }

    /// Takes the segment in order, in whole pages. Before the switch record, such a page is a fault
    /// for which the segment must be refused.
    pub fn blank(&mut self, offset: u64, part: &mut [u8]) {
        if offset == 0 {
            let page_size = field(part, PAGE_SIZE).map(|it| u32::from_ne_bytes(it) as usize);
            self.format = field(part, MAGIC.start).zip(page_size.filter(|it| it.is_power_of_two()));
        }
        let Some((magic, page_size)) = self.format else { return };
        for (page, offset) in part.chunks_exact_mut(page_size).zip((offset..).step_by(page_size)) {
            let is_older = |address: u64| {
                address < self.segment.start().0 && address % self.segment.size().bytes() == offset
            };
            let address = field(page, PAGE_ADDRESS).map(u64::from_ne_bytes);
            if page.get(MAGIC) == Some(&magic) && address.is_some_and(is_older) {
                page.fill(0);
            }
        }
    }
}
