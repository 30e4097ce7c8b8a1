//! Runs the same loop on several threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;

use pgbase_core::{CancelToken, Error, Result};

/// Runs `work` on `count` threads, of which the caller's is one. The first failure or panic sets
/// `cancel`, and goes on in the caller once all have ended.
pub(crate) fn run(
    count: usize,
    cancel: &CancelToken,
    work: impl Fn() -> Result<()> + Sync,
) -> Result<()> {
    let job = || {
        let outcome = catch_unwind(AssertUnwindSafe(&work));
        if !matches!(outcome, Ok(Ok(()))) {
            cancel.cancel();
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    };
    thread::scope(|scope| {
        // Fewer threads do the same work.
        let spawn =
            |_| thread::Builder::new().name("pgbase-job".into()).spawn_scoped(scope, job).ok();
        let others: Vec<_> = (1..count).map_while(spawn).collect();
        others.into_iter().fold(job(), |first, other| {
            match (first, other.join().unwrap_or_else(|panic| resume_unwind(panic))) {
                (Ok(()) | Err(Error::Cancelled), Err(cause)) => Err(cause),
                (first, _) => first,
            }
        })
    })
}
