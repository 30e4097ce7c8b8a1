//! What everything that writes a backup into local directories shares.

mod claim;
mod destinations;
mod extract;

use std::path::{Path, PathBuf};

use astreamer::{CancelToken, Error, Result, SyncMethod};
use dio_writer::{Engine, Ring};

pub use destinations::Destinations;
pub use extract::extract;

use crate::Receipt;

/// How files are written to local disks.
///
/// By default the engine is chosen for each file system, every file and directory is synced, a
/// failed run removes what it wrote, and the buffers take at most 32 MiB.
#[derive(Debug, Clone)]
pub struct DiskOptions {
    engine: Option<Engine>,
    buffers: Option<(usize, usize)>,
    sync: Option<SyncMethod>,
    keep_on_failure: bool,
}

impl Default for DiskOptions {
    fn default() -> Self {
        Self { engine: None, buffers: None, sync: Some(SyncMethod::Fsync), keep_on_failure: false }
    }
}

impl DiskOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Forces a write engine; the run fails if it cannot be had. `None` leaves the choice to
    /// `DIO_WRITER_ENGINE`, and then to each file system.
    pub fn engine(self, engine: Option<Engine>) -> Self {
        Self { engine, ..self }
    }

    /// Sets the number and size of the write buffers, which all files of a run share.
    pub fn buffers(self, count: usize, bytes_each: usize) -> Self {
        Self { buffers: Some((count, bytes_each)), ..self }
    }

    /// Sets how the output is made durable.
    pub fn sync_method(self, method: SyncMethod) -> Self {
        Self { sync: Some(method), ..self }
    }

    /// Syncs nothing, so that a power loss can destroy a backup that was reported as complete.
    pub fn no_sync(self) -> Self {
        Self { sync: None, ..self }
    }

    /// Leaves a failed run's files for inspection. They neither verify nor boot.
    pub fn keep_on_failure(self, keep_on_failure: bool) -> Self {
        Self { keep_on_failure, ..self }
    }

    /// How the output is made durable, if it is.
    pub fn synced_by(&self) -> Option<SyncMethod> {
        self.sync
    }

    fn receipt(&self, ring: &Ring) -> Receipt {
        let receipt = if self.sync.is_some() { Receipt::durable() } else { Receipt::not_durable() };
        receipt.with_engines(ring.choices())
    }

    fn ring(&self, cancel: &CancelToken) -> Result<Ring> {
        let cancel = cancel.clone();
        let mut builder = Ring::builder()
            .sync_on_close(self.sync == Some(SyncMethod::Fsync))
            .cancel_when(move || cancel.is_cancelled());
        if let Some(engine) = self.engine {
            builder = builder.engine(engine);
        }
        if let Some((count, bytes_each)) = self.buffers {
            builder = builder.buffers(count).buffer_size(bytes_each);
        }
        Ok(builder.build()?)
    }
}

fn absolute(path: &Path) -> Result<PathBuf> {
    let absolute =
        std::path::absolute(path).map_err(|cause| Error::file("resolve", path, cause))?;
    Ok(absolute.components().collect())
}
