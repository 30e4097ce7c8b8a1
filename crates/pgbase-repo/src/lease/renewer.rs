//! The thread that renews a lease, and releases it at the end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, bounded};
use pgbase_core::{CancelToken, Error, Result};

use super::listing::{self, LeaseName};
use crate::Repository;

/// A tenth of a lease's term, so that it outlasts a short outage.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(30);
/// A lease that cannot be released in this time is left to lapse.
const RELEASE_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct Renewer {
    shared: Arc<Shared>,
    /// Disconnects when the thread has done its work.
    done: Receiver<()>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    repository: Repository,
    name: LeaseName,
    renewals: AtomicU64,
    is_left: AtomicBool,
    stop_renewing: CancelToken,
    stop_releasing: CancelToken,
}

impl Shared {
    fn renew(&self, cancel: &CancelToken) -> Result<()> {
        let number = self.renewals.fetch_add(1, Ordering::SeqCst);
        listing::renew(self.repository.storage(), &self.name, number, cancel)
    }

    fn release(&self) -> Result<()> {
        let (storage, cancel) = (self.repository.storage(), &self.stop_releasing);
        storage.delete(&self.name.document(), cancel)?;
        let count = self.renewals.load(Ordering::SeqCst);
        (count.saturating_sub(3)..count)
            .try_for_each(|number| storage.delete(&self.name.renewal(number), cancel))
    }

    fn run(&self) {
        while self.stop_renewing.sleep(RENEWAL_INTERVAL).is_ok() {
            // The next renewal may succeed, and the holder learns of a lost lease when it matters.
            let _ = self.renew(&self.stop_renewing);
        }
        if !self.is_left.load(Ordering::SeqCst) {
            let _ = self.release();
        }
    }
}

impl Renewer {
    pub fn start(repository: Repository, name: LeaseName) -> Result<Self> {
        let shared = Arc::new(Shared {
            repository,
            name,
            renewals: AtomicU64::new(0),
            is_left: AtomicBool::new(false),
            stop_renewing: CancelToken::new(),
            stop_releasing: CancelToken::new(),
        });
        let (working, done) = bounded(0);
        let own = Arc::clone(&shared);
        let thread = thread::Builder::new().name("pgbase-lease".into()).spawn(move || {
            own.run();
            drop(working);
        });
        let thread = Some(thread.map_err(|cause| Error::io("start a thread", cause))?);
        Ok(Self { shared, done, thread })
    }

    pub fn name(&self) -> &LeaseName {
        &self.shared.name
    }

    pub fn renew(&self, cancel: &CancelToken) -> Result<()> {
        self.shared.renew(cancel)
    }

    pub fn leave(self) {
        self.shared.is_left.store(true, Ordering::SeqCst);
    }
}

impl Drop for Renewer {
    fn drop(&mut self) {
        self.shared.stop_renewing.cancel();
        let _ = self.done.recv_timeout(RELEASE_LIMIT);
        self.shared.stop_releasing.cancel();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
