//! Bounds the members of an archive. Verify and combine remember something of each, and a small
//! compressed archive can hold any number of them.

use astreamer::{Filter, Member, MemberSink};
use pgbase_core::{Error, ErrorKind};

use crate::index::MAX_MEMORY;

/// What a member counts for besides its path, which allows some thirty million of them.
const MEMBER_COST: usize = 32;

pub(crate) fn limited(next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
    let mut spent = 0;
    let count = move |member: &Member| {
        spent += MEMBER_COST + member.path().len();
        if spent > MAX_MEMORY {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("the list of an archive's members is over the limit of {MAX_MEMORY} bytes"),
            ));
        }
        Ok(true)
    };
    Box::new(Filter::fallible(count, next))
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
