//! Small files that are synced together, by one call for their whole file system.
//!
//! Writing out and syncing a small file alone costs more than creating it does.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use crate::error::Action;
use crate::{Error, Result, sys};

/// A sync starts in the background after this many files, so that little is left for the last one.
const FILES_PER_SYNC: usize = 4096;

/// A descriptor through which a file system is synced.
///
/// It is older than every write that it covers: `syncfs` reports the failures since its descriptor
/// was opened, also those that another process has been told of.
pub(crate) struct SyncHandle {
    file: File,
    name: PathBuf,
}

impl SyncHandle {
    pub fn sync(&self) -> Result<()> {
        sys::sync_file_system(&self.file)
            .map_err(|cause| Error::file(Action::SyncFileSystem, &self.name, cause))
    }
}

/// Decides which small files of one file system are batched.
pub(crate) struct Admission {
    /// How many more are to be finished one by one.
    singles_left: u64,
    sync_handle: Weak<SyncHandle>,
}

impl Admission {
    pub fn after(singles: u64) -> Self {
        Self { singles_left: singles, sync_handle: Weak::new() }
    }

    /// The sync handle for `file`, which is about to be written, if it joins a batch.
    pub fn admit(&mut self, file: &File, name: &Path) -> Option<Arc<SyncHandle>> {
        if self.singles_left > 0 {
            self.singles_left -= 1;
            return None;
        }
        self.sync_handle.upgrade().or_else(|| {
            let sync_handle =
                Arc::new(SyncHandle { file: file.try_clone().ok()?, name: name.into() });
            self.sync_handle = Arc::downgrade(&sync_handle);
            Some(sync_handle)
        })
    }
}

/// The closed files that wait for a sync, and the syncs under way.
#[derive(Default)]
pub(crate) struct Batches {
    waiting: Vec<Arc<SyncHandle>>,
    files: usize,
    syncing: usize,
}

impl Batches {
    /// Notes a closed file, and gives the syncs that are now due.
    pub fn add(&mut self, sync_handle: Arc<SyncHandle>) -> Vec<Arc<SyncHandle>> {
        if !self.waiting.iter().any(|known| Arc::ptr_eq(known, &sync_handle)) {
            self.waiting.push(sync_handle);
        }
        self.files += 1;
        if self.files >= FILES_PER_SYNC && self.syncing == 0 { self.take() } else { Vec::new() }
    }

    /// Gives the syncs that cover every file so far. Each must be answered with `synced`.
    pub fn take(&mut self) -> Vec<Arc<SyncHandle>> {
        self.files = 0;
        self.syncing += self.waiting.len();
        std::mem::take(&mut self.waiting)
    }

    pub fn synced(&mut self) {
        self.syncing -= 1;
    }

    pub fn is_syncing(&self) -> bool {
        self.syncing > 0
    }
}
