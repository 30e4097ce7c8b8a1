//! A fork in a chain.

use std::fmt;
use std::fs::File;
use std::ops::Range;

use crate::{ByteSink, Flush, Member, MemberSink, Result};

/// Gives the same bytes or members to two chains.
///
/// Every call goes to the first, and then, unless that failed, to the second. So put a chain that
/// checks first: the other is finished only once the check has passed. Calls block and fail
/// as those of the two chains do.
pub struct Tee<A: ?Sized, B: ?Sized = A> {
    first: Box<A>,
    second: Box<B>,
}

impl<A: ?Sized, B: ?Sized> Tee<A, B> {
    /// Forks into two [`ByteSink`]s or two [`MemberSink`]s.
    pub fn new(first: Box<A>, second: Box<B>) -> Self {
        Self { first, second }
    }
}

impl<A: ?Sized, B: ?Sized> fmt::Debug for Tee<A, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tee").finish_non_exhaustive()
    }
}

impl<A: ByteSink + ?Sized, B: ByteSink + ?Sized> ByteSink for Tee<A, B> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.first.write(bytes)?;
        self.second.write(bytes)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.first.flush(how)?;
        self.second.flush(how)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.first.finish()?;
        self.second.finish()
    }
}

impl<A: MemberSink + ?Sized, B: MemberSink + ?Sized> MemberSink for Tee<A, B> {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.first.begin(member)?;
        self.second.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.first.data(bytes)?;
        self.second.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.first.data_from(file, range.clone())?;
        self.second.data_from(file, range)
    }

    fn end(&mut self) -> Result<()> {
        self.first.end()?;
        self.second.end()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.first.finish()?;
        self.second.finish()
    }
}
