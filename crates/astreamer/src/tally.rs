//! Holds the caller of a [`MemberSink`](crate::MemberSink) to its contract.

use crate::member_path::as_path;
use crate::{Error, Member, Result};

/// Checks the order of calls, and that each member gets exactly its size.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    open: bool,
    path: Vec<u8>,
    expected: u64,
    actual: u64,
}

impl Tally {
    pub(crate) fn begin(&mut self, member: &Member) -> Result<()> {
        if self.open {
            return Err(Error::OutOfOrder("a member began before the last one ended"));
        }
        member.path().clone_into(&mut self.path);
        (self.open, self.expected, self.actual) = (true, member.size(), 0);
        Ok(())
    }

    /// Call this before using the bytes, so that none beyond the size is ever written.
    pub(crate) fn data(&mut self, length: usize) -> Result<()> {
        self.range(length as u64)
    }

    /// As [`data`](Self::data), for bytes that are not in memory.
    pub(crate) fn range(&mut self, length: u64) -> Result<()> {
        if !self.open {
            return Err(Error::OutOfOrder("data came outside a member"));
        }
        self.actual = self.actual.saturating_add(length);
        if self.actual > self.expected { Err(self.wrong_size()) } else { Ok(()) }
    }

    /// Returns the size of the member.
    pub(crate) fn end(&mut self) -> Result<u64> {
        if !self.open {
            return Err(Error::OutOfOrder("a member ended that never began"));
        }
        if self.actual != self.expected {
            return Err(self.wrong_size());
        }
        self.open = false;
        Ok(self.actual)
    }

    pub(crate) fn finish(&self) -> Result<()> {
        if self.open { Err(Error::OutOfOrder("the archive ended inside a member")) } else { Ok(()) }
    }

    fn wrong_size(&self) -> Error {
        let path = as_path(&self.path).to_owned();
        Error::WrongSize { path, expected: self.expected, actual: self.actual }
    }
}
