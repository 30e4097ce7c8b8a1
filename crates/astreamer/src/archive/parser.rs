//! Cuts a stream of bytes into the members of a tar archive.

use std::fmt;

use super::decode::{Decoder, Entry, Extension, not_tar};
use super::{BLOCK, padding};
use crate::{ByteSink, Error, Flush, Member, MemberSink, Result};

/// Parses a tar archive: ustar, PAX, GNU long names and base-256 numbers.
///
/// Contents are lent to the next stage without a copy. Paths lose `.` components and repeated or
/// trailing slashes; the root itself is `.`. Absolute paths and `..` pass through, for the stage
/// that would act on them to refuse. Memory is bounded by a limit of 1 MiB on each PAX or long-name
/// record, and of 4,096 bytes on each name.
///
/// # Errors
///
/// - [`Error::InvalidTar`] for input that is not tar, a damaged header, or anything but zeros after
///   the end marker.
/// - [`Error::TruncatedTar`] from `finish`, unless both blocks of the end marker came.
/// - [`Error::UnsupportedMember`] for sparse files, devices and named pipes.
/// - A [`Flush::Durable`] fails, since a [`MemberSink`] cannot promise it.
pub struct TarParser {
    next: Box<dyn MemberSink>,
    decoder: Decoder,
    state: State,
    /// How many bytes have been consumed.
    offset: u64,
    /// The part of a header or an extension record that has come so far.
    partial: Vec<u8>,
}

#[derive(Debug)]
enum State {
    Header,
    Extension {
        kind: Extension,
        size: usize,
    },
    Contents {
        member: Member,
        left: u64,
    },
    Padding {
        left: usize,
    },
    /// After the first block of zeros. The archive is whole once the offset reaches `whole_at`.
    Trailer {
        whole_at: u64,
    },
}

impl TarParser {
    /// A parser that gives each member to `next`.
    pub fn new(next: Box<dyn MemberSink>) -> Self {
        let (decoder, partial) = Default::default();
        Self { next, decoder, state: State::Header, offset: 0, partial }
    }

    /// Consumes as much of `bytes` as belongs to the present state, and says how much that was.
    fn step(&mut self, bytes: &[u8]) -> Result<usize> {
        match self.state {
            State::Header => {
                let start = self.offset - self.partial.len() as u64;
                let taken = self.collect(bytes, BLOCK);
                if let Some(&block) = self.partial.first_chunk() {
                    self.partial.clear();
                    self.state = self.header(&block, start)?;
                }
                Ok(taken)
            }
            State::Extension { kind, size } => {
                let taken = self.collect(bytes, size);
                if self.partial.len() == size {
                    self.decoder.extension(kind, &self.partial)?;
                    self.partial.clear();
                    self.state = State::Padding { left: padding(size as u64) };
                }
                Ok(taken)
            }
            State::Contents { ref member, ref mut left } => {
                let taken = (*left).min(bytes.len() as u64) as usize;
                self.next.data(&bytes[..taken])?;
                *left -= taken as u64;
                if *left == 0 {
                    self.next.end()?;
                    self.state = State::Padding { left: padding(member.size()) };
                }
                Ok(taken)
            }
            State::Padding { ref mut left } => {
                let taken = bytes.len().min(*left);
                *left -= taken;
                if *left == 0 {
                    self.state = State::Header;
                }
                Ok(taken)
            }
            State::Trailer { whole_at } => {
                let Some(at) = bytes.iter().position(|&byte| byte != 0) else {
                    return Ok(bytes.len());
                };
                let offset = self.offset + at as u64;
                let reason = if offset < whole_at {
                    "data follows a lone block of zeros"
                } else {
                    "data follows the end of the archive"
                };
                Err(Error::InvalidTar { offset, reason: reason.into() })
            }
        }
    }

    fn collect(&mut self, bytes: &[u8], wanted: usize) -> usize {
        let taken = bytes.len().min(wanted - self.partial.len());
        self.partial.extend_from_slice(&bytes[..taken]);
        taken
    }

    fn header(&mut self, block: &[u8; BLOCK], offset: u64) -> Result<State> {
        if *block == [0; BLOCK] {
            if self.decoder.awaits_member() {
                let reason = "no member follows an extension record".into();
                return Err(Error::InvalidTar { offset, reason });
            }
            return Ok(State::Trailer { whole_at: offset + 2 * BLOCK as u64 });
        }
        match self.decoder.header(block, offset)? {
            Entry::Extension { kind, size } => Ok(State::Extension { kind, size }),
            Entry::Member(member) => {
                self.next.begin(&member)?;
                if member.size() > 0 {
                    return Ok(State::Contents { left: member.size(), member });
                }
                self.next.end()?;
                Ok(State::Header)
            }
        }
    }
}

impl ByteSink for TarParser {
    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let taken = self.step(bytes)?;
            self.offset += taken as u64;
            bytes = &bytes[taken..];
        }
        Ok(())
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        match how {
            Flush::PassOn => Ok(()),
            Flush::Durable => Err(Error::other("a tar parser cannot make its members durable")),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let offset = self.offset;
        match self.state {
            State::Trailer { whole_at } if offset >= whole_at => self.next.finish(),
            State::Contents { member, .. } => {
                Err(Error::TruncatedTar { offset, member: Some(member.as_path().to_owned()) })
            }
            _ if (1..BLOCK as u64).contains(&offset) => {
                Err(not_tar(&self.partial, "it is shorter than one header"))
            }
            _ => Err(Error::TruncatedTar { offset, member: None }),
        }
    }
}

impl fmt::Debug for TarParser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TarParser")
            .field("offset", &self.offset)
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}
