//! The worker pool: runs jobs on several threads, and stops them all when one fails.
//!
//! The threads are scoped, so jobs may borrow, and none outlives the call.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock};
use std::thread;

use crate::{CancelToken, Error, Result, lock};

/// Beyond this, threads only cost memory and descriptors.
pub const MAX_THREADS: usize = 256;

/// How many threads to use when the user does not say: one for each core, and at most 16.
pub fn default_jobs() -> NonZeroUsize {
    const MOST: NonZeroUsize = NonZeroUsize::new(16).unwrap();
    thread::available_parallelism().unwrap_or(NonZeroUsize::MIN).min(MOST)
}

/// Gives each of `jobs`, in order, to `work` on one of up to `threads` threads, of which the
/// caller's is one. `jobs` is advanced under a lock. Each thread has a state from `new_state`.
/// It ends as [`on_threads`] does.
pub fn for_each<J, S>(
    threads: NonZeroUsize,
    cancel: &CancelToken,
    jobs: impl Iterator<Item = J> + Send,
    new_state: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, J) -> Result<()> + Sync,
) -> Result<()> {
    let threads = threads.get().min(MAX_THREADS).min(jobs.size_hint().1.unwrap_or(usize::MAX));
    let jobs = Mutex::new(jobs.fuse());
    on_threads(threads, cancel, || {
        let mut state = new_state();
        loop {
            cancel.check()?;
            let Some(job) = lock(&jobs).next() else { return Ok(()) };
            work(&mut state, job)?;
        }
    })
}

/// Runs `work` on each of up to `threads` threads, of which the caller's is one.
///
/// The first error is returned, and a panic goes on in the caller, once all threads have ended.
/// Either one sets `cancel` to stop the others, so it must be the operation's own token.
pub fn on_threads(
    threads: usize,
    cancel: &CancelToken,
    work: impl Fn() -> Result<()> + Sync,
) -> Result<()> {
    let (first_error, first_panic) = (OnceLock::<Error>::new(), Mutex::new(None));
    let cancelled = OnceLock::new();
    let worker = || {
        match catch_unwind(AssertUnwindSafe(&work)) {
            Ok(Ok(())) => return,
            // A thread can find a shared sink gone before the one that broke it has said why.
            Ok(Err(error @ Error::Cancelled)) => drop(cancelled.set(error)),
            Ok(Err(error)) => drop(first_error.set(error)),
            Err(panic) => drop(lock(&first_panic).get_or_insert(panic)),
        }
        cancel.cancel();
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // Fewer threads do the same work.
            if thread::Builder::new().name("pgbase-job".into()).spawn_scoped(scope, worker).is_err()
            {
                break;
            }
        }
        worker();
    });
    if let Some(panic) = lock(&first_panic).take() {
        resume_unwind(panic);
    }
    first_error.into_inner().or(cancelled.into_inner()).map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicU64, Ordering};
    use std::time::Duration;

    use super::*;

    const THREE: NonZeroUsize = NonZeroUsize::new(3).unwrap();

    #[test]
    fn a_cause_outranks_an_earlier_cancellation() {
        let (cancel, both_started) = (CancelToken::new(), Barrier::new(2));
        let error = on_threads(2, &cancel, || {
            if both_started.wait().is_leader() {
                return Err(Error::Cancelled);
            }
            let _ = cancel.sleep(Duration::from_secs(600));
            Err(Error::other("the cause"))
        });
        assert_eq!(error.unwrap_err().to_string(), "the cause");
    }

    /// Job 1 ends by `fail` while two others wait for the token.
    fn run_with_failure(fail: fn() -> Result<()>) -> Result<()> {
        let (cancel, all_started) = (CancelToken::new(), Barrier::new(3));
        let work = |(): &mut (), job| {
            all_started.wait();
            if job == 1 { fail() } else { cancel.sleep(Duration::from_secs(600)) }
        };
        for_each(THREE, &cancel, 0..100, || (), work)
    }

    #[test]
    fn every_job_runs_once() {
        let sum = AtomicU64::new(0);
        let add = |(): &mut (), job| {
            sum.fetch_add(job, Ordering::Relaxed);
            Ok(())
        };
        for_each(THREE, &CancelToken::new(), 1..=1000, || (), add).unwrap();
        assert_eq!(sum.into_inner(), 500_500);
    }

    #[test]
    fn the_first_error_stops_the_others_and_wins() {
        let error = run_with_failure(|| Err(Error::other("first"))).unwrap_err();
        assert_eq!(error.to_string(), "first");
    }

    #[test]
    #[should_panic(expected = "in a job")]
    fn a_panic_is_carried_over() {
        let _ = run_with_failure(|| panic!("in a job"));
    }
}
