//! What a server's `archive_command` does: archives one file, and a backlog along with it.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use astreamer::lock;
use pgbase_core::{CancelToken, Error, Result, workers};
use pgbase_format::WalSegment;
use pgbase_storage::{LEFTOVER_LIMIT, clean_up};

use super::batch::{Batch, MAX_SEGMENTS};
use super::encode::Encoded;
use super::file::{self, Directory};
use super::origin::Origin;
use super::push::LocalFile;
use super::receipt::Receipts;
use super::{LazyRepository, Pushed, WalFile, beside};
use crate::Repository;

const DEFAULT_JOBS: NonZeroUsize = NonZeroUsize::new(16).unwrap();
/// The server waits for the whole batch, also when it is shutting down.
const BATCH_BYTES: u64 = 1 << 30;

/// Does as [`Repository::push_wal`] for a server's archiver, which asks for one file at a time.
///
/// When the segments after this one are ready too, it pushes up to 1 GiB of them side by side, and
/// the calls for those then return at once. No thread outlives a call.
#[derive(Debug)]
#[must_use = "nothing is archived until this is run"]
pub struct ArchiveCommand<'a> {
    repository: LazyRepository<'a>,
    jobs: NonZeroUsize,
}

impl<'a> ArchiveCommand<'a> {
    /// Describes one call.
    pub fn new(repository: impl Into<LazyRepository<'a>>) -> Self {
        Self { repository: repository.into(), jobs: DEFAULT_JOBS }
    }

    /// Sets how many segments are on their way at once, each compressed in memory. The default is
    /// 16. With 1, only the file that was asked for is pushed.
    pub fn jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs, ..self }
    }

    /// Archives the file at `path`. The outcome is that file's alone: another segment that fails
    /// does so again in its own turn.
    pub fn run(self, path: &Path, cancel: &CancelToken) -> Result<Pushed> {
        let local = LocalFile::open(path)?;
        let WalFile::Segment(first) = local.file else {
            return self.repository.open()?.push_local(&local, cancel);
        };
        let status_directory = path.with_file_name("archive_status");
        let receipts = Receipts::new(&status_directory, self.repository.address());
        let has_receipt = receipts.take(&local);
        if has_receipt && !self.repository.is_nearby() {
            return Ok(Pushed::AlreadyThere);
        }
        let repository = self.repository.open()?;
        if has_receipt && repository.has_wal(local.file, cancel)? {
            return Ok(Pushed::AlreadyThere);
        }
        let limit = (BATCH_BYTES / first.size().bytes()).min(MAX_SEGMENTS).saturating_sub(1);
        let ready: Vec<_> =
            std::iter::successors(Some(file::next(first)), |it| Some(file::next(*it)))
                .take(if self.jobs.get() > 1 { limit as usize } else { 0 })
                .take_while(|segment| status_directory.join(format!("{segment}.ready")).exists())
                .collect();
        let Some(&last) = ready.last() else { return repository.push_local(&local, cancel) };
        let backlog = Backlog {
            repository: &repository,
            batch: Batch { first, last },
            wal_directory: path.with_file_name(""),
            receipts,
            cores: Cores::new(),
            origin: OnceLock::new(),
            cancel: cancel.child(),
        };
        backlog.push(&local, &ready, self.jobs, cancel)
    }
}

struct Backlog<'a> {
    repository: &'a Repository,
    batch: Batch,
    wal_directory: PathBuf,
    receipts: Receipts,
    cores: Cores,
    /// Set once the first segment is settled, to `None` if the others may not follow it.
    origin: OnceLock<Option<Origin>>,
    /// Stops the other segments.
    cancel: CancelToken,
}

impl Backlog<'_> {
    fn push(
        &self,
        local: &LocalFile,
        others: &[WalSegment],
        jobs: NonZeroUsize,
        cancel: &CancelToken,
    ) -> Result<Pushed> {
        let stored = Mutex::new(Vec::<LocalFile>::new());
        let push_other = |(): &mut (), segment: &WalSegment| {
            if let Ok(local) = self.push_other(*segment) {
                lock(&stored).push(local);
            }
            Ok(())
        };
        let threads = NonZeroUsize::new(jobs.get() - 1).unwrap_or(jobs);
        let push_others = || {
            let _stopped =
                workers::for_each(threads, &self.cancel, others.iter(), || (), push_other);
            Ok(())
        };
        let core = self.cores.take();
        let ((), (pushed, markers)) = beside(push_others, || {
            let _release_the_others = Verdict(self);
            self.push_first(local, core, cancel)
        })?;
        // The server asks for none before this call ends, so on a slow link earlier ones would expire.
        let stored = std::mem::take(&mut *lock(&stored));
        for local in &stored {
            self.receipts.give(local);
        }
        if stored.len() == others.len() && !markers.is_empty() {
            let storage = self.repository.storage();
            // One that stays does no harm once the archive has grown beyond it.
            let _ = clean_up(LEFTOVER_LIMIT, cancel, |deadline| {
                markers.iter().try_for_each(|batch| storage.delete(&batch.marker(), deadline))
            });
        }
        Ok(pushed)
    }

    /// Also gives the batches that are complete if this one is.
    fn push_first(
        &self,
        local: &LocalFile,
        core: Core<'_>,
        cancel: &CancelToken,
    ) -> Result<(Pushed, Vec<Batch>)> {
        let (repository, Batch { first, last }) = (self.repository, self.batch);
        let encode = || self.encode(local, first, core, cancel);
        let (origin, encoded) = repository.admit(local, first, encode, cancel)?;
        let pushed = repository.store_wal(local.file, &encoded, cancel)?;
        // Another server may be ahead of this one. If their WAL parts further on, this one's later
        // segments must not take names that are the other's to fill.
        if pushed != Pushed::Stored || self.announce().is_err() {
            return Ok((pushed, Vec::new()));
        }
        self.origin.get_or_init(|| Some(origin));
        let mut batches = repository.unfinished_batches(first.size(), cancel).unwrap_or_default();
        batches.retain(|batch| batch.last.timeline() == last.timeline() && batch.last <= last);
        Ok((pushed, batches))
    }

    fn announce(&self) -> Result<()> {
        let last_directory = Directory::of(self.batch.last);
        if last_directory != Directory::of(self.batch.first) {
            self.repository.add_to_index(last_directory, &self.cancel)?;
        }
        super::mark(self.repository.storage(), &self.batch.marker(), &self.cancel)
    }

    fn push_other(&self, segment: WalSegment) -> Result<LocalFile> {
        let local = LocalFile::open(&self.wal_directory.join(segment.to_string()))?;
        let (actual, encoded) = self.encode(&local, segment, self.cores.take(), &self.cancel)?;
        if local.file != WalFile::Segment(segment) || *self.origin.wait() != Some(actual) {
            return Err(Error::Cancelled);
        }
        self.repository.store_wal(local.file, &encoded, &self.cancel)?;
        Ok(local)
    }

    fn encode(
        &self,
        local: &LocalFile,
        segment: WalSegment,
        _core: Core<'_>,
        cancel: &CancelToken,
    ) -> Result<(Origin, Encoded)> {
        local.encode(self.repository, segment, NonZeroUsize::MIN, cancel)
    }
}

/// Stops the other segments when it is dropped, unless they have been let through.
struct Verdict<'a>(&'a Backlog<'a>);

impl Drop for Verdict<'_> {
    fn drop(&mut self) {
        if self.0.origin.get_or_init(|| None).is_none() {
            self.0.cancel.cancel();
        }
    }
}

/// Lets only as many jobs compress as there are cores, so that the others upload meanwhile.
struct Cores {
    busy: crossbeam_channel::Sender<()>,
    done: crossbeam_channel::Receiver<()>,
}

struct Core<'a>(&'a Cores);

impl Cores {
    fn new() -> Self {
        let (busy, done) = crossbeam_channel::bounded(workers::default_jobs().get());
        Self { busy, done }
    }

    /// The jobs that it waits for watch the cancel token.
    fn take(&self) -> Core<'_> {
        let _ = self.busy.send(());
        Core(self)
    }
}

impl Drop for Core<'_> {
    fn drop(&mut self) {
        let _ = self.0.done.recv();
    }
}
