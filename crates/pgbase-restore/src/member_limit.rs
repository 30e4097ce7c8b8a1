//! Bounds the members of an archive. Verify and combine remember something of each, and a small
//! compressed archive can hold any number of them.

use std::fs::File;
use std::ops::Range;

use astreamer::{Member, MemberSink};
use pgbase_core::{Error, Result};

use crate::index::MAX_MEMORY;

/// What a member counts for besides its path, which allows some thirty million of them.
const MEMBER_COST: usize = 32;

pub(crate) fn limited(next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
    Box::new(Limited { spent: 0, next })
}

struct Limited {
    spent: usize,
    next: Box<dyn MemberSink>,
}

impl MemberSink for Limited {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.spent += MEMBER_COST + member.path().len();
        if self.spent > MAX_MEMORY {
            return Err(Error::other(format!(
                "the list of an archive's members is over the limit of {MAX_MEMORY} bytes"
            )));
        }
        self.next.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.next.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.next.data_from(file, range)
    }

    fn end(&mut self) -> Result<()> {
        self.next.end()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}

#[cfg(test)]
mod tests {
    use astreamer::{Blackhole, send_bytes};

    use super::*;

    #[test]
    fn endless_members_are_refused() {
        let (mut sink, member) = (limited(Box::new(Blackhole)), Member::directory("a"));
        let mut send = |count| (0..count).try_for_each(|_| send_bytes(&mut *sink, &member, &[]));
        send(MAX_MEMORY / 64).unwrap();
        assert!(send(MAX_MEMORY / 64).unwrap_err().to_string().contains("over the limit"));
    }
}
