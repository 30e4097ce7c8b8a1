//! Counts what passes.

use std::fmt;
use std::fs::File;
use std::ops::Range;

use crate::{ByteSink, Flush, Member, MemberSink, Result};

/// Reports how many bytes pass: those of a stream, or the contents of members.
pub struct ByteCounter<S: ?Sized> {
    report: Box<dyn FnMut(u64) + Send>,
    next: Box<S>,
}

impl<S: ?Sized> ByteCounter<S> {
    /// Calls `report` with each increment, once `next` has taken it. That is often, so keep it quick.
    pub fn new(report: impl FnMut(u64) + Send + 'static, next: Box<S>) -> Self {
        Self { report: Box::new(report), next }
    }

    fn passed(&mut self, bytes: u64) {
        if bytes > 0 {
            (self.report)(bytes);
        }
    }
}

impl<S: ?Sized> fmt::Debug for ByteCounter<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ByteCounter").finish_non_exhaustive()
    }
}

impl<S: ByteSink + ?Sized> ByteSink for ByteCounter<S> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.next.write(bytes).map(|()| self.passed(bytes.len() as u64))
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.next.flush(how)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}

impl<S: MemberSink + ?Sized> MemberSink for ByteCounter<S> {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.next.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.next.data(bytes).map(|()| self.passed(bytes.len() as u64))
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        let length = range.end.saturating_sub(range.start);
        self.next.data_from(file, range).map(|()| self.passed(length))
    }

    fn end(&mut self) -> Result<()> {
        self.next.end()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}
