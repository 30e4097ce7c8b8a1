//! The members of a backup's archives: which are safe, how many may be, and where each is kept.

use std::borrow::Cow;

use astreamer::{Filter, Member, MemberKind, MemberSink};
use pgbase_core::names::as_path;
use pgbase_core::{Archive, Error, ErrorKind, Result};
use pgbase_format::manifest::{Facts, PathList};

use crate::CombineError;
use crate::index::MAX_MEMORY;
use crate::table::{SpooledTable, TableSpool};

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
    files: PathList,
    /// Takes the place of `files`, once they have left memory.
    spooled: Option<SpooledTable>,
    /// Those that have a member, in the order of their first.
    pub archives: Vec<Archive>,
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
    /// The number by which the facts of a file name `archive`, which is noted if it is new.
    pub fn number_of(&mut self, archive: Archive) -> usize {
        self.archives.iter().rposition(|known| *known == archive).unwrap_or_else(|| {
            self.archives.push(archive);
            self.archives.len() - 1
        })
    }

    /// Gives the entry back if `member` is a file.
    pub fn add(&mut self, archive: Archive, member: &Member, place: u64) -> Option<IndexedFile> {
        let number = self.number_of(archive) as u64;
        let path = [archive.path_prefix().as_bytes(), member.path()].concat();
        if member.kind() != MemberKind::File {
            self.others.push((archive, member.clone().with_path(path)));
            return None;
        }
        let (size, mode, mtime) = (member.size(), member.mode(), member.mtime());
        self.files.push(&path, &[place, size, mode.into(), mtime.cast_unsigned(), number], &[]);
        Some(IndexedFile { place, size, mode, mtime, archive })
    }

    /// Makes the files that were added ready to be found. Fails if one was added twice.
    pub fn seal(&mut self) -> Result<()> {
        let twice =
            |path: Vec<u8>| CombineError::invalid(as_path(&path), "it occurs twice in its backup");
        self.files.sort().map_err(twice)
    }

    /// The bytes of memory that the files take.
    pub fn memory(&self) -> usize {
        self.files.memory()
    }

    /// Moves the sealed files out of memory, if they are many.
    pub fn spill(&mut self, spool: &TableSpool) {
        if spool.wants(self.files.memory())
            && let Some(spooled) = spool.keep([&self.files])
        {
            (self.files, self.spooled) = (PathList::new(), Some(spooled));
        }
    }

    pub fn file(&self, path: &[u8]) -> Result<Option<IndexedFile>> {
        match &self.spooled {
            Some(spooled) => spooled.find(path, |facts| self.decode(facts)),
            None => Ok(self.files.find(path).map(|entry| self.decode(entry.facts()))),
        }
    }

    /// All files, by path, with facts to [`decode`](Self::decode).
    pub fn files(&self) -> Result<Cow<'_, PathList>> {
        let Some(spooled) = &self.spooled else { return Ok(Cow::Borrowed(&self.files)) };
        let mut files = PathList::new();
        spooled.for_each(|path, Facts(facts)| files.push(path, &[], facts))?;
        Ok(Cow::Owned(files))
    }

    pub fn decode(&self, facts: Facts<'_>) -> IndexedFile {
        let ([place, size, mode, mtime, archive], _) = facts.split();
        let archive = self.archives.get(archive as usize).copied().unwrap_or(Archive::Base);
        IndexedFile { place, size, mode: mode as u32, mtime: mtime.cast_signed(), archive }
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
