//! Small helpers that the `pgbase` crates share.

pub mod parallel;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::panic::resume_unwind;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use crate::{Context, Error, Result};

/// Locks a mutex even after a panic, which ends the run in any case.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The seconds since 1970, as members and manifests hold them.
pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as i64)
}

/// A member's or a manifest's path, for system calls and messages.
pub fn as_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

/// Where `path` is, or would be once it was created, with links followed.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    let absolute =
        std::path::absolute(path).map_err(|cause| Error::file("resolve", path, cause))?;
    let mut resolved = PathBuf::new();
    for component in absolute.components() {
        match component {
            Component::ParentDir => _ = resolved.pop(),
            component => resolved.push(component),
        }
        resolved = resolved.canonicalize().unwrap_or(resolved);
    }
    Ok(resolved)
}

/// Ends an operation: after an error or a panic, `abort` runs before that goes on.
pub fn conclude<T>(
    outcome: std::thread::Result<Result<T>>,
    context: &Context,
    abort: impl FnOnce() -> Result<()>,
) -> Result<T> {
    if !matches!(outcome, Ok(Ok(_)))
        && let Err(error) = abort()
    {
        context.warn(format_args!("the clean-up is incomplete: {error}"));
    }
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Paces progress events. Keep its lock while one is emitted, so that the figures never go back.
#[derive(Debug)]
pub struct Ticker(Instant);

impl Ticker {
    const PERIOD: Duration = Duration::from_millis(100);

    /// One whose first tick is a period from now.
    pub fn start() -> Self {
        Self(Instant::now())
    }

    /// Says yes at most ten times a second.
    pub fn tick(&mut self) -> bool {
        let is_due = self.0.elapsed() >= Self::PERIOD;
        if is_due {
            *self = Self::start();
        }
        is_due
    }
}
