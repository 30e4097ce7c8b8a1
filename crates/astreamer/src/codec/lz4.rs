//! The LZ4 frame format in both directions, over lz4_flex's blocks.
//!
//! That crate's own frame decoder pulls its input, and takes some truncations for a clean end.

use std::hash::Hasher;
use std::{io, mem};

use lz4_flex::block::{self, CompressTable};
use twox_hash::XxHash32;

use super::chunked::{Container, Encoder};
use super::{LZ4_LEGACY_MAGIC, LZ4_MAGIC, is_skippable_frame};
use crate::{ByteSink, Codec, Error, Flush, Result};

// The first byte of a frame's descriptor.
const VERSION_MASK: u8 = 0xc0;
const VERSION_1: u8 = 0x40;
const INDEPENDENT_BLOCKS: u8 = 0x20;
const BLOCK_CHECKSUMS: u8 = 0x10;
const CONTENT_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;
const RESERVED: u8 = 0x02;
const DICTIONARY: u8 = 0x01;

/// Set in the length of a block that is not compressed.
const STORED: u32 = 1 << 31;
/// How far back a linked block can refer.
const WINDOW: usize = 64 << 10;

fn descriptor_checksum(descriptor: &[u8]) -> u8 {
    (XxHash32::oneshot(0, descriptor) >> 8) as u8
}

/// A frame of independent blocks, one for each chunk.
#[derive(Default)]
pub(super) struct Frame {
    content: XxHash32,
}

impl Container for Frame {
    type Encoder = BlockEncoder;
    const HISTORY: usize = 0;

    fn encoder(&self) -> BlockEncoder {
        BlockEncoder(CompressTable::large())
    }

    fn header(&self) -> Vec<u8> {
        const BLOCKS_OF_256_KIB: u8 = 5 << 4;
        let descriptor = [VERSION_1 | INDEPENDENT_BLOCKS | CONTENT_CHECKSUM, BLOCKS_OF_256_KIB];
        [&LZ4_MAGIC[..], &descriptor, &[descriptor_checksum(&descriptor)]].concat()
    }

    fn before(&mut self, input: &[u8]) {
        self.content.write(input);
    }

    fn trailer(&self) -> Vec<u8> {
        [[0; 4], self.content.finish_32().to_le_bytes()].concat()
    }
}

pub(super) struct BlockEncoder(CompressTable);

impl Encoder for BlockEncoder {
    fn encode(&mut self, _history: &[u8], input: &[u8], output: &mut Vec<u8>) -> Result<usize> {
        output.resize(4 + block::get_maximum_output_size(input.len()), 0);
        let (prefix, body) = output.split_at_mut(4);
        let mut length = block::compress_into_with_table(input, body, &mut self.0)
            .map_err(|error| Error::io("compress with lz4", io::Error::other(error)))?;
        let mut flag = 0;
        if length >= input.len() {
            (length, flag) = (input.len(), STORED);
            body[..length].copy_from_slice(input);
        }
        prefix.copy_from_slice(&(length as u32 | flag).to_le_bytes());
        Ok(4 + length)
    }
}

/// The part of the stream that comes next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Magic,
    SkippableLength,
    Skippable { left: usize },
    Flags,
    Descriptor,
    BlockLength,
    Block { length: usize, stored: bool },
    ContentChecksum,
}

pub(super) struct Decompressor {
    part: Part,
    /// The start of a part that did not arrive in one write.
    partial: Vec<u8>,
    seen_frame: bool,
    flags: u8,
    max_block: usize,
    stated_size: Option<u64>,
    size: u64,
    content: XxHash32,
    /// The end of the frame's output so far, if its blocks are linked.
    history: Vec<u8>,
    output: Vec<u8>,
    next: Box<dyn ByteSink>,
}

fn corrupt<T>(reason: &str) -> Result<T> {
    Err(Codec::Lz4.corrupt(reason))
}

fn le32(bytes: &[u8]) -> u32 {
    u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

impl Decompressor {
    pub(super) fn new(next: Box<dyn ByteSink>) -> Self {
        Self {
            part: Part::Magic,
            partial: Vec::new(),
            seen_frame: false,
            flags: 0,
            max_block: 0,
            stated_size: None,
            size: 0,
            content: XxHash32::default(),
            history: Vec::new(),
            output: Vec::new(),
            next,
        }
    }

    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// How many bytes to hand to `parse` next, given that `available` are at hand.
    fn wanted(&self, available: usize) -> usize {
        match self.part {
            Part::Magic | Part::SkippableLength | Part::BlockLength | Part::ContentChecksum => 4,
            Part::Skippable { left } => left.min(available),
            Part::Flags => 1,
            Part::Descriptor => 2 + 8 * usize::from(self.has(CONTENT_SIZE)),
            Part::Block { length, .. } => length + 4 * usize::from(self.has(BLOCK_CHECKSUMS)),
        }
    }

    fn parse(&mut self, bytes: &[u8]) -> Result<Part> {
        let skip = |left| if left == 0 { Part::Magic } else { Part::Skippable { left } };
        match self.part {
            Part::Magic => {
                self.seen_frame = true;
                match bytes {
                    _ if bytes == LZ4_MAGIC => Ok(Part::Flags),
                    _ if is_skippable_frame(bytes) => Ok(Part::SkippableLength),
                    _ if bytes == LZ4_LEGACY_MAGIC => {
                        corrupt("the legacy format, which marks no end, is not supported")
                    }
                    _ => corrupt("no frame starts where one should"),
                }
            }
            Part::SkippableLength => Ok(skip(le32(bytes) as usize)),
            Part::Skippable { left } => Ok(skip(left - bytes.len())),
            Part::Flags => {
                self.flags = bytes[0];
                if self.flags & VERSION_MASK != VERSION_1 || self.has(RESERVED) {
                    corrupt("unknown version of the frame format")
                } else if self.has(DICTIONARY) {
                    corrupt("the frame needs a dictionary")
                } else {
                    Ok(Part::Descriptor)
                }
            }
            Part::Descriptor => self.begin_frame(bytes).map(|()| Part::BlockLength),
            Part::BlockLength => self.block_length(le32(bytes)),
            Part::Block { length, stored } => {
                let (block, checksum) = bytes.split_at(length);
                if !checksum.is_empty() && le32(checksum) != XxHash32::oneshot(0, block) {
                    return corrupt("a block does not match its checksum");
                }
                self.block(block, stored).map(|()| Part::BlockLength)
            }
            Part::ContentChecksum if le32(bytes) == self.content.finish_32() => Ok(Part::Magic),
            Part::ContentChecksum => corrupt("the content does not match its checksum"),
        }
    }

    fn begin_frame(&mut self, descriptor: &[u8]) -> Result<()> {
        let (fields, checksum) = descriptor.split_at(descriptor.len() - 1);
        if checksum != [descriptor_checksum(&[&[self.flags], fields].concat())] {
            return corrupt("a frame header does not match its checksum");
        }
        self.max_block = match fields[0] {
            0x40 => 64 << 10,
            0x50 => 256 << 10,
            0x60 => 1 << 20,
            0x70 => 4 << 20,
            _ => return corrupt("unknown block size"),
        };
        self.stated_size = fields[1..].try_into().ok().map(u64::from_le_bytes);
        (self.size, self.content) = (0, XxHash32::default());
        self.history.clear();
        if self.output.len() < self.max_block {
            self.output = vec![0; self.max_block];
        }
        Ok(())
    }

    fn block_length(&self, field: u32) -> Result<Part> {
        let length = (field & !STORED) as usize;
        if field == 0 {
            if self.stated_size.is_some_and(|stated| stated != self.size) {
                return corrupt("the content is not of the size that the frame states");
            }
            Ok(if self.has(CONTENT_CHECKSUM) { Part::ContentChecksum } else { Part::Magic })
        } else if length > self.max_block {
            corrupt("a block is larger than its frame allows")
        } else {
            Ok(Part::Block { length, stored: field & STORED != 0 })
        }
    }

    fn block(&mut self, block: &[u8], stored: bool) -> Result<()> {
        let content = if stored {
            block
        } else {
            let output = &mut self.output[..self.max_block];
            let length = match &self.history[self.history.len().saturating_sub(WINDOW)..] {
                [] => block::decompress_into(block, output),
                window => block::decompress_into_with_dict(block, output, window),
            };
            &self.output[..length.map_err(|error| Codec::Lz4.corrupt(error))?]
        };
        self.size += content.len() as u64;
        if self.has(CONTENT_CHECKSUM) {
            self.content.write(content);
        }
        if !self.has(INDEPENDENT_BLOCKS) {
            let tail = &content[content.len().saturating_sub(WINDOW)..];
            // Trimming only at twice the window keeps a run of tiny blocks cheap.
            if self.history.len() + tail.len() > 2 * WINDOW {
                self.history.drain(..self.history.len() + tail.len() - WINDOW);
            }
            self.history.extend_from_slice(tail);
        }
        if content.is_empty() { Ok(()) } else { self.next.write(content) }
    }
}

impl ByteSink for Decompressor {
    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let wanted = self.wanted(bytes.len());
            let (piece, rest) = bytes.split_at((wanted - self.partial.len()).min(bytes.len()));
            bytes = rest;
            if piece.len() == wanted {
                self.part = self.parse(piece)?;
                continue;
            }
            self.partial.extend_from_slice(piece);
            if self.partial.len() == wanted {
                let mut whole = mem::take(&mut self.partial);
                self.part = self.parse(&whole)?;
                whole.clear();
                self.partial = whole;
            }
        }
        Ok(())
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.next.flush(how)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        if self.seen_frame && self.part == Part::Magic && self.partial.is_empty() {
            self.next.finish()
        } else {
            Err(Error::TruncatedStream(Codec::Lz4))
        }
    }
}
