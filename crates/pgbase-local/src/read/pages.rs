//! Verifies the checksums of pages that the server may be writing at this moment.

use std::ops::RangeInclusive;
use std::time::Duration;

use pgbase_core::{CancelToken, Result};
use pgbase_format::{Lsn, Page};

use crate::LocalError;
use crate::data_dir::DataDir;

/// A write that tore one read is over by the next, unless its process lost the CPU.
const PAUSES: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(10), Duration::from_millis(100)];

/// The check of one file of a relation.
pub(crate) struct PageCheck<'a> {
    pub data_dir: &'a DataDir,
    pub path: &'a [u8],
    pub block_size: usize,
    /// The number in its fork of the file's first block.
    pub first_block: u32,
    pub start: Lsn,
    /// Set when a clone is read, after the backup has ended there.
    pub end: Option<Lsn>,
    pub cancel: &'a CancelToken,
}

impl PageCheck<'_> {
    /// Checks the whole pages in `bytes`, which came from `offset`. One that fails is read again from
    /// the data directory, and unless it is a clone's, replaced.
    pub fn run(&self, bytes: &mut [u8], offset: u64) -> Result<()> {
        let indexes = offset / self.block_size as u64..;
        for (index, bytes) in indexes.zip(bytes.chunks_exact_mut(self.block_size)) {
            let block = self.first_block.wrapping_add(index as u32);
            let Some(page) = Page::new(bytes).filter(|page| !page.is_sound(block, self.start))
            else {
                continue;
            };
            let (calculated, stored) = (page.checksum(block), page.stored_checksum());
            let excused = match self.end {
                None => self.replace(bytes, index, block)?,
                Some(end) => self.was_written_within(self.start..=end, index)?,
            };
            if !excused {
                let path = self.data_dir.full(self.path);
                return Err(
                    LocalError::PageChecksum { path, block: index, calculated, stored }.into()
                );
            }
        }
        Ok(())
    }

    fn replace(&self, page: &mut [u8], index: u64, block: u32) -> Result<bool> {
        for pause in PAUSES {
            self.cancel.sleep(pause)?;
            if !self.read_again(page, index)? {
                // Recovery repeats the truncation or the drop.
                page.fill(0);
            }
            if Page::new(page).is_some_and(|page| page.is_sound(block, self.start)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A clone keeps its page, so only a change that recovery replays over it will do.
    fn was_written_within(&self, replayed: RangeInclusive<Lsn>, index: u64) -> Result<bool> {
        let mut page = vec![0; self.block_size];
        Ok(self.read_again(&mut page, index)?
            && Page::new(&page).is_some_and(|page| replayed.contains(&page.lsn())))
    }

    /// Whether the page is still there.
    fn read_again(&self, page: &mut [u8], index: u64) -> Result<bool> {
        let length = self.data_dir.read_one(self.path, index * self.block_size as u64, page)?;
        Ok(length == Some(self.block_size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A page that matches its checksum as block 0.
    fn page(lsn: u32) -> Vec<u8> {
        let mut bytes = pgbase_testkit::noise(lsn.into(), 8192);
        bytes[..8].copy_from_slice(&[[0; 4], lsn.to_ne_bytes()].concat());
        let checksum = Page::new(&bytes).unwrap().checksum(0);
        bytes[8..10].copy_from_slice(&checksum.to_ne_bytes());
        bytes
    }

    /// Checks a torn page, in a backup from 100 on, while the source holds `on_disk`.
    fn check(on_disk: &[u8], end: Option<Lsn>) -> Result<Vec<u8>> {
        let scratch = pgbase_testkit::Scratch::new();
        let (path, cancel) = (b"7", &CancelToken::new());
        let data_dir = &DataDir::local(&crate::files::Disk(scratch.path().into()), 1, cancel);
        std::fs::write(scratch.join("7"), on_disk).unwrap();
        let mut bytes = torn();
        let check = PageCheck {
            data_dir,
            path,
            block_size: 8192,
            first_block: 0,
            start: Lsn(100),
            end,
            cancel,
        };
        check.run(&mut bytes, 0).map(|()| bytes)
    }

    fn torn() -> Vec<u8> {
        [&page(50)[..4096], &page(150)[4096..]].concat()
    }

    #[test]
    fn a_torn_page_is_replaced_by_what_the_source_holds_now() {
        assert!(check(&page(150), None).unwrap() == page(150));
        assert!(check(&page(60), None).unwrap() == page(60));
        assert!(check(&page(50)[..100], None).unwrap() == [0; 8192], "truncated meanwhile");
        assert!(check(&torn(), None).unwrap_err().to_string().contains("block 0"));
    }

    #[test]
    fn a_torn_page_in_a_clone_needs_a_change_that_recovery_replays() {
        assert!(check(&page(150), Some(Lsn(200))).is_ok());
        for on_disk in [page(50), page(250), Vec::new()] {
            assert!(check(&on_disk, Some(Lsn(200))).is_err());
        }
    }
}
