//! Work that a background thread may do early, and that is otherwise done by whoever needs it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crossbeam_channel::Sender;
use pgbase_core::{Error, Result};

use crate::lock;

pub(super) type Queue = Sender<Weak<dyn Background>>;

pub(super) trait Background: Send + Sync {
    fn run(&self);
}

pub(crate) struct Deferred<T> {
    /// The bytes of memory that the value takes.
    pub size: u64,
    work: Box<dyn Fn() -> Result<T> + Send + Sync>,
    value: OnceLock<T>,
    /// Locked while the work is done. It keeps a failure for the first who asks for the value.
    failure: Mutex<Option<Error>>,
    is_queued: AtomicBool,
}

impl<T: Send + Sync + 'static> Deferred<T> {
    pub fn new(size: u32, work: impl Fn() -> Result<T> + Send + Sync + 'static) -> Arc<Self> {
        let (value, failure, is_queued) = Default::default();
        Arc::new(Self { size: size.into(), work: Box::new(work), value, failure, is_queued })
    }

    /// Offers the work to the background threads. They skip it if it has been dropped by then.
    pub(super) fn submit(self: &Arc<Self>, queue: &Queue) {
        if !self.is_queued.swap(true, Relaxed) {
            let job: Weak<Self> = Arc::downgrade(self);
            // Without a receiver nobody works ahead, which is only slower.
            let _ = queue.send(job);
        }
    }

    pub fn is_ready(&self) -> bool {
        self.value.get().is_some()
    }

    /// Does the work, or waits for the thread that does. That one watches the cancel token.
    pub fn get(&self) -> Result<&T> {
        if let Some(value) = self.value.get() {
            return Ok(value);
        }
        let mut failure = lock(&self.failure);
        if let Some(value) = self.value.get() {
            return Ok(value);
        }
        let value = failure.take().map_or_else(&self.work, Err)?;
        Ok(self.value.get_or_init(|| value))
    }
}

impl<T: Send + Sync> Background for Deferred<T> {
    fn run(&self) {
        if let Ok(mut failure) = self.failure.try_lock()
            && failure.is_none()
            && self.value.get().is_none()
        {
            match (self.work)() {
                Ok(value) => drop(self.value.set(value)),
                Err(error) => *failure = Some(error),
            }
        }
    }
}
