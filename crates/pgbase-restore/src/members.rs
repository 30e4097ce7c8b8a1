//! The members of a backup's archives: which are safe, how many may be, and where each is kept.

use std::collections::BTreeMap;

use astreamer::{Filter, Member, MemberKind, MemberSink};
use pgbase_core::names::as_path;
use pgbase_core::{Archive, Error, ErrorKind, Result};

use crate::CombineError;
use crate::index::MAX_MEMORY;

/// What a member counts for besides its path, which allows some thirty million of them.
const MEMBER_COST: usize = 32;

/// Whether `path` names something below the directory that it is relative to, in the one spelling.
pub(crate) fn is_inside(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').all(|part| !matches!(part, b"" | b"." | b".."))
}

/// Bounds the members of an archive. Something is remembered of each, and a small compressed
/// archive can hold any number of them.
#[derive(Default)]
pub(crate) struct MemberLimit(usize);

impl MemberLimit {
    pub fn count(&mut self, member: &Member) -> Result<()> {
        self.0 += MEMBER_COST + member.path().len();
        if self.0 > MAX_MEMORY {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("the list of an archive's members is over the limit of {MAX_MEMORY} bytes"),
            ));
        }
        Ok(())
    }

    pub fn before(mut self, next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
        Box::new(Filter::fallible(move |member| self.count(member).map(|()| true), next))
    }
}

/// The members of a backup whose files can be read in any order, by their paths in the cluster.
#[derive(Default)]
pub(crate) struct MemberIndex {
    pub files: BTreeMap<Box<[u8]>, IndexedFile>,
    /// The directories and links.
    pub others: Vec<(Archive, Member)>,
}

#[derive(Clone, Copy)]
pub(crate) struct IndexedFile {
    /// What the holder of the contents finds them by.
    pub place: u64,
    pub size: u64,
    pub mode: u32,
    pub mtime: i64,
    pub archive: Archive,
}

impl MemberIndex {
    /// Gives the entry back if `member` is a file.
    pub fn add(
        &mut self,
        archive: Archive,
        member: &Member,
        place: u64,
    ) -> Result<Option<IndexedFile>> {
        let path = [archive.path_prefix().as_bytes(), member.path()].concat();
        if member.kind() != MemberKind::File {
            self.others.push((archive, member.clone().with_path(path)));
            return Ok(None);
        }
        if self.files.contains_key(&*path) {
            return Err(CombineError::invalid(as_path(&path), "it occurs twice in its backup"));
        }
        let (size, mode, mtime) = (member.size(), member.mode(), member.mtime());
        let file = IndexedFile { place, size, mode, mtime, archive };
        self.files.insert(path.into(), file);
        Ok(Some(file))
    }
}

#[cfg(test)]
mod tests {
    use astreamer::{Blackhole, send_bytes};

    use super::*;

    #[test]
    fn endless_members_are_refused() {
        let mut sink = MemberLimit::default().before(Box::new(Blackhole));
        let member = Member::directory("a");
        let mut send = |count| (0..count).try_for_each(|_| send_bytes(&mut *sink, &member, &[]));
        send(MAX_MEMORY / 64).unwrap();
        assert!(send(MAX_MEMORY / 64).unwrap_err().to_string().contains("over the limit"));
    }

    #[test]
    fn only_a_plain_relative_path_is_inside() {
        assert!(is_inside(b"base/1/..2") && is_inside(b".a"));
        for path in ["", "/a", "a/", "a//b", "./a", "a/../b", ".."] {
            assert!(!is_inside(path.as_bytes()), "{path}");
        }
    }
}
