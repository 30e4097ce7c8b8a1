#![doc = include_str!("../README.md")]

#[cfg(not(unix))]
compile_error!("dio-writer needs a Unix system");

#[cfg(feature = "tokio")]
mod async_write;
mod batch;
mod builder;
mod direct_buffer;
mod engine;
mod error;
mod file;
pub mod hint;
mod job;
mod pool;
mod positional;
mod ring;
mod scheduler;
#[allow(unsafe_code)]
mod sys;
mod thread_pool;
mod volume;
mod wait;
mod writer;

pub use builder::Builder;
pub use direct_buffer::DirectBuffer;
pub use engine::{Engine, EngineChoice};
pub use error::{Error, Result};
pub use positional::PositionalWriter;
pub use ring::Ring;
pub use writer::Writer;

/// Below this size, setting up direct I/O costs more than the page cache does.
const SMALL_FILE: u64 = 1 << 20;

/// Locks regardless of poison: no caller's code runs under these locks, and drops must not panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
