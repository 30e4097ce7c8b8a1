//! Files that reached the target unread, and whose checksums are taken from there later.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{CancelToken, Member, MemberSink, Result, read_range};
use pgbase_format::manifest::ChecksumAlgorithm;

use crate::check::RecordedFiles;
use crate::checksum::Checksummer;
use crate::{Archive, CheckError, Target, lock};

/// All that a manifest needs of a member, in half the memory.
struct Pending {
    archive: Archive,
    path: Box<[u8]>,
    size: u64,
    mtime: i64,
}

pub(super) struct Clones {
    recorded: Option<Arc<Mutex<RecordedFiles>>>,
    /// The largest is last.
    pending: Mutex<Vec<Pending>>,
}

impl Clones {
    pub fn new(recorded: Option<Arc<Mutex<RecordedFiles>>>) -> Self {
        Self { recorded, pending: Mutex::default() }
    }

    /// Passes everything to `next`, and to `recorder` the members that are not cloned.
    pub fn defer(
        self: &Arc<Self>,
        archive: Archive,
        recorder: Box<dyn MemberSink>,
        next: Box<dyn MemberSink>,
    ) -> Box<dyn MemberSink> {
        let (clones, cloned, current) = (Arc::clone(self), Vec::new(), Current::Cloned);
        Box::new(Deferrer { clones, archive, cloned, current, recorder, next })
    }

    pub fn next(&self, target: &dyn Target) -> Result<Option<ClonedFile<'_>>> {
        let Some(Pending { archive, path, size, mtime }) = lock(&self.pending).pop() else {
            return Ok(None);
        };
        let member = Member::file(path, size).with_mtime(mtime);
        let file = target.read_back(archive, member.as_path())?;
        let recorded = self.recorded.as_deref();
        let algorithm = recorded.map_or(ChecksumAlgorithm::None, |files| lock(files).algorithm());
        let (file, checksummer) = (Arc::new(file), Checksummer::new(algorithm));
        Ok(Some(ClonedFile { recorded, archive, member, file, algorithm, checksummer, seen: 0 }))
    }

    pub fn digest_the_rest(&self, target: &dyn Target, cancel: &CancelToken) -> Result<()> {
        while let Some(mut clone) = self.next(target)? {
            if clone.needs_contents() {
                read_range(&clone.file(), 0..clone.member.size(), |bytes| {
                    clone.update(bytes);
                    cancel.check()
                })?;
            }
            clone.finish()?;
        }
        Ok(())
    }
}

/// A clone in the target that is not yet in the manifest. Give it its contents, then
/// [`finish`](Self::finish) it; a source that drops one must fail the backup.
#[must_use = "the file is missing from the manifest until it is finished"]
pub struct ClonedFile<'a> {
    recorded: Option<&'a Mutex<RecordedFiles>>,
    archive: Archive,
    member: Member,
    file: Arc<File>,
    algorithm: ChecksumAlgorithm,
    checksummer: Checksummer,
    seen: u64,
}

impl ClonedFile<'_> {
    /// The archive that it belongs to.
    pub fn archive(&self) -> Archive {
        self.archive
    }

    /// Its path in that archive, its size and its time.
    pub fn member(&self) -> &Member {
        &self.member
    }

    /// The clone, open for reading.
    pub fn file(&self) -> Arc<File> {
        Arc::clone(&self.file)
    }

    /// Whether the manifest wants a checksum. If not, it can be finished unread.
    pub fn needs_contents(&self) -> bool {
        self.algorithm != ChecksumAlgorithm::None
    }

    /// Takes the next part of the contents.
    pub fn update(&mut self, bytes: &[u8]) {
        self.seen += bytes.len() as u64;
        self.checksummer.update(bytes);
    }

    /// Enters it in the manifest. Fails if a checksum is wanted and contents are missing.
    pub fn finish(self) -> Result<()> {
        if self.needs_contents() && self.seen != self.member.size() {
            let (path, expected) = (self.member.as_path().into(), self.member.size());
            return Err(CheckError::Size { path, expected, actual: self.seen }.into());
        }
        if let Some(recorded) = self.recorded {
            let checksum = self.checksummer.finish();
            lock(recorded).add(&self.archive.path_prefix(), &self.member, &checksum)?;
        }
        Ok(())
    }
}

impl fmt::Debug for ClonedFile<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClonedFile").field("member", &self.member).finish_non_exhaustive()
    }
}

enum Current {
    /// It shows only with the contents whether a member is cloned.
    Undecided(Member),
    Recorded,
    Cloned,
}

struct Deferrer {
    clones: Arc<Clones>,
    archive: Archive,
    cloned: Vec<Pending>,
    current: Current,
    recorder: Box<dyn MemberSink>,
    next: Box<dyn MemberSink>,
}

impl Deferrer {
    fn record(&mut self, call: impl FnOnce(&mut dyn MemberSink) -> Result<()>) -> Result<()> {
        if let Current::Undecided(member) = &self.current {
            self.recorder.begin(member)?;
            self.current = Current::Recorded;
        }
        match self.current {
            Current::Cloned => Ok(()),
            _ => call(&mut *self.recorder),
        }
    }
}

impl MemberSink for Deferrer {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.current = Current::Undecided(member.clone());
        self.next.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.record(|recorder| recorder.data(bytes))?;
        self.next.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        if let Current::Undecided(member) = &self.current
            && range == (0..member.size())
        {
            let (path, size, mtime) = (member.path().into(), member.size(), member.mtime());
            self.cloned.push(Pending { archive: self.archive, path, size, mtime });
            self.current = Current::Cloned;
        }
        self.record(|recorder| recorder.data_from(file, range.clone()))?;
        self.next.data_from(file, range)
    }

    fn end(&mut self) -> Result<()> {
        self.record(|recorder| recorder.end())?;
        self.next.end()
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.recorder.finish()?;
        self.next.finish()?;
        let mut pending = lock(&self.clones.pending);
        pending.append(&mut self.cloned);
        pending.sort_by_key(|file| file.size);
        Ok(())
    }
}
