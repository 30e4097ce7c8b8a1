//! State that threads and tasks can both wait on.

use std::mem;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::Duration;

use crate::lock;

pub(crate) struct Watched<T> {
    inner: Mutex<Inner<T>>,
    changed: Condvar,
}

pub(crate) struct Inner<T> {
    pub value: T,
    sleepers: usize,
    wakers: Vec<Waker>,
}

pub(crate) type Guard<'a, T> = MutexGuard<'a, Inner<T>>;

impl<T> Watched<T> {
    pub fn new(value: T) -> Self {
        let inner = Inner { value, sleepers: 0, wakers: Vec::new() };
        Self { inner: Mutex::new(inner), changed: Condvar::new() }
    }

    pub fn lock(&self) -> Guard<'_, T> {
        lock(&self.inner)
    }

    /// Unlocks, then wakes everyone who waits.
    pub fn notify(&self, mut guard: Guard<'_, T>) {
        let (sleepers, wakers) = (guard.sleepers, mem::take(&mut guard.wakers));
        drop(guard);
        if sleepers > 0 {
            self.changed.notify_all();
        }
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Unlocks, and blocks until a notification or the timeout.
    pub fn sleep(&self, mut guard: Guard<'_, T>, timeout: Option<Duration>) {
        guard.sleepers += 1;
        guard = match timeout {
            Some(timeout) => {
                self.changed.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
            }
            None => self.changed.wait(guard).unwrap_or_else(PoisonError::into_inner),
        };
        guard.sleepers -= 1;
    }
}

impl<T> Inner<T> {
    #[cfg(feature = "tokio")]
    pub fn wake_on_change(&mut self, waker: &Waker) {
        if !self.wakers.iter().any(|known| known.will_wake(waker)) {
            self.wakers.push(waker.clone());
        }
    }
}
