//! A blocking operation on a thread of its own, as a future.

use std::future::Future;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;

use crate::lock;

use astreamer::{CancelToken, Error, Result};

/// An operation that runs on a thread of its own. Await it under any runtime, or
/// [`join`](Self::join) it under none.
///
/// Dropping it cancels the operation, but does not wait for the clean-up. A panic in the operation
/// goes on in whoever awaits or joins it.
#[derive(Debug)]
#[must_use = "dropping a task cancels it"]
pub struct Task<T> {
    cancel: CancelToken,
    state: Arc<Mutex<State>>,
    thread: Option<std::io::Result<JoinHandle<Result<T>>>>,
}

#[derive(Debug)]
enum State {
    /// With the waker of whoever awaits it.
    Running(Option<Waker>),
    Ended,
}

/// Ends a task when it is dropped: as its operation returns or panics, or its thread fails to start.
struct Alive(Arc<Mutex<State>>);

impl Drop for Alive {
    fn drop(&mut self) {
        let state = std::mem::replace(&mut *lock(&self.0), State::Ended);
        if let State::Running(Some(waker)) = state {
            waker.wake();
        }
    }
}

impl<T: Send + 'static> Task<T> {
    /// Starts `operation`, which must return soon after `cancel` is set. Does not block.
    pub fn spawn(
        cancel: CancelToken,
        operation: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Self {
        let state = Arc::new(Mutex::new(State::Running(None)));
        let alive = Alive(Arc::clone(&state));
        let thread = std::thread::Builder::new().name("pgbase".into()).spawn(move || {
            let _alive = alive;
            operation()
        });
        Self { cancel, state, thread: Some(thread) }
    }
}

impl<T> Task<T> {
    /// The token that stops the operation.
    pub fn cancel_token(&self) -> &CancelToken {
        &self.cancel
    }

    /// Stops the operation, and resolves once it has cleaned up: to [`Error::Cancelled`], or to
    /// its result if it had passed its commit point or is one that runs until it is cancelled.
    ///
    /// It must be awaited. Without a runtime, use `cancel_token().cancel()` and [`join`](Self::join).
    pub async fn cancel(self) -> Result<T> {
        self.cancel.cancel();
        self.await
    }

    /// Blocks until the operation ends, so do not call it on a thread of an async runtime.
    pub fn join(mut self) -> Result<T> {
        self.take_result()
    }

    fn take_result(&mut self) -> Result<T> {
        let thread = self.thread.take().expect("a task gives its result only once");
        let thread = thread.map_err(|cause| Error::io("start a thread", cause))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let State::Running(waker) = &mut *lock(&self.state) {
            *waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(self.take_result())
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if self.thread.is_some() {
            self.cancel.cancel();
        }
    }
}
