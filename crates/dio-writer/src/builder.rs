//! A ring's settings.

use std::fmt;
use std::sync::Arc;

use crate::{Engine, Error, Result, Ring, sys};

const ENGINE_VARIABLE: &str = "DIO_WRITER_ENGINE";
const MAX_BUFFERS: usize = 4096;
const MAX_BUFFER_SIZE: usize = 1 << 30;

/// Settings for a [`Ring`], from [`Ring::builder`].
#[derive(Clone)]
#[must_use]
pub struct Builder {
    pub(crate) buffers: usize,
    pub(crate) buffer_size: usize,
    pub(crate) preallocation_step: u64,
    pub(crate) sync_on_close: bool,
    pub(crate) batch_after: Option<u64>,
    pub(crate) forced: Option<Forced>,
    pub(crate) cancel: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

/// An engine that must be used, and who said so.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Forced {
    pub engine: Engine,
    pub by: &'static str,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            buffers: 32,
            buffer_size: 1 << 20,
            preallocation_step: 128 << 20,
            sync_on_close: false,
            batch_after: None,
            forced: None,
            cancel: None,
        }
    }
}

impl Builder {
    /// How many buffers the ring has, from 1 to 4096, and their size, which is that of each write:
    /// at most 1 GiB, rounded up to whole pages. The default is 32 of 1 MiB. Those never needed cost
    /// no memory.
    pub fn buffers(mut self, count: usize, bytes_each: usize) -> Self {
        (self.buffers, self.buffer_size) = (count, bytes_each);
        self
    }

    /// How far ahead of the writes a file of unknown size is preallocated; 128 MiB by default.
    /// A step never takes more than a quarter of the free space.
    pub fn preallocation_step(mut self, bytes: u64) -> Self {
        self.preallocation_step = bytes;
        self
    }

    /// Forces an engine, whatever `DIO_WRITER_ENGINE` says. Where it cannot be had, building the
    /// ring or writing the file fails with the reason, instead of falling back.
    pub fn engine(mut self, engine: Engine) -> Self {
        self.forced = Some(Forced { engine, by: "the caller" });
        self
    }

    /// Syncs each closed file in the background, several at once, so that [`Ring::drain`] means
    /// that their contents are durable. Syncing their directories is left to the caller. Off by
    /// default.
    pub fn sync_on_close(mut self, sync: bool) -> Self {
        self.sync_on_close = sync;
        self
    }

    /// Finishes only the first `singles` small files of a file system one by one, which more than
    /// doubles the speed for very many. Off by default.
    ///
    /// Later files that are said to be under 1 MiB, and that nobody waits for, are only written and
    /// closed, those up to 64 KiB in the background, and stay in the page cache. Under
    /// [`sync_on_close`](Self::sync_on_close) their whole file system is synced every few thousand
    /// files and by [`Ring::drain`], which also writes out, and waits for, what other programs have
    /// written to it.
    ///
    /// It has effect only where such a sync reports every failure: on ext4, XFS and btrfs, from
    /// Linux 5.17.
    pub fn batch_small_files_after(mut self, singles: u64) -> Self {
        self.batch_after = Some(singles);
        self
    }

    /// Asks `cancelled` before every wait, and every 20 ms during a blocking one. Once it says
    /// yes, unfinished files are discarded and every call on the ring fails, with an error for which
    /// [`Error::is_cancelled`] holds unless another error came first.
    pub fn cancel_when(mut self, cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.cancel = Some(Arc::new(cancelled));
        self
    }

    /// Makes the ring, blocking briefly to start its I/O thread.
    ///
    /// Fails on a setting out of range, on a `DIO_WRITER_ENGINE` that is needed and is none of
    /// `auto`, `uring`, `threads` and `buffered`, or if io_uring is forced and refused.
    pub fn build(mut self) -> Result<Ring> {
        in_range("number of buffers", self.buffers as u64, MAX_BUFFERS as u64)?;
        in_range("buffer size", self.buffer_size as u64, MAX_BUFFER_SIZE as u64)?;
        in_range("preallocation step", self.preallocation_step, u64::MAX)?;
        self.buffer_size = self.buffer_size.next_multiple_of(sys::block_size());
        if self.forced.is_none() {
            self.forced = forced_by_environment()?;
        }
        Ring::start(self)
    }
}

fn in_range(what: &str, value: u64, max: u64) -> Result<()> {
    match value {
        0 => Err(Error::setting(format!("the {what} must not be 0"))),
        _ if value > max => {
            Err(Error::setting(format!("the {what} must be at most {max}, not {value}")))
        }
        _ => Ok(()),
    }
}

fn forced_by_environment() -> Result<Option<Forced>> {
    let value = std::env::var_os(ENGINE_VARIABLE).unwrap_or_default();
    match &*value.to_string_lossy() {
        "" | "auto" => Ok(None),
        name => match name.parse() {
            Ok(engine) => Ok(Some(Forced { engine, by: ENGINE_VARIABLE })),
            Err(_) => Err(Error::setting(format!(
                "{ENGINE_VARIABLE} is {name:?}: expected auto, uring, threads or buffered"
            ))),
        },
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("buffers", &self.buffers)
            .field("buffer_size", &self.buffer_size)
            .field("preallocation_step", &self.preallocation_step)
            .field("sync_on_close", &self.sync_on_close)
            .field("batch_after", &self.batch_after)
            .field("engine", &self.forced.map(|forced| forced.engine))
            .finish_non_exhaustive()
    }
}
