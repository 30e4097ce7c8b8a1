//! The two traits that every stage implements.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::{Error, Member, ReadBuffer, Result};

/// How far a [`ByteSink::flush`] must take the bytes written so far.
///
/// A sink treats a value that it does not know as [`Durable`](Self::Durable).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flush {
    /// Hand them to the next stage, in a form that it can use without more input.
    PassOn,
    /// Pass them on, and return only when they are on stable storage.
    Durable,
}

/// A stage that takes a stream of bytes.
///
/// The output never depends on how the input was split. Any call may block. Dropping a sink without
/// [`finish`](Self::finish) aborts it, and after an error a sink may only be dropped.
pub trait ByteSink: Send {
    /// Takes all of `bytes`.
    fn write(&mut self, bytes: &[u8]) -> Result<()>;

    /// Pushes what was written so far down the chain.
    fn flush(&mut self, how: Flush) -> Result<()>;

    /// Ends the stream and finishes the rest of the chain. This does not make anything durable.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// A stage that takes the members of an archive, one after another.
///
/// Each member is one [`begin`](Self::begin), exactly [`Member::size`] bytes through
/// [`data`](Self::data) and [`data_from`](Self::data_from), and one [`end`](Self::end). Any call
/// may block. Dropping a sink without [`finish`](Self::finish) aborts it, and after an error a
/// sink may only be dropped.
pub trait MemberSink: Send {
    /// Starts a member.
    fn begin(&mut self, member: &Member) -> Result<()>;

    /// Takes the next part of the member's contents.
    fn data(&mut self, bytes: &[u8]) -> Result<()>;

    /// Takes the next part of the member's contents from a file, which lets the last stage clone it.
    ///
    /// A stage that leaves the contents alone forwards this call. One that must see them calls
    /// [`read_range`]. There is no default, because one would silently turn cloning off.
    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()>;

    /// Ends the member. This does not make it durable.
    fn end(&mut self) -> Result<()>;

    /// Ends the archive and finishes the rest of the chain. This does not make anything durable.
    fn finish(self: Box<Self>) -> Result<()>;
}

impl<S: ByteSink + ?Sized> ByteSink for Box<S> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        S::write(self, bytes)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        S::flush(self, how)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        S::finish(*self)
    }
}

impl<S: MemberSink + ?Sized> MemberSink for Box<S> {
    fn begin(&mut self, member: &Member) -> Result<()> {
        S::begin(self, member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        S::data(self, bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        S::data_from(self, file, range)
    }

    fn end(&mut self) -> Result<()> {
        S::end(self)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        S::finish(*self)
    }
}

/// Reads `range` of `file` and gives it to `consume` in pieces, for stages that must see the bytes
/// of a [`MemberSink::data_from`].
///
/// Fails with [`Error::ShortSource`] if the file ends before the range does.
pub fn read_range(
    file: &File,
    range: Range<u64>,
    mut consume: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    const PIECE: u64 = 256 << 10;
    let mut buffer = ReadBuffer::new(range.end.saturating_sub(range.start).min(PIECE) as usize);
    let mut offset = range.start;
    while offset < range.end {
        let wanted = (range.end - offset).min(PIECE) as usize;
        match file.read_at(&mut buffer[..wanted], offset) {
            Ok(0) => return Err(Error::ShortSource { end: offset, expected: range.end }),
            Ok(read) => {
                consume(&buffer[..read])?;
                offset += read as u64;
            }
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::io("read the source file", error)),
        }
    }
    Ok(())
}
