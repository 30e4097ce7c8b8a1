#![doc = include_str!("../README.md")]

mod archives;
mod copy;
mod data_dir;
mod error;
mod incremental;
mod jobs;
mod listing;
mod read;
mod server;
mod source;
mod transfer;

pub use error::LocalError;
pub use source::LocalSource;

/// Locks a mutex whose data need not be sound after a panic, since the backup then ends.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
