use std::borrow::Cow;

use crate::control::is_page_size;
use crate::native::u32_at;
use crate::{Error, Result};

const WHAT: &str = "incremental file";
const MAGIC: u32 = 0xD3AE_1F0D;
/// Holds whatever a control file says of segments: 128 times the usual, and a list of 64 MiB.
const MAX_BLOCKS: u32 = 1 << 24;

/// The front of an `INCREMENTAL.*` file (PostgreSQL 17 and later): which blocks follow it, and how long the file that
/// it stands for is.
///
/// The file records neither the block size nor the blocks per segment. Take both from the backup's
/// [`ControlFile`](crate::ControlFile). Whatever those say, no more than 2^24 blocks are accepted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IncrementalHeader {
    blocks: Vec<u32>,
    truncation_length: u32,
    block_size: u32,
}

impl IncrementalHeader {
    /// What an incremental file's name starts with.
    pub const NAME_PREFIX: &str = "INCREMENTAL.";

    /// How many bytes [`size_from_prefix`](Self::size_from_prefix) needs.
    pub const PREFIX_SIZE: usize = 12;

    /// The path under which some of the blocks of the file at `path` are stored.
    pub fn path_for(path: &[u8]) -> Vec<u8> {
        let (directory, name) = split_name(path);
        [directory, Self::NAME_PREFIX.as_bytes(), name].concat()
    }

    /// The path of the file that the one at `path` stands for: its own, unless it is incremental.
    pub fn whole_path(path: &[u8]) -> Cow<'_, [u8]> {
        let (directory, name) = split_name(path);
        match name.strip_prefix(Self::NAME_PREFIX.as_bytes()) {
            Some(name) => Cow::Owned([directory, name].concat()),
            None => Cow::Borrowed(path),
        }
    }

    /// A header for `blocks`, which are numbered from the start of their segment.
    ///
    /// Fails unless the blocks strictly ascend, and they and `truncation_length` fit in a segment.
    pub fn new(
        blocks: Vec<u32>,
        truncation_length: u32,
        block_size: u32,
        blocks_per_segment: u32,
    ) -> Result<Self> {
        check_block_size(block_size)?;
        check_fits("truncation length", truncation_length, blocks_per_segment)?;
        if let Some(pair) = blocks.windows(2).find(|pair| pair[0] >= pair[1]) {
            return Err(Error::invalid(
                WHAT,
                format!("block {} is listed after block {}", pair[1], pair[0]),
            ));
        }
        if let Some(last) = blocks.last().filter(|&&last| last >= blocks_per_segment) {
            return Err(Error::invalid(
                WHAT,
                format!("block {last} is outside a segment of {blocks_per_segment} blocks"),
            ));
        }
        let header = Self { blocks, truncation_length, block_size };
        check_fits("length", header.restored_blocks(), blocks_per_segment)?;
        Ok(header)
    }

    /// The size of the whole header with its padding, from the file's first [`PREFIX_SIZE`](Self::PREFIX_SIZE) bytes.
    ///
    /// Fails if they are too few, lack the magic number, or announce more blocks than a segment has.
    pub fn size_from_prefix(
        prefix: &[u8],
        block_size: u32,
        blocks_per_segment: u32,
    ) -> Result<u64> {
        check_block_size(block_size)?;
        Ok(padded_size(block_count(prefix, blocks_per_segment)?.into(), block_size))
    }

    /// Reads the header from the front of a file. Its padding, and what follows, need not be there; compare the
    /// file's length with [`file_size`](Self::file_size).
    ///
    /// Fails as [`size_from_prefix`](Self::size_from_prefix) and [`new`](Self::new) do, and on a block list cut short.
    pub fn parse(bytes: &[u8], block_size: u32, blocks_per_segment: u32) -> Result<Self> {
        let count = block_count(bytes, blocks_per_segment)?;
        let Some(list) = bytes[Self::PREFIX_SIZE..].as_chunks().0.get(..count as usize) else {
            return Err(Error::invalid(WHAT, format!("it ends inside its list of {count} blocks")));
        };
        let blocks = list.iter().copied().map(u32::from_ne_bytes).collect();
        Self::new(blocks, u32_at(bytes, 8), block_size, blocks_per_segment)
    }

    /// The header as it is stored, with its padding.
    pub fn encode(&self) -> Vec<u8> {
        let front = [MAGIC, self.blocks.len() as u32, self.truncation_length];
        let mut bytes: Vec<u8> =
            front.iter().chain(&self.blocks).flat_map(|word| word.to_ne_bytes()).collect();
        bytes.resize(self.size() as usize, 0);
        bytes
    }

    /// The numbers of the blocks that the file holds, ascending.
    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    /// Unlisted blocks below this number come from an earlier backup; those at or above it are zeros.
    pub fn truncation_length(&self) -> u32 {
        self.truncation_length
    }

    /// The length, in blocks, of the file that this one stands for.
    pub fn restored_blocks(&self) -> u32 {
        self.blocks.last().map_or(0, |last| last + 1).max(self.truncation_length)
    }

    /// The header's size with its padding, which is the offset of the first block.
    pub fn size(&self) -> u64 {
        padded_size(self.blocks.len() as u64, self.block_size)
    }

    /// The size that the incremental file must have.
    pub fn file_size(&self) -> u64 {
        self.offset_at(self.blocks.len())
    }

    /// Where `block` lies in the incremental file, if it is there.
    pub fn offset_of(&self, block: u32) -> Option<u64> {
        self.blocks.binary_search(&block).ok().map(|index| self.offset_at(index))
    }

    /// Each block's number and its offset in the incremental file.
    pub fn offsets(&self) -> impl ExactSizeIterator<Item = (u32, u64)> {
        self.blocks.iter().enumerate().map(|(index, &block)| (block, self.offset_at(index)))
    }

    fn offset_at(&self, index: usize) -> u64 {
        self.size() + index as u64 * u64::from(self.block_size)
    }
}

fn block_count(bytes: &[u8], blocks_per_segment: u32) -> Result<u32> {
    if bytes.len() < IncrementalHeader::PREFIX_SIZE {
        return Err(Error::invalid(WHAT, format!("it has only {} bytes", bytes.len())));
    }
    if u32_at(bytes, 0) != MAGIC {
        return Err(Error::invalid(
            WHAT,
            format!("its magic number is {:#010X}, not {MAGIC:#010X}", u32_at(bytes, 0)),
        ));
    }
    check_fits("block count", u32_at(bytes, 4), blocks_per_segment)
}

fn check_fits(name: &str, blocks: u32, blocks_per_segment: u32) -> Result<u32> {
    if blocks > blocks_per_segment {
        return Err(Error::invalid(
            WHAT,
            format!("its {name} of {blocks} exceeds a segment of {blocks_per_segment} blocks"),
        ));
    }
    if blocks > MAX_BLOCKS {
        let reason = format!("its {name} of {blocks} is over the limit of {MAX_BLOCKS} blocks");
        return Err(Error::invalid(WHAT, reason));
    }
    Ok(blocks)
}

/// The directory with its slash, and the name.
fn split_name(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1))
}

fn check_block_size(bytes: u32) -> Result<()> {
    if !is_page_size(bytes) {
        return Err(Error::invalid("block size", format!("no server has blocks of {bytes} bytes")));
    }
    Ok(())
}

/// A header without blocks is not padded.
fn padded_size(count: u64, block_size: u32) -> u64 {
    let size = IncrementalHeader::PREFIX_SIZE as u64 + 4 * count;
    if count == 0 { size } else { size.next_multiple_of(block_size.into()) }
}
