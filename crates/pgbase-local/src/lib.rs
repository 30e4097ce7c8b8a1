#![doc = include_str!("../README.md")]

mod archives;
mod copy;
mod data_dir;
mod error;
mod incremental;
mod listing;
mod options;
mod read;
mod server;
mod source;
mod transfer;

pub use error::LocalError;
pub use source::LocalSource;

/// Locks a mutex even after a panic, which ends the run in any case.
fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
