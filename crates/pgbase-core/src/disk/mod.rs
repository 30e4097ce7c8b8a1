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

/// More than an ordinary cluster has, so that its backup syncs nothing but its own files.
const SMALL_FILES_SYNCED_ALONE: u64 = 2048;

/// How files are written to local disks.
///
/// By default the engine is chosen for each file system, everything is synced, a failed run removes
/// what it wrote, and the buffers take at most 32 MiB.
#[derive(Debug, Clone)]
pub struct DiskOptions {
    engine: Option<Engine>,
    buffers: Option<(usize, usize)>,
    sync: Option<SyncMethod>,
    /// `None` once a sync of each file has been asked for.
    batch_after: Option<u64>,
    keep_on_failure: bool,
}

impl Default for DiskOptions {
    fn default() -> Self {
        Self {
            engine: None,
            buffers: None,
            sync: Some(SyncMethod::Fsync),
            batch_after: Some(SMALL_FILES_SYNCED_ALONE),
            keep_on_failure: false,
        }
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
    ///
    /// Unset, each file is synced, up to 2,048 small ones. Further small files are synced together
    /// with their whole file system, where that is as safe. [`SyncMethod::Fsync`] rules that out,
    /// which spares other programs that write to the same file system.
    pub fn sync_method(self, method: SyncMethod) -> Self {
        let batch_after = (method == SyncMethod::Syncfs).then_some(0);
        Self { sync: Some(method), batch_after, ..self }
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
            .sync_on_close(self.sync.is_some())
            .cancel_when(move || cancel.is_cancelled());
        if let Some(singles) = self.batch_after {
            builder = builder.batch_small_files_after(singles);
        }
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
