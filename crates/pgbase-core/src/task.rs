//! A blocking operation on a thread of its own, as a future.

use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::thread::JoinHandle;

use astreamer::{CancelToken, Error, Result};
use tokio::sync::oneshot;

/// An operation that runs on a thread of its own. Await it under any runtime, or
/// [`join`](Self::join) it under none.
///
/// Dropping it cancels the operation, but does not wait for the clean-up. A panic in the operation
/// goes on in whoever awaits or joins it.
#[derive(Debug)]
#[must_use = "dropping a task cancels it"]
pub struct Task<T> {
    cancel: CancelToken,
    /// Closed when the operation returns or panics.
    ended: oneshot::Receiver<()>,
    thread: Option<std::io::Result<JoinHandle<Result<T>>>>,
}

impl<T: Send + 'static> Task<T> {
    /// Starts `operation`, which must return soon after `cancel` is set. Does not block.
    pub fn spawn(
        cancel: CancelToken,
        operation: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Self {
        let (alive, ended) = oneshot::channel();
        let thread = std::thread::Builder::new().name("pgbase".into()).spawn(move || {
            let _alive = alive;
            operation()
        });
        Self { cancel, ended, thread: Some(thread) }
    }
}

impl<T> Task<T> {
    /// The token that stops the operation.
    pub fn cancel_token(&self) -> &CancelToken {
        &self.cancel
    }

    /// Stops the operation, and resolves once it has cleaned up: to [`Error::Cancelled`], or to
    /// its result if it had passed its commit point.
    pub async fn cancel(self) -> Result<T> {
        self.cancel.cancel();
        self.await
    }

    /// Blocks until the operation ends.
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
        let _closed = ready!(Pin::new(&mut self.ended).poll(context));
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
