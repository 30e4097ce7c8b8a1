//! The stage that drops members.

use std::fmt;
use std::fs::File;
use std::ops::Range;

use crate::{Member, MemberSink, Result};

type Judge = dyn FnMut(&Member) -> Result<bool> + Send;

/// Passes on only some of the members.
///
/// Each is judged alone: dropping a directory does not drop what is in it. Calls block and fail
/// as those of `next` do.
pub struct Filter {
    keep: Box<Judge>,
    next: Box<dyn MemberSink>,
    dropping: bool,
}

impl Filter {
    /// Gives `next` the members for which `keep` returns true.
    pub fn new(
        mut keep: impl FnMut(&Member) -> bool + Send + 'static,
        next: Box<dyn MemberSink>,
    ) -> Self {
        Self::fallible(move |member| Ok(keep(member)), next)
    }

    /// The same as [`new`](Self::new), except that an error from `keep` fails the chain. One
    /// that always keeps serves as a stage that only looks at members.
    pub fn fallible(
        keep: impl FnMut(&Member) -> Result<bool> + Send + 'static,
        next: Box<dyn MemberSink>,
    ) -> Self {
        Self { keep: Box::new(keep), next, dropping: false }
    }

    /// The next stage, for members that are not to be judged.
    pub(crate) fn next(&mut self) -> &mut dyn MemberSink {
        &mut *self.next
    }
}

impl MemberSink for Filter {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.dropping = !(self.keep)(member)?;
        if self.dropping { Ok(()) } else { self.next.begin(member) }
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if self.dropping { Ok(()) } else { self.next.data(bytes) }
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        if self.dropping { Ok(()) } else { self.next.data_from(file, range) }
    }

    fn end(&mut self) -> Result<()> {
        if std::mem::take(&mut self.dropping) { Ok(()) } else { self.next.end() }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter").field("dropping", &self.dropping).finish_non_exhaustive()
    }
}
