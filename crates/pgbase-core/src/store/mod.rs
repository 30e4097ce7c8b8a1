//! Where the files of a tar backup are kept.

mod blackhole;
mod claim;
mod directory;
mod storage;
mod transaction;

use std::io::Read;
use std::path::PathBuf;

use astreamer::{ByteSink, CancelToken, Result};
use pgbase_storage::ReadSeek;

pub use blackhole::BlackholeStore;
pub use directory::DirectoryStore;
pub use storage::StorageStore;

use crate::{BackupInfo, Context, Receipt};

/// Holds the named objects of one tar backup. A [`TarTarget`](crate::TarTarget) writes to any store.
///
/// For a new kind of place, write a [`Storage`](pgbase_storage::Storage) and put a [`StorageStore`] on it.
///
/// Writing is [`prepare`](Self::prepare), [`begin`](Self::begin), any number of
/// [`create`](Self::create) from any threads, and [`commit`](Self::commit); after a failure at any
/// point, [`abort`](Self::abort). Reading needs none of these. Every method may block.
pub trait Store: Send + Sync {
    /// What messages call it, such as its directory or URL. Holds no secret.
    fn location(&self) -> String;

    /// Reserves the store for one run, and refuses if it already holds a backup. Keep `context` if
    /// anything will wait.
    fn prepare(&mut self, context: &Context) -> Result<()>;

    /// Learns what is coming, and may still refuse it. [`BackupInfo::codec`] is that of the
    /// archives as they will be stored.
    fn begin(&mut self, info: &BackupInfo) -> Result<()>;

    /// Begins an object. It must not pass for part of a backup before commit. The manifest is
    /// created last.
    fn create(&self, object: &NewObject<'_>) -> Result<Box<dyn ByteSink>>;

    /// Makes all objects durable and then visible, the manifest last.
    fn commit(&mut self) -> Result<Receipt>;

    /// Removes what this run created and nothing else. All its sinks have been dropped.
    ///
    /// It can come without `prepare`, or after one that refused the place, whose contents must then
    /// stay. Its error only becomes a warning.
    fn abort(&mut self) -> Result<()>;

    /// The local directories that it writes in. None may lie inside the source's. A store that wraps
    /// another must forward the call.
    fn directories(&self) -> Vec<PathBuf>;

    /// The names of the committed objects, in no promised order. Those that an unfinished run left
    /// may be among them. A store that does not exist is an error, where the store can tell.
    fn list(&self, cancel: &CancelToken) -> Result<Vec<String>>;

    /// Reads a committed object. One that is absent gives an error of the kind `NotFound`.
    /// A reader that waits must watch `cancel` too.
    fn open(&self, name: &str, cancel: &CancelToken) -> Result<Box<dyn Read + Send>>;

    /// Does as [`open`](Self::open), for a reader that skips much of the object or only wants its
    /// size, which is where seeking to its end leads. A store that cannot seek gives `None`, as the
    /// default does. A store that wraps another should forward the call.
    fn open_seekable(&self, _name: &str, _: &CancelToken) -> Result<Option<Box<dyn ReadSeek>>> {
        Ok(None)
    }
}

/// For a store that is chosen at run time.
impl<S: Store + ?Sized> Store for Box<S> {
    fn location(&self) -> String {
        (**self).location()
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        (**self).prepare(context)
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        (**self).begin(info)
    }

    fn create(&self, object: &NewObject<'_>) -> Result<Box<dyn ByteSink>> {
        (**self).create(object)
    }

    fn commit(&mut self) -> Result<Receipt> {
        (**self).commit()
    }

    fn abort(&mut self) -> Result<()> {
        (**self).abort()
    }

    fn directories(&self) -> Vec<PathBuf> {
        (**self).directories()
    }

    fn list(&self, cancel: &CancelToken) -> Result<Vec<String>> {
        (**self).list(cancel)
    }

    fn open(&self, name: &str, cancel: &CancelToken) -> Result<Box<dyn Read + Send>> {
        (**self).open(name, cancel)
    }

    fn open_seekable(&self, name: &str, cancel: &CancelToken) -> Result<Option<Box<dyn ReadSeek>>> {
        (**self).open_seekable(name, cancel)
    }
}

/// An object that is about to be written.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct NewObject<'a> {
    name: &'a str,
    estimated_bytes: Option<u64>,
}

impl<'a> NewObject<'a> {
    /// An object called `name`, of unknown size.
    pub fn new(name: &'a str) -> Self {
        Self { name, estimated_bytes: None }
    }

    /// Sets the size to plan for.
    pub fn with_estimated_bytes(self, estimated_bytes: Option<u64>) -> Self {
        Self { estimated_bytes, ..self }
    }

    /// The name, such as `base.tar.zst`. It has no slash.
    pub fn name(&self) -> &'a str {
        self.name
    }

    /// The size to plan for. It takes no account of compression, and a growing cluster exceeds it.
    pub fn estimated_bytes(&self) -> Option<u64> {
        self.estimated_bytes
    }
}
