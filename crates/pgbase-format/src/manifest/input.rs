//! Cuts a manifest into small JSON values, so that each can be parsed from a slice, and hashes it on the way.

use std::fmt::Display;
use std::io::{ErrorKind, Read};

use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::WHAT;
use crate::{Error, Result};

/// The size of the buffer, and so the limit on one entry. The longest path, escaped in full, takes 24 KiB.
const BUFFER_SIZE: usize = 128 << 10;

pub(super) struct Input<'r> {
    reader: &'r mut dyn Read,
    buffer: Vec<u8>,
    /// `buffer[start..end]` has been read and not yet parsed.
    start: usize,
    end: usize,
    lines: LineHasher,
}

impl<'r> Input<'r> {
    pub(super) fn new(reader: &'r mut dyn Read) -> Self {
        Self {
            reader,
            buffer: vec![0; BUFFER_SIZE],
            start: 0,
            end: 0,
            lines: LineHasher::default(),
        }
    }

    /// The number of bytes parsed.
    pub(super) fn offset(&self) -> u64 {
        self.lines.all.size - (self.end - self.start) as u64
    }

    pub(super) fn invalid(&self, reason: impl Display) -> Error {
        invalid_at(self.offset(), reason)
    }

    /// Takes `token` if it is next.
    pub(super) fn accept(&mut self, token: u8) -> Result<bool> {
        let found = self.peek()? == token;
        self.start += usize::from(found);
        Ok(found)
    }

    pub(super) fn expect(&mut self, token: u8) -> Result<()> {
        if self.accept(token)? { Ok(()) } else { Err(self.expected(token)) }
    }

    /// Parses the object that comes next.
    pub(super) fn object<'a, T: Deserialize<'a>>(&'a mut self) -> Result<T> {
        if self.peek()? != b'{' {
            return Err(self.expected(b'{'));
        }
        self.value()
    }

    /// Parses the number, string or flat object that comes next.
    pub(super) fn value<'a, T: Deserialize<'a>>(&'a mut self) -> Result<T> {
        self.peek()?;
        let mut extent = Extent::default();
        while !extent.find_end(&self.buffer[self.start..self.end]) {
            if self.end - self.start == BUFFER_SIZE {
                return Err(
                    self.invalid(format_args!("an entry is over the limit of {BUFFER_SIZE} bytes"))
                );
            }
            if !self.fill()? {
                return Err(self.cut_short());
            }
        }
        let (offset, start) = (self.offset(), self.start);
        self.start += extent.size;
        serde_json::from_slice(&self.buffer[start..self.start]).map_err(|error| {
            // The parser's line and column count from the start of this value, and would mislead.
            let text = error.to_string();
            let reason = text.rsplit_once(" at line ").map_or(&*text, |(reason, _)| reason);
            invalid_at(offset, reason[..reason.floor_char_boundary(300)].escape_debug())
        })
    }

    /// Reads to the end, and returns the size and SHA-256 of all but the last line.
    pub(super) fn finish(mut self) -> Result<(u64, [u8; 32])> {
        if self.skip_space()? {
            return Err(self.invalid("there is more after its end"));
        }
        let LineHasher { all, to_last, to_previous } = self.lines;
        if to_last.size != all.size {
            return Err(invalid_at(all.size, "its last line is unfinished"));
        }
        Ok((to_previous.size, to_previous.hasher.finalize().into()))
    }

    fn expected(&self, token: u8) -> Error {
        let found = self.buffer[self.start].escape_ascii();
        self.invalid(format_args!("found '{found}' in place of '{}'", char::from(token)))
    }

    fn cut_short(&self) -> Error {
        invalid_at(self.lines.all.size, "it is cut short")
    }

    fn peek(&mut self) -> Result<u8> {
        if self.skip_space()? { Ok(self.buffer[self.start]) } else { Err(self.cut_short()) }
    }

    /// Returns whether anything follows the space.
    fn skip_space(&mut self) -> Result<bool> {
        while self.start < self.end || self.fill()? {
            if !matches!(self.buffer[self.start], b' ' | b'\n' | b'\r' | b'\t') {
                return Ok(true);
            }
            self.start += 1;
        }
        Ok(false)
    }

    /// Returns whether there was more to read. The buffer must not be full of unparsed bytes.
    fn fill(&mut self) -> Result<bool> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let count = loop {
            match self.reader.read(&mut self.buffer[self.end..]) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result.map_err(Error::Io)?,
            }
        };
        self.lines.update(&self.buffer[self.end..][..count]);
        self.end += count;
        Ok(count > 0)
    }
}

pub(super) fn invalid_at(offset: u64, reason: impl Display) -> Error {
    Error::invalid(WHAT, format!("at byte {offset}: {reason}"))
}

/// A search for the end of a value, which goes on where it stopped when more bytes come.
#[derive(Default)]
struct Extent {
    size: usize,
    in_string: bool,
}

impl Extent {
    /// `bytes` starts with the value, and is not empty.
    fn find_end(&mut self, bytes: &[u8]) -> bool {
        let first = bytes[0];
        while let Some(&byte) = bytes.get(self.size) {
            if !matches!(first, b'{' | b'"') && matches!(byte, b',' | b'}' | b']') {
                return true;
            }
            self.size += 1;
            match byte {
                b'\\' if self.in_string => self.size += 1,
                b'"' if self.in_string && first == b'"' => return true,
                b'"' => self.in_string = !self.in_string,
                b'}' if !self.in_string => return true,
                _ => {}
            }
        }
        false
    }
}

#[derive(Clone, Default)]
struct Prefix {
    hasher: Sha256,
    size: u64,
}

impl Prefix {
    fn extend(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
    }
}

/// Keeps the hash as it stood at the last two line ends, since the checksum covers all but the last line.
#[derive(Default)]
struct LineHasher {
    all: Prefix,
    to_last: Prefix,
    to_previous: Prefix,
}

impl LineHasher {
    fn update(&mut self, bytes: &[u8]) {
        let line_end = |bytes: &[u8]| bytes.iter().rposition(|&byte| byte == b'\n');
        let last = line_end(bytes);
        let previous = last.and_then(|last| line_end(&bytes[..last]));
        let mut done = 0;
        for end in [previous, last].into_iter().flatten() {
            self.all.extend(&bytes[done..=end]);
            self.to_previous = std::mem::replace(&mut self.to_last, self.all.clone());
            done = end + 1;
        }
        self.all.extend(&bytes[done..]);
    }
}
