//! The structure of a tar archive, apart from how its bytes arrive and where the contents go.

use super::decode::{Decoder, Entry, Extension, not_tar};
use super::{BLOCK, padding};
use crate::{Error, Member, Result};

/// Takes everything but the members' contents, which its owner reads or skips.
#[derive(Debug, Default)]
pub(super) struct Framing {
    decoder: Decoder,
    state: State,
    /// How many bytes of the archive have passed.
    pub offset: u64,
    /// How much of the current member's contents has not passed yet.
    pub contents_left: u64,
    member: Option<Member>,
    /// The part of a header or an extension record that has come so far.
    partial: Vec<u8>,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Header,
    Extension {
        kind: Extension,
        size: usize,
    },
    Padding {
        left: usize,
    },
    /// After the first block of zeros. The archive is whole once the offset reaches `whole_at`.
    Trailer {
        whole_at: u64,
    },
}

impl Framing {
    /// Takes from the front of `bytes` up to the end of the next member's header, and returns that
    /// member. All contents of the previous member must have [passed](Self::pass).
    pub fn next_member(&mut self, bytes: &mut &[u8]) -> Result<Option<&Member>> {
        self.member = None;
        while !bytes.is_empty() && self.member.is_none() {
            let taken = self.consume(bytes)?;
            self.offset += taken as u64;
            *bytes = &bytes[taken..];
        }
        Ok(self.member.as_ref())
    }

    /// Notes that `count` bytes of the current member's contents were read or skipped.
    pub fn pass(&mut self, count: u64) {
        self.contents_left -= count;
        self.offset += count;
    }

    /// How many bytes can be read without reaching any member's contents.
    pub fn wanted(&self) -> usize {
        match self.state {
            State::Header => BLOCK - self.partial.len(),
            State::Extension { size, .. } => size - self.partial.len() + BLOCK,
            State::Padding { left } => left + BLOCK,
            State::Trailer { .. } => usize::MAX,
        }
    }

    /// Fails unless the archive may end here.
    pub fn finish(&self) -> Result<()> {
        let offset = self.offset;
        match (&self.state, &self.member) {
            (&State::Trailer { whole_at }, _) if offset >= whole_at => Ok(()),
            (_, Some(member)) if self.contents_left > 0 => {
                Err(Error::TruncatedTar { offset, member: Some(member.as_path().to_owned()) })
            }
            _ if (1..BLOCK as u64).contains(&offset) => {
                Err(not_tar(&self.partial, "it is shorter than one header"))
            }
            _ => Err(Error::TruncatedTar { offset, member: None }),
        }
    }

    /// Consumes as much of `bytes` as belongs to the present state, and says how much that was.
    fn consume(&mut self, bytes: &[u8]) -> Result<usize> {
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
                self.contents_left = member.size();
                let left = padding(member.size());
                self.member = Some(member);
                Ok(State::Padding { left })
            }
        }
    }
}
