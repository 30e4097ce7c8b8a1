//! The stages that add a member, or add to one.

use std::fmt;
use std::fs::File;
use std::ops::Range;

use crate::member_path::normalize;
use crate::{Error, Filter, Member, MemberKind, MemberSink, Result, send_bytes};

/// Gives `member` the size of `contents`, and its path as a parser would spell it.
fn describe(member: Member, contents: &[u8]) -> Member {
    let path = normalize(member.path());
    member.with_path(path).with_size(contents.len() as u64)
}

/// Adds one member to an archive, and drops any incoming member of the same path.
///
/// Calls block and fail as those of `next` do.
pub struct Inject {
    /// `None` once it is sent.
    addition: Option<(Member, Vec<u8>)>,
    first: bool,
    others: Box<Filter>,
}

impl Inject {
    /// Adds `member` after all others. Its size is taken from `contents`.
    ///
    /// Contents for anything but a regular file fail the chain with [`Error::WrongSize`].
    pub fn new(member: Member, contents: Vec<u8>, next: Box<dyn MemberSink>) -> Self {
        let member = describe(member, &contents);
        let path = member.path().to_vec();
        let others = Box::new(Filter::new(move |incoming| incoming.path() != path, next));
        Self { addition: Some((member, contents)), first: false, others }
    }

    /// Like [`new`](Self::new), but puts the member before all others.
    pub fn first(member: Member, contents: Vec<u8>, next: Box<dyn MemberSink>) -> Self {
        Self { first: true, ..Self::new(member, contents, next) }
    }

    fn send(&mut self) -> Result<()> {
        match self.addition.take() {
            Some((member, contents)) => send_bytes(self.others.next(), &member, &contents),
            None => Ok(()),
        }
    }
}

impl MemberSink for Inject {
    fn begin(&mut self, member: &Member) -> Result<()> {
        if self.first {
            self.send()?;
        }
        self.others.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.others.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.others.data_from(file, range)
    }

    fn end(&mut self) -> Result<()> {
        self.others.end()
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.send()?;
        self.others.finish()
    }
}

// Contents stay out of both Debug forms, since they may hold a password.
impl fmt::Debug for Inject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inject")
            .field("unsent", &self.addition.as_ref().map(|(member, _)| member.as_path()))
            .field("first", &self.first)
            .finish_non_exhaustive()
    }
}

/// Adds bytes to the end of one file of an archive, or adds the file if it never comes.
///
/// Nothing is put between the old contents and the new. Fails with [`Error::UnsupportedMember`] if
/// the incoming member of that path is not a regular file, and otherwise blocks and fails as `next` does.
pub struct Append {
    member: Member,
    extra: Vec<u8>,
    next: Box<dyn MemberSink>,
    seen: bool,
    inside: bool,
}

impl Append {
    /// Appends `extra` to the file at `member`'s path, which keeps its own mode, owner and time.
    ///
    /// If there is no such file, `member` is added after all others, with `extra` as its contents.
    pub fn new(member: Member, extra: Vec<u8>, next: Box<dyn MemberSink>) -> Self {
        Self { member: describe(member, &extra), extra, next, seen: false, inside: false }
    }
}

impl MemberSink for Append {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.inside = member.path() == self.member.path();
        if !self.inside {
            return self.next.begin(member);
        }
        self.seen = true;
        let reason = match (member.kind(), member.size().checked_add(self.extra.len() as u64)) {
            (MemberKind::File, Some(size)) => {
                return self.next.begin(&member.clone().with_size(size));
            }
            (MemberKind::File, None) => "it is too large to append to",
            _ => "only a regular file can be appended to",
        };
        Err(Error::UnsupportedMember { path: member.as_path().to_owned(), reason: reason.into() })
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.next.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.next.data_from(file, range)
    }

    fn end(&mut self) -> Result<()> {
        if std::mem::take(&mut self.inside) {
            self.next.data(&self.extra)?;
        }
        self.next.end()
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        if !self.seen {
            send_bytes(&mut *self.next, &self.member, &self.extra)?;
        }
        self.next.finish()
    }
}

impl fmt::Debug for Append {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Append")
            .field("path", &self.member.as_path())
            .field("seen", &self.seen)
            .finish_non_exhaustive()
    }
}
