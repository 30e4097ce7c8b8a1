//! The stage that computes a checksum of each file.

use std::fmt;
use std::fs::File;
use std::ops::Range;

use crate::tally::Tally;
use crate::{Digest, DigestAlgorithm, Hasher, Member, MemberKind, MemberSink, Result, read_range};

type Choose = dyn FnMut(&Member) -> Option<DigestAlgorithm> + Send;
type Report = dyn FnMut(&Member, Digest) -> Result<()> + Send;

/// Computes a checksum of each regular file, and passes every member on unchanged.
///
/// A digest is reported before the next stage is told of the member's end. An error from the report
/// fails the chain, so the report can also be the place that compares. Otherwise calls block and
/// fail as those of `next` do.
pub struct Digester {
    choose: Box<Choose>,
    report: Box<Report>,
    next: Box<dyn MemberSink>,
    tally: Tally,
    current: Option<(Member, Hasher)>,
}

impl Digester {
    /// Uses `algorithm` for every regular file.
    pub fn new(
        algorithm: DigestAlgorithm,
        report: impl FnMut(&Member, Digest) -> Result<()> + Send + 'static,
        next: Box<dyn MemberSink>,
    ) -> Self {
        Self::per_member(move |_| Some(algorithm), report, next)
    }

    /// Asks `choose` about each regular file. One that gets `None` is neither read nor reported.
    pub fn per_member(
        choose: impl FnMut(&Member) -> Option<DigestAlgorithm> + Send + 'static,
        report: impl FnMut(&Member, Digest) -> Result<()> + Send + 'static,
        next: Box<dyn MemberSink>,
    ) -> Self {
        let (choose, report) = (Box::new(choose), Box::new(report));
        Self { choose, report, next, tally: Tally::default(), current: None }
    }
}

impl MemberSink for Digester {
    fn begin(&mut self, member: &Member) -> Result<()> {
        if member.kind() == MemberKind::File
            && let Some(algorithm) = (self.choose)(member)
        {
            self.tally.begin(member)?;
            self.current = Some((member.clone(), Hasher::new(algorithm)));
        }
        self.next.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some((_, hasher)) = &mut self.current {
            self.tally.data(bytes.len())?;
            hasher.update(bytes);
        }
        self.next.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        match self.current {
            // Passing on the very bytes that were hashed keeps the digest true if the file changes.
            Some(_) => read_range(file, range, |bytes| self.data(bytes)),
            None => self.next.data_from(file, range),
        }
    }

    fn end(&mut self) -> Result<()> {
        if let Some((member, hasher)) = self.current.take() {
            self.tally.end()?;
            (self.report)(&member, hasher.finish())?;
        }
        self.next.end()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.tally.finish()?;
        self.next.finish()
    }
}

impl fmt::Debug for Digester {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Digester").field("member", &self.tally).finish_non_exhaustive()
    }
}
