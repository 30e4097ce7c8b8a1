//! Two pieces of work that run at the same time and fail together.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use pgbase_core::{CancelToken, Error, Result};

/// Runs `background` on a thread called `name` and `foreground` on this one, and waits for both.
/// The failure of either cancels the other, and is the error that is returned.
pub(super) fn join<T>(
    name: &str,
    cancel: &CancelToken,
    background: impl FnOnce() -> Result<()> + Send,
    foreground: impl FnOnce() -> Result<T>,
) -> Result<T> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name(name.into());
        let spawned = builder.spawn_scoped(scope, || cancel_on_failure(cancel, background));
        let thread = cancel_on_failure(cancel, || {
            spawned.map_err(|cause| Error::io("start a thread", cause))
        })?;
        let outcome = cancel_on_failure(cancel, foreground);
        match (outcome, thread.join().unwrap_or_else(|panic| resume_unwind(panic))) {
            (Ok(_) | Err(Error::Cancelled), Err(cause)) => Err(cause),
            (outcome, _) => outcome,
        }
    })
}

/// Runs `work`, and stops the operation's other threads if it fails or panics.
pub(super) fn cancel_on_failure<T>(
    cancel: &CancelToken,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work));
    if !matches!(outcome, Ok(Ok(_))) {
        cancel.cancel();
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs a function when it is dropped, which also happens in a panic.
pub(super) struct OnDrop<F: Fn()>(pub F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}
