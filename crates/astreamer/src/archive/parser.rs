//! Cuts a stream of bytes into the members of a tar archive.

use std::fmt;

use super::framing::Framing;
use crate::{ByteSink, Error, Flush, MemberSink, Result};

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
    framing: Framing,
}

impl TarParser {
    /// A parser that gives each member to `next`.
    pub fn new(next: Box<dyn MemberSink>) -> Self {
        Self { next, framing: Framing::default() }
    }
}

impl ByteSink for TarParser {
    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.framing.contents_left > 0 {
                let length = self.framing.contents_left.min(bytes.len() as u64);
                self.next.data(&bytes[..length as usize])?;
                self.framing.pass(length);
                bytes = &bytes[length as usize..];
            } else {
                let Some(member) = self.framing.next_member(&mut bytes)? else { break };
                self.next.begin(member)?;
            }
            if self.framing.contents_left == 0 {
                self.next.end()?;
            }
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
        self.framing.finish()?;
        self.next.finish()
    }
}

impl fmt::Debug for TarParser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TarParser").field("offset", &self.framing.offset).finish_non_exhaustive()
    }
}
