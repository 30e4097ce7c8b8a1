#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

pub mod conformance;
mod directory;
mod memory;
mod read;
mod storage;
mod upload;

pub use directory::DirectoryStorage;
pub use memory::MemoryStorage;
pub use read::{RangeReader, ReadSeek, SeekableObject};
pub use storage::{Entry, Listing, Storage, check_name, check_prefix};
pub use upload::{SharedUpload, Upload};

/// Locks a mutex whose data stays sound after a panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
