//! Clears the bits of a visibility map that a newer page of its table contradicts.
//!
//! The WAL summaries of some servers miss the clearing of such bits, so an incremental backup has
//! the table's changed page and leaves the map's to an older backup. Index-only scans would then
//! return dead rows, and vacuum would skip rows that need freezing. A clear bit is always right.

use std::collections::BTreeMap;
use std::ops::Range;

use pgbase_core::Result;
use pgbase_format::{ControlFile, Fork, Page, RelationFile};

use super::contents::Contents;
use super::geometry::Geometry;

const PAGE_HEADER: usize = 24;
const CHECKSUM_AT: usize = 8;
const FLAGS_AT: usize = 10;
const LOWER_AT: usize = 12;
const PAGE_IS_ALL_VISIBLE: u16 = 0x0004;

/// The two bits that the map has for each block of the table.
const ALL_VISIBLE: u8 = 0b01;
const ALL_FROZEN: u8 = 0b10;
const BLOCKS_PER_BYTE: u64 = 4;

const POINTS_TO_TUPLE: u32 = 1;
const XMAX_AT: usize = 4;
const INFOMASK_AT: usize = 20;
const XMIN_IS_FROZEN: u16 = 0x0300;
const FIRST_NORMAL_XID: u32 = 3;

/// Pages that take the place of what the backups have, by their offsets in the file.
pub(super) type MendedPages = BTreeMap<u64, Vec<u8>>;

/// Puts the `pages` into `buffer`, which holds the file from `offset` on.
pub(super) fn overlay(pages: &MendedPages, offset: u64, buffer: &mut [u8]) {
    let end = offset + buffer.len() as u64;
    for (&start, page) in pages.range(..end).rev() {
        let (from, to) = (start.max(offset), end.min(start + page.len() as u64));
        if from >= to {
            break;
        }
        buffer[(from - offset) as usize..(to - offset) as usize]
            .copy_from_slice(&page[(from - start) as usize..(to - start) as usize]);
    }
}

pub(super) fn is_map(path: &[u8]) -> bool {
    RelationFile::parse(path).is_some_and(|file| file.fork == Fork::Visibility)
}

/// The path of a relation's file without its fork and segment, which is that of its first file.
pub(super) fn stem(path: &[u8]) -> &[u8] {
    let name = path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    let digits = path[name..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    &path[..name + digits]
}

/// Works out the pages that must change in `map`, the output's file at `path`. There are none
/// unless it is a visibility map. `open` gives another file of the output, if there is one.
///
/// Of the table, only blocks that come from a later backup than their page of the map are read.
pub(super) fn mend<T: Contents>(
    path: &[u8],
    map: &impl Contents,
    newest: usize,
    control: &ControlFile,
    open: impl Fn(&[u8]) -> Result<Option<T>>,
) -> Result<MendedPages> {
    let mut mended = MendedPages::new();
    let Some(file) = RelationFile::parse(path).filter(|file| file.fork == Fork::Visibility) else {
        return Ok(mended);
    };
    let geometry = Geometry::of(control);
    let block_size = u64::from(geometry.block_size);
    let span = (block_size - PAGE_HEADER as u64) * BLOCKS_PER_BYTE;
    let mut table = Table { path: stem(path), geometry, open, segment: None };
    for index in 0..map.size() / block_size {
        let number = u64::from(file.segment) * u64::from(geometry.blocks_per_segment) + index;
        let first = number.saturating_mul(span);
        if first > u64::from(u32::MAX) {
            // No table has such a block.
            break;
        }
        let backup = map.origins().backup_of(index as u32);
        if backup == newest {
            continue;
        }
        let offset = index * block_size;
        let (mut page, mut old) = (Vec::new(), None);
        for segment in table.segments_of(first..first + span) {
            for blocks in table.newer_blocks(segment, backup, first..first + span)? {
                if page.is_empty() {
                    page.resize(block_size as usize, 0);
                    map.peek(offset, &mut page)?;
                }
                for block in blocks.start..blocks.end.min(first + blocks_with_bits(&page)) {
                    let at = PAGE_HEADER + ((block - first) / BLOCKS_PER_BYTE) as usize;
                    let shift = (block - first) % BLOCKS_PER_BYTE * 2;
                    let set = page[at] >> shift & (ALL_VISIBLE | ALL_FROZEN);
                    let wrong = if set == 0 { 0 } else { set & !table.bits_allowed(block)? };
                    if wrong != 0 {
                        old.get_or_insert_with(|| page.clone());
                        page[at] &= !(wrong << shift);
                    }
                }
            }
        }
        if let Some(old) = old {
            if control.checksum_version() != 0 {
                renew_checksum(&mut page, &old, number as u32);
            }
            mended.insert(offset, page);
        }
    }
    Ok(mended)
}

/// How many blocks a page of the map covers before only clear bits are left.
fn blocks_with_bits(page: &[u8]) -> u64 {
    let last = page[PAGE_HEADER..].iter().rposition(|&byte| byte != 0);
    last.map_or(0, |last| (last as u64 + 1) * BLOCKS_PER_BYTE)
}

/// A damaged page must not get a valid checksum. It is emptied, as a server would empty it.
fn renew_checksum(page: &mut [u8], old: &[u8], number: u32) {
    let was_sound = Page::new(old).is_some_and(|it| it.stored_checksum() == it.checksum(number));
    match Page::new(page).filter(|_| was_sound).map(|it| it.checksum(number)) {
        Some(checksum) => page[CHECKSUM_AT..][..2].copy_from_slice(&checksum.to_ne_bytes()),
        None => page.fill(0),
    }
}

/// The main fork of a table, with one segment open at a time. Blocks count from its start.
struct Table<'a, T, F> {
    path: &'a [u8],
    geometry: Geometry,
    open: F,
    /// Its number, and the file if the table is that long.
    segment: Option<(u64, Option<T>)>,
}

impl<T: Contents, F: Fn(&[u8]) -> Result<Option<T>>> Table<'_, T, F> {
    fn segments_of(&self, blocks: Range<u64>) -> Range<u64> {
        let per_segment = u64::from(self.geometry.blocks_per_segment);
        blocks.start / per_segment..blocks.end.div_ceil(per_segment)
    }

    fn segment(&mut self, number: u64) -> Result<Option<&T>> {
        if self.segment.as_ref().is_none_or(|(open, _)| *open != number) {
            self.segment = None;
            let suffix = if number == 0 { String::new() } else { format!(".{number}") };
            self.segment = Some((number, (self.open)(&[self.path, suffix.as_bytes()].concat())?));
        }
        Ok(self.segment.as_ref().and_then(|(_, file)| file.as_ref()))
    }

    /// The blocks of a segment, among `wanted`, that changed after `backup` or lie past its end.
    /// The latter count because a truncation can clear bits unknown to the summaries too.
    fn newer_blocks(
        &mut self,
        number: u64,
        backup: usize,
        wanted: Range<u64>,
    ) -> Result<Vec<Range<u64>>> {
        let Geometry { block_size, blocks_per_segment } = self.geometry;
        let file = self.segment(number)?;
        let length = file.map_or(0, |file| file.size() / u64::from(block_size));
        let past_the_end = length.try_into().unwrap_or(u32::MAX)..blocks_per_segment;
        let changed = file.into_iter().flat_map(|file| file.origins().after(backup));
        let start = number * u64::from(blocks_per_segment);
        let clip = |blocks: Range<u32>| {
            let end = start + u64::from(blocks.end.min(blocks_per_segment));
            wanted.start.max(start + u64::from(blocks.start))..wanted.end.min(end)
        };
        Ok(changed.chain([past_the_end]).map(clip).filter(|it| !it.is_empty()).collect())
    }

    /// The bits that the map may have for `block`.
    fn bits_allowed(&mut self, block: u64) -> Result<u8> {
        let block_size = u64::from(self.geometry.block_size);
        let per_segment = u64::from(self.geometry.blocks_per_segment);
        let offset = block % per_segment * block_size;
        let file = self.segment(block / per_segment)?;
        let Some(file) = file.filter(|file| offset + block_size <= file.size()) else {
            return Ok(0);
        };
        let mut page = vec![0; block_size as usize];
        file.peek(offset, &mut page)?;
        if u16_at(&page, FLAGS_AT).is_none_or(|flags| flags & PAGE_IS_ALL_VISIBLE == 0) {
            Ok(0)
        } else if is_all_frozen(&page) == Some(true) {
            Ok(ALL_VISIBLE | ALL_FROZEN)
        } else {
            Ok(ALL_VISIBLE)
        }
    }
}

/// Only the rows tell, since locking one leaves its page all-visible. `None` for a malformed page.
fn is_all_frozen(page: &[u8]) -> Option<bool> {
    let pointers = page.get(PAGE_HEADER..u16_at(page, LOWER_AT)?.into())?;
    for pointer in pointers.as_chunks().0.iter().copied().map(u32::from_ne_bytes) {
        // Bit fields of 15, 2 and 15 bits: the offset, the state and the length.
        if pointer >> 15 & 0b11 != POINTS_TO_TUPLE {
            continue;
        }
        let offset = if cfg!(target_endian = "little") { pointer & 0x7FFF } else { pointer >> 17 };
        let tuple = page.get(offset as usize..)?;
        let xmin_is_frozen = u16_at(tuple, INFOMASK_AT)? & XMIN_IS_FROZEN == XMIN_IS_FROZEN
            || u32_at(tuple, 0)? < FIRST_NORMAL_XID;
        if !xmin_is_frozen || u32_at(tuple, XMAX_AT)? != 0 {
            return Some(false);
        }
    }
    Some(true)
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    bytes.get(offset..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_ne_bytes)
}
