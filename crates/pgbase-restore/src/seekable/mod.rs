//! Reads backups that are kept in frames.
//!
//! A [`Window`] runs ahead over the files to come, and a [`Prefetch`] over the pieces of one file.
//! Both only ask the [`Fetcher`] for frames early. A read never depends on them.

mod deferred;
mod fetcher;
mod file;
mod layout;
mod prefetch;
mod window;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use astreamer::{Member, MemberKind, MemberSink, send_bytes};
use pgbase_core::{Archive, CancelToken, Error, Result, names};

pub(crate) use self::fetcher::{FETCH_THREADS, Fetcher};
pub(crate) use self::file::FramedFile;
pub use self::layout::{Frame, Piece, SeekableBackup};
pub(crate) use self::prefetch::{Prefetch, Version};
pub(crate) use self::window::{Needs, Window};
use crate::CombineError;
use crate::failure::mark_damage;
use crate::members::{IndexedFile, MemberIndex, MemberLimit, is_inside};

/// An open [`SeekableBackup`].
pub(crate) struct FramedBackup {
    layout: Arc<dyn SeekableBackup>,
    pub index: MemberIndex,
    pub archives: Vec<Archive>,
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
        let (mut archives, mut owner) = (Vec::new(), (0, 0));
        let mut visit = |archive: Archive, member: Member, place| {
            cancel.check()?;
            limit.count(&member)?;
            if !archives.contains(&archive) {
                archives.push(archive);
            }
            if member.path() == b"." && member.kind() == MemberKind::Directory {
                return Ok(());
            } else if !is_inside(member.path()) {
                return Err(CombineError::leads_outside(layout.location(), &member));
            } else if member.path() == names::CONTROL_FILE.as_bytes() {
                owner = (member.uid(), member.gid());
            }
            index.add(archive, &member, place).map(drop)
        };
        layout.members(&mut visit, cancel).map_err(mark_damage)?;
        // Parents come first.
        index.others.sort_by(|one, other| one.1.path().cmp(other.1.path()));
        let (layout, fetcher, cancel) = (Arc::clone(layout), Arc::clone(fetcher), cancel.clone());
        let spills = AtomicBool::new(false);
        Ok(Arc::new(Self { layout, index, archives, owner, fetcher, spills, cancel }))
    }

    /// Lets its frames wait in the fetcher's spool when memory is short.
    pub fn spill(&self) {
        self.spills.store(true, Ordering::Relaxed);
    }

    /// Opens the file at `path` in the cluster, if there is one. Fetches nothing.
    pub fn file(self: &Arc<Self>, path: &[u8]) -> Result<Option<Arc<FramedFile>>> {
        self.index.files.get(path).map(|entry| FramedFile::open(self, path, *entry)).transpose()
    }

    /// Where a file starts. Files that are read in this order share their frames best.
    pub fn position_of(&self, entry: &IndexedFile) -> Option<(u64, u32)> {
        let first = *self.layout.pieces(entry.place).ok()?.first()?;
        Some((first.frame.number, first.offset))
    }

    fn files_of(&self, archive: Archive) -> impl Iterator<Item = (&[u8], &IndexedFile)> {
        let files = self.index.files.iter().map(|(path, entry)| (&**path, entry));
        files.filter(move |(_, entry)| entry.archive == archive)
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

    /// The members of `archive`, the files last.
    pub fn members(&self, archive: Archive) -> impl Iterator<Item = Member> {
        let files = self.files_of(archive).map(|(path, entry)| self.member_of(path, entry));
        self.others_of(archive).chain(files)
    }

    /// Sends the members of `archive` to `sink`, and finishes it. WAL segments come last and in the
    /// order of their names, as their check needs.
    pub fn stream(self: &Arc<Self>, archive: Archive, mut sink: Box<dyn MemberSink>) -> Result<()> {
        self.others_of(archive).try_for_each(|member| send_bytes(&mut *sink, &member, &[]))?;
        let mut files: Vec<_> = self.files_of(archive).collect();
        files.sort_by_cached_key(|(path, entry)| match Archive::Base.segment_name(path) {
            Some(_) => (true, None),
            None => (false, self.position_of(entry)),
        });
        let with_needs = files.into_iter().map(|(path, entry)| {
            let mut needs = Needs::default();
            FramedFile::open(self, path, *entry).iter().for_each(|file| needs.add(file, false));
            ((path, entry), needs)
        });
        let start = |&(path, entry): &(&[u8], &IndexedFile)| {
            let file = FramedFile::open(self, path, *entry)?;
            Ok::<_, Error>((Prefetch::of_whole(&file), file))
        };
        self.fetcher.with_threads(FETCH_THREADS, || {
            for (job, started, _room) in Window::new(&self.fetcher, with_needs, &start) {
                let (prefetch, file) = started.unwrap_or_else(|| start(&job))?;
                sink.begin(&self.member_of(job.0, job.1))?;
                file.read_all(prefetch, |bytes| sink.data(bytes))?;
                sink.end()?;
            }
            sink.finish()
        })
    }
}
