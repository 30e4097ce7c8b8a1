//! What a ring's files share: buffers, threads, the order of work, and the first error.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
#[cfg(feature = "tokio")]
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::process::Resource;

use crate::batch::{Batches, SyncHandle};
use crate::error::Action;
use crate::file::{OpenFile, Step};
use crate::job::Job;
use crate::pool::Pool;
use crate::sys::{self, Buffer, Uring};
use crate::thread_pool::ThreadPool;
use crate::wait::{Guard, Watched};
use crate::{Builder, Engine, Error, Result, lock};

const DIRECT_THREADS: usize = 8;
const BUFFERED_LANES: usize = 8;
/// Syncs that wait at the same time share a journal commit and a cache flush.
const FINISHING_THREADS: usize = 16;
const MAX_CLOSING: u64 = 128;
const HELD_IDLE_SLEEP: Duration = Duration::from_millis(1);
/// Beyond this, callers write their own files, so that many of them do not wait for one thread.
const MAX_HELD_BACKLOG: usize = 96;
const CANCEL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Scheduler {
    pub settings: Builder,
    state: Watched<State>,
    error: OnceLock<Error>,
    /// The first failure of a file whose writer was dropped.
    error_at_drain: OnceLock<Error>,
    cancelled: AtomicBool,
    max_closing: usize,
    uring: io::Result<Uring>,
    direct: Arc<ThreadPool<Job>>,
    /// One thread each. Buffered writes to a file take its lock, so a file keeps to one lane.
    buffered: [Arc<ThreadPool<Job>>; BUFFERED_LANES],
    files_opened: AtomicUsize,
    /// Runs ahead of `finishing`, so that one journal commit covers every small file queued there.
    write_back: Arc<ThreadPool<(Arc<OpenFile>, Step)>>,
    finishing: Arc<ThreadPool<(Arc<OpenFile>, Step)>>,
    /// Writes and closes the smallest files of a batch, while the caller creates the next ones.
    held: Arc<ThreadPool<(Arc<OpenFile>, Step)>>,
    batch_sync: Arc<ThreadPool<(Arc<Self>, Arc<SyncHandle>)>>,
}

pub(crate) struct State {
    pub pool: Pool,
    /// Files closed or discarded whose descriptors are still open.
    closing: usize,
    batches: Batches,
}

/// A file's unfinished work. Steps are taken in order, each after all writes.
#[derive(Default)]
pub(crate) struct Progress {
    writes: Vec<Range<u64>>,
    /// Of the latest write.
    direct: bool,
    steps: VecDeque<Step>,
    stepping: bool,
}

impl Progress {
    pub fn is_idle(&self) -> bool {
        self.writes.is_empty() && self.steps.is_empty() && !self.stepping
    }

    /// Writes complete in any order, and `O_DIRECT` is on or off for all of them at once.
    fn admits(&self, job: &Job) -> bool {
        let new = job.range();
        let apart = |old: &Range<u64>| old.end <= new.start || new.end <= old.start;
        self.writes.is_empty() || (self.direct == job.direct && self.writes.iter().all(apart))
    }
}

impl Scheduler {
    pub fn start(settings: Builder) -> Result<Self> {
        let (buffers, size) = (settings.buffers as u16, settings.buffer_size);
        let pool = Pool::new(buffers, size)
            .map_err(|cause| Error::setup("allocate the write buffers", cause))?;
        let uring = match settings.forced.map(|forced| forced.engine) {
            None => Uring::start(buffers),
            Some(Engine::Uring) => Ok(Uring::start(buffers)
                .map_err(|cause| Error::setup("start io_uring, the forced engine", cause))?),
            Some(_) => Err(io::Error::other("another engine was forced")),
        };
        let take_step = |(file, step): (Arc<OpenFile>, _)| file.scheduler.take_step(&file, step);
        Ok(Self {
            settings,
            state: Watched::new(State { pool, closing: 0, batches: Batches::default() }),
            error: OnceLock::new(),
            error_at_drain: OnceLock::new(),
            cancelled: AtomicBool::new(false),
            max_closing: (sys::limit(Resource::Nofile) / 4).clamp(1, MAX_CLOSING) as usize,
            uring,
            direct: ThreadPool::new("dio-direct", DIRECT_THREADS, Job::run),
            buffered: std::array::from_fn(|_| ThreadPool::new("dio-buffered", 1, Job::run)),
            files_opened: AtomicUsize::new(0),
            write_back: ThreadPool::new("dio-write-back", 1, |(file, step)| {
                file.start_write_back();
                file.scheduler.finishing.push((Arc::clone(&file), step));
            }),
            finishing: ThreadPool::new("dio-finish", FINISHING_THREADS, take_step),
            held: ThreadPool::with_idle_sleep("dio-held", 1, Some(HELD_IDLE_SLEEP), take_step),
            batch_sync: ThreadPool::new("dio-batch-sync", 1, |(scheduler, sync_handle)| {
                scheduler.sync_batch(sync_handle);
            }),
        })
    }

    /// Sees every file out and ends the threads. No writer is left.
    pub fn stop(&self) {
        loop {
            let state = self.state.lock();
            if state.value.closing == 0 {
                break;
            }
            self.state.sleep(state, None);
        }
        if let Ok(uring) = &self.uring {
            uring.stop();
        }
        self.direct.stop();
        self.buffered.iter().for_each(|lane| lane.stop());
        self.write_back.stop();
        self.finishing.stop();
        self.held.stop();
        self.batch_sync.stop();
    }

    pub fn next_lane(&self) -> usize {
        self.files_opened.fetch_add(1, Ordering::Relaxed) % BUFFERED_LANES
    }

    pub fn no_uring(&self) -> Option<&io::Error> {
        self.uring.as_ref().err()
    }

    pub fn check(&self) -> Result<()> {
        self.error.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub fn fail(&self, error: Error) {
        let _ = self.error.set(error);
        self.state.notify(self.state.lock());
    }

    /// A writer is often dropped because of an error, which must reach the caller ahead of this
    /// one. So the other writers are not failed before the next drain.
    pub fn fail_at_drain(&self, error: Error) {
        let _ = self.error_at_drain.set(error);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Acquire)
    }

    fn check_cancel(&self) -> Result<()> {
        if self.is_cancelled() || self.settings.cancel.as_ref().is_some_and(|asked| asked()) {
            // The error comes first, so that work is never skipped while the ring looks sound.
            self.fail(Error::cancelled());
            self.cancelled.store(true, Ordering::Release);
            return self.check();
        }
        Ok(())
    }

    /// Blocks until `ready` gives a value; only cancellation ends the wait early.
    fn wait<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> Result<T> {
        if let Some(value) = ready(&mut self.state.lock().value) {
            return Ok(value);
        }
        loop {
            self.check_cancel()?;
            let mut state = self.state.lock();
            if let Some(value) = ready(&mut state.value) {
                return Ok(value);
            }
            self.state.sleep(state, self.settings.cancel.as_ref().map(|_| CANCEL_INTERVAL));
        }
    }

    /// `wait` for a task, which also ends at the ring's first error.
    #[cfg(feature = "tokio")]
    pub fn poll<T>(
        &self,
        cx: &Context<'_>,
        ready: impl FnOnce(&mut State) -> Option<T>,
    ) -> Poll<Result<T>> {
        let mut state = self.state.lock();
        self.check()?;
        if let Some(value) = ready(&mut state.value) {
            return Poll::Ready(Ok(value));
        }
        state.wake_on_change(cx.waker());
        drop(state);
        self.check_cancel()?;
        Poll::Pending
    }

    /// Blocks until there is a buffer for `file`. It must come back by `submit` or `release`.
    pub fn buffer(&self, file: &OpenFile) -> Result<Buffer> {
        let buffer = self.wait(|state| state.pool.take())?;
        file.note(buffer.map_err(|cause| file.error(Action::Write, cause)))
    }

    pub fn release(&self, buffer: Buffer) {
        let mut state = self.state.lock();
        state.value.pool.put(buffer);
        self.state.notify(state);
    }

    /// Queues a write that cannot conflict with those of its file in flight.
    pub fn submit(&self, job: Job) {
        Self::record(&mut self.state.lock().value, &job);
        self.dispatch(job);
    }

    /// Queues a write, after blocking for those that it conflicts with.
    pub fn submit_in_order(&self, job: Job) -> Result<()> {
        let admitted = self.wait(|state| {
            let admitted = lock(&job.file.progress).admits(&job);
            admitted.then(|| Self::record(state, &job))
        });
        match admitted {
            Ok(()) => self.dispatch(job),
            Err(_) => self.release(job.buffer),
        }
        admitted
    }

    fn record(state: &mut State, job: &Job) {
        state.pool.note_queued(&job.buffer);
        let mut progress = lock(&job.file.progress);
        progress.writes.push(job.range());
        progress.direct = job.direct;
    }

    fn dispatch(&self, job: Job) {
        match &self.uring {
            _ if !job.direct => self.buffered[job.file.lane].push(job),
            Ok(uring) => uring.push(job),
            Err(_) => self.direct.push(job),
        }
    }

    pub fn write_done(&self, file: &Arc<OpenFile>, range: Range<u64>, buffer: Buffer) {
        let mut state = self.state.lock();
        state.value.pool.put_written(buffer);
        let mut progress = lock(&file.progress);
        if let Some(index) = progress.writes.iter().position(|write| *write == range) {
            progress.writes.swap_remove(index);
        }
        let last = progress.writes.is_empty();
        drop(progress);
        if last || state.value.pool.worth_waking_for() {
            self.advance(state, file, true);
        }
    }

    /// Queues a step behind the file's writes.
    pub fn then(&self, file: &Arc<OpenFile>, step: Step) {
        let mut state = self.state.lock();
        state.value.closing += usize::from(matches!(step, Step::Close { .. }));
        lock(&file.progress).steps.push_back(step);
        self.advance(state, file, false);
    }

    fn take_step(&self, file: &Arc<OpenFile>, step: Step) {
        file.take(step);
        let closed = matches!(step, Step::Close { .. });
        let batch = if closed { file.leave_batch() } else { None };
        let batch = batch.filter(|_| self.settings.sync_on_close);
        let mut state = self.state.lock();
        let due = batch.map(|sync_handle| state.value.batches.add(sync_handle)).unwrap_or_default();
        state.value.closing -= usize::from(closed);
        lock(&file.progress).stepping = false;
        self.advance(state, file, true);
        file.scheduler.start_syncs(due);
    }

    fn start_syncs(self: &Arc<Self>, due: Vec<Arc<SyncHandle>>) {
        due.into_iter()
            .for_each(|sync_handle| self.batch_sync.push((Arc::clone(self), sync_handle)));
    }

    fn sync_batch(&self, sync_handle: Arc<SyncHandle>) {
        // A failed ring is never synced again, since the kernel would then report success.
        if let Err(error) = self.check().and_then(|()| sync_handle.sync()) {
            self.fail(error);
        }
        drop(sync_handle);
        let mut state = self.state.lock();
        state.value.batches.synced();
        self.state.notify(state);
    }

    /// Unlocks, and starts the file's next step if its turn has come.
    fn advance(&self, state: Guard<'_, State>, file: &Arc<OpenFile>, notify: bool) {
        let mut progress = lock(&file.progress);
        let due = progress.writes.is_empty() && !progress.stepping;
        let step = if due { progress.steps.pop_front() } else { None };
        progress.stepping |= step.is_some();
        drop(progress);
        if notify {
            self.state.notify(state)
        } else {
            drop(state)
        }

        let Some(step) = step else { return };
        let task = (Arc::clone(file), step);
        match step {
            Step::Flush { .. } => self.finishing.push_urgent(task),
            Step::Close { .. } if file.is_batched() => {
                if file.holds_data() && self.held.backlog() < MAX_HELD_BACKLOG {
                    self.held.push(task);
                } else {
                    self.take_step(file, step);
                }
            }
            Step::Close { straight: true, .. } => self.write_back.push(task),
            Step::Close { straight: false, .. } => self.finishing.push(task),
        }
    }

    pub fn has_room_to_close(&self, state: &State) -> bool {
        state.closing < self.max_closing
    }

    pub fn wait_for_room_to_close(&self) -> Result<()> {
        self.wait(|state| self.has_room_to_close(state).then_some(()))?;
        self.check()
    }

    pub fn wait_until_idle(&self, file: &OpenFile) -> Result<()> {
        self.wait(|_| lock(&file.progress).is_idle().then_some(()))?;
        self.check()
    }

    pub fn drain(self: &Arc<Self>) -> Result<()> {
        self.start_syncs(self.wait(|state| (state.closing == 0).then(|| state.batches.take()))?);
        self.wait(|state| (!state.batches.is_syncing()).then_some(()))?;
        if let Some(error) = self.error_at_drain.get() {
            self.fail(error.clone());
        }
        self.check()
    }
}
