//! Reads backups that are kept in frames.
//!
//! A [`Window`] runs ahead over the files to come, and a [`Prefetch`] over the pieces of one file.
//! Both only ask the [`Fetcher`] for frames early. A read never depends on them.

mod buffers;
mod deferred;
mod fetcher;
mod file;
mod layout;
mod prefetch;
mod runs;
mod window;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use astreamer::{Member, MemberKind, MemberSink, send_bytes};
use pgbase_core::{Archive, CancelToken, Error, Result, names};
use pgbase_format::manifest::PathList;

pub(crate) use self::fetcher::{FETCH_THREADS, Fetcher};
pub(crate) use self::file::FramedFile;
pub use self::layout::{Frame, FrameRun, Piece, SeekableBackup};
pub(crate) use self::prefetch::{Prefetch, Version};
pub(crate) use self::window::{Needs, Window};
use crate::CombineError;
use crate::failure::mark_damage;
use crate::members::{IndexedFile, MemberIndex, MemberLimit, is_inside};

/// An open [`SeekableBackup`].
pub(crate) struct FramedBackup {
    layout: Arc<dyn SeekableBackup>,
    pub index: MemberIndex,
    /// The user and group of the control file.
    owner: (u64, u64),
    pub fetcher: Arc<Fetcher>,
    spills: AtomicBool,
    cancel: CancelToken,
}

impl FramedBackup {
    pub fn open(
        layout: &Arc<dyn SeekableBackup>,
        fetcher: &Arc<Fetcher>,
        cancel: &CancelToken,
    ) -> Result<Arc<Self>> {
        let (mut index, mut limit) = (MemberIndex::default(), MemberLimit::default());
        let mut owner = (0, 0);
        let mut visit = |archive: Archive, member: Member, place| {
            cancel.check()?;
            limit.count(&member)?;
            // An archive counts even if it has nothing but its top.
            index.number_of(archive);
            if member.path() == b"." && member.kind() == MemberKind::Directory {
                return Ok(());
            } else if !is_inside(member.path()) {
                return Err(CombineError::leads_outside(layout.location(), &member));
            } else if member.path() == names::CONTROL_FILE.as_bytes() {
                owner = (member.uid(), member.gid());
            }
            index.add(archive, &member, place);
            Ok(())
        };
        layout.members(&mut visit, cancel).and_then(|()| index.seal()).map_err(mark_damage)?;
        // Parents come first.
        index.others.sort_by(|one, other| one.1.path().cmp(other.1.path()));
        let (layout, fetcher, cancel) = (Arc::clone(layout), Arc::clone(fetcher), cancel.clone());
        let spills = AtomicBool::new(false);
        Ok(Arc::new(Self { layout, index, owner, fetcher, spills, cancel }))
    }

    /// Lets its frames wait in the fetcher's spool when memory is short.
    pub fn spill(&self) {
        self.spills.store(true, Ordering::Relaxed);
    }

    /// Opens the file at `path` in the cluster, if there is one. Fetches nothing.
    pub fn file(self: &Arc<Self>, path: &[u8]) -> Result<Option<Arc<FramedFile>>> {
        self.index.file(path)?.map(|entry| FramedFile::open(self, path, entry)).transpose()
    }

    /// Where a file starts. Files that are read in this order share their frames best.
    pub fn position_of(&self, entry: &IndexedFile) -> Option<(u64, u32)> {
        let first = *self.layout.pieces(entry.place).ok()?.first()?;
        Some((first.frame.number, first.offset))
    }

    /// The positions in `files`, which are the index's, of those in `archive`.
    fn files_of(&self, files: &PathList, archive: Archive) -> impl Iterator<Item = usize> {
        let files = files.iter().filter(move |it| self.index.decode(it.facts()).archive == archive);
        files.map(|file| file.position())
    }

    fn file_at(&self, files: &PathList, position: usize) -> Option<(Vec<u8>, IndexedFile)> {
        files.get(position).map(|file| (file.path(), self.index.decode(file.facts())))
    }

    fn others_of(&self, archive: Archive) -> impl Iterator<Item = Member> {
        let skipped = archive.path_prefix().len();
        let others = self.index.others.iter().filter(move |other| other.0 == archive);
        others.map(move |(_, member)| member.clone().with_path(&member.path()[skipped..]))
    }

    fn member_of(&self, path: &[u8], entry: &IndexedFile) -> Member {
        let member = Member::file(&path[entry.archive.path_prefix().len()..], entry.size);
        let (user, group) = self.owner;
        member.with_mode(entry.mode).with_mtime(entry.mtime).with_owner(user, group)
    }

    /// The first member of `archive` that `is_wanted`. The files come last.
    pub fn find_member(
        &self,
        archive: Archive,
        is_wanted: impl FnMut(&Member) -> bool,
    ) -> Result<Option<Member>> {
        let all = self.index.files()?;
        let files = self.files_of(&all, archive).filter_map(|at| self.file_at(&all, at));
        let files = files.map(|(path, entry)| self.member_of(&path, &entry));
        Ok(self.others_of(archive).chain(files).find(is_wanted))
    }

    /// Sends the members of `archive` to `sink`, and finishes it. WAL segments come last and in the
    /// order of their names, as their check needs.
    pub fn stream(self: &Arc<Self>, archive: Archive, mut sink: Box<dyn MemberSink>) -> Result<()> {
        self.others_of(archive).try_for_each(|member| send_bytes(&mut *sink, &member, &[]))?;
        let all = self.index.files()?;
        let mut order: Vec<_> = self.files_of(&all, archive).collect();
        order.sort_by_cached_key(|&position| match self.file_at(&all, position) {
            Some((path, entry)) if Archive::Base.segment_name(&path).is_none() => {
                self.position_of(&entry).unwrap_or_default()
            }
            _ => (u64::MAX, u32::MAX),
        });
        let files = order.into_iter().filter_map(|position| self.file_at(&all, position));
        let with_needs = files.map(|(path, entry)| {
            let mut needs = Needs::default();
            FramedFile::open(self, &path, entry).iter().for_each(|file| needs.add(file, false));
            ((path, entry), needs)
        });
        let start = |(path, entry): &(Vec<u8>, IndexedFile)| {
            let file = FramedFile::open(self, path, *entry)?;
            Ok::<_, Error>((Prefetch::of_whole(&file), file))
        };
        self.fetcher.with_threads(FETCH_THREADS, || {
            for (job, started, _room) in Window::new(&self.fetcher, with_needs, &start) {
                let (prefetch, file) = started.unwrap_or_else(|| start(&job))?;
                sink.begin(&self.member_of(&job.0, &job.1))?;
                file.read_all(prefetch, |bytes| sink.data(bytes))?;
                sink.end()?;
            }
            sink.finish()
        })
    }
}
