//! Runs requests on threads of our own, so that callers need no runtime and may be inside one.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use astreamer::Detached;
use pgbase_core::{CancelToken, Error, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use crate::buffer::Pool;
use crate::{download, lock};

/// How long a cancelled run waits for a request that changes the bucket. One that is cut off may
/// still take effect, after the clean-up.
pub(crate) const GRACE: Duration = Duration::from_secs(3);

/// The threads and buffers that all stores of a process share. They end with the last store.
pub(crate) struct Runtime {
    tokio: Option<tokio::runtime::Runtime>,
    handle: Handle,
    pub pool: Arc<Pool>,
    /// One permit for each range that is fetched before a reader asks for it.
    pub read_ahead: Arc<Semaphore>,
}

impl Runtime {
    pub fn shared() -> Result<Arc<Self>> {
        static SHARED: Mutex<Weak<Runtime>> = Mutex::new(Weak::new());
        let mut shared = lock(&SHARED);
        if let Some(runtime) = shared.upgrade() {
            return Ok(runtime);
        }
        // Hashing parts and TLS take more than one core on a fast link.
        let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().min(8));
        let tokio = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("pgbase-bucket")
            .enable_all()
            .build()
            .map_err(|cause| Error::io("start the threads for object storage", cause))?;
        let runtime = Arc::new(Self {
            handle: tokio.handle().clone(),
            tokio: Some(tokio),
            pool: Arc::default(),
            read_ahead: Arc::new(Semaphore::new(download::READ_AHEAD)),
        });
        *shared = Arc::downgrade(&runtime);
        Ok(runtime)
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Job<T> {
        let (deliver, outcome) = Detached::pending();
        let task = self.handle.spawn(async move { deliver(work.await) });
        Job { outcome, task: task.abort_handle() }
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // A plain drop waits for the threads, and so panics inside any runtime.
        if let Some(tokio) = self.tokio.take() {
            tokio.shutdown_background();
        }
    }
}

/// Work under way. Dropping it stops the work.
pub(crate) struct Job<T> {
    outcome: Detached<Result<T>>,
    task: AbortHandle,
}

impl<T> Job<T> {
    pub fn wait(&self, cancel: &CancelToken) -> Result<T> {
        cancel.check()?;
        self.outcome.wait(cancel, None)?.ok_or(Error::Cancelled)?
    }

    /// Does as `wait`, but allows [`GRACE`] after cancellation.
    pub fn settle(&self, cancel: &CancelToken) -> Result<T> {
        match self.wait(cancel) {
            Err(Error::Cancelled) => {
                self.wait_until(Instant::now() + GRACE).and_then(Result::ok).ok_or(Error::Cancelled)
            }
            outcome => outcome,
        }
    }

    pub fn wait_until(&self, deadline: Instant) -> Option<Result<T>> {
        let outcome = self.outcome.wait(&CancelToken::new(), Some(deadline));
        outcome.transpose().map(Result::flatten)
    }

    pub fn poll(&self) -> Option<Result<T>> {
        self.wait_until(Instant::now())
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
