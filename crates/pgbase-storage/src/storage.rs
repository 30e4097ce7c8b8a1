//! The trait, and the names of objects.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use astreamer::{CancelToken, Error, Result};

use crate::{RangeReader, Upload};

/// The objects that [`Storage::list`] finds. A listing that cannot go on gives an error, and never
/// just ends.
pub type Listing = Box<dyn Iterator<Item = Result<Entry>> + Send>;

/// A place for named objects, each written once. [`conformance::check`](crate::conformance::check)
/// tests an implementation.
///
/// A name is one or more segments joined by `/`; see [`check_name`]. Callers do not use both `a` and
/// `a/b`. What one call has published or deleted, every later call sees.
///
/// Any call may block, and may come from several threads at once. One that waits must watch
/// `cancel`, as must the listing, reader or upload that it returns. Callers act on
/// [`Error::kind`], so give `NotFound` only for what is surely absent, and `Denied` or `Transient`
/// when you could not look.
pub trait Storage: Send + Sync {
    /// What messages call it, such as its directory or URL. Holds no secret.
    fn location(&self) -> String;

    /// The published objects whose names start with `prefix`, at any depth and in no promised
    /// order. `prefix` is empty or ends in `/`, and need not have any objects.
    fn list(&self, prefix: &str, cancel: &CancelToken) -> Result<Listing>;

    /// Reads as much of `range` as the object has, so `0..u64::MAX` is all of it. If the object is
    /// absent, this call fails with the kind `NotFound`, even for an empty range.
    fn read(&self, name: &str, range: Range<u64>, cancel: &CancelToken) -> Result<RangeReader>;

    /// Begins an object, which stays out of sight until it is [published](Upload::publish).
    /// `size_hint` is a size to plan for, and may be wrong either way.
    fn create(
        &self,
        name: &str,
        size_hint: Option<u64>,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Upload>>;

    /// Removes an object for good. Succeeds if it is absent.
    fn delete(&self, name: &str, cancel: &CancelToken) -> Result<()>;

    /// Whether published objects survive a power loss. A wrapper must forward the call.
    fn is_durable(&self) -> bool {
        true
    }

    /// The local directories that hold the objects under `prefix`, so that a backup into its own
    /// source is refused. A wrapper must forward the call.
    fn directories(&self, _prefix: &str) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Fails if publishing could replace an object after all, for a storage that leaves this promise
    /// to a service. It is called before a repository is made. A wrapper must forward the call.
    fn check_write_once(&self, _cancel: &CancelToken) -> Result<()> {
        Ok(())
    }
}

/// For a storage that is shared, or chosen at run time.
impl<S: Storage + ?Sized> Storage for Arc<S> {
    fn location(&self) -> String {
        (**self).location()
    }

    fn list(&self, prefix: &str, cancel: &CancelToken) -> Result<Listing> {
        (**self).list(prefix, cancel)
    }

    fn read(&self, name: &str, range: Range<u64>, cancel: &CancelToken) -> Result<RangeReader> {
        (**self).read(name, range, cancel)
    }

    fn create(
        &self,
        name: &str,
        size_hint: Option<u64>,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Upload>> {
        (**self).create(name, size_hint, cancel)
    }

    fn delete(&self, name: &str, cancel: &CancelToken) -> Result<()> {
        (**self).delete(name, cancel)
    }

    fn is_durable(&self) -> bool {
        (**self).is_durable()
    }

    fn directories(&self, prefix: &str) -> Vec<PathBuf> {
        (**self).directories(prefix)
    }

    fn check_write_once(&self, cancel: &CancelToken) -> Result<()> {
        (**self).check_write_once(cancel)
    }
}

/// An object in a [`Listing`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The whole name, with the prefix that was listed.
    pub name: String,
    /// The room that the object takes. Encryption makes this more than [`RangeReader::object_size`].
    pub stored_size: u64,
    /// When the object was written, by the storage's clock.
    pub modified: SystemTime,
}

impl Entry {
    /// Describes an object.
    pub fn new(name: impl Into<String>, stored_size: u64, modified: SystemTime) -> Self {
        Self { name: name.into(), stored_size, modified }
    }
}

/// Fails if `name` has a control character, or a segment that is empty, `.` or `..`.
pub fn check_name(name: &str) -> Result<()> {
    let has_bad_segment = name.split('/').any(|segment| matches!(segment, "" | "." | ".."));
    if has_bad_segment || name.contains(|it: char| it.is_ascii_control()) {
        return Err(Error::file("use the object name", name, ErrorKind::InvalidFilename));
    }
    Ok(())
}

/// Fails unless `prefix` is empty, or a valid name followed by `/`.
pub fn check_prefix(prefix: &str) -> Result<()> {
    if prefix.is_empty() || prefix.strip_suffix('/').is_some_and(|name| check_name(name).is_ok()) {
        return Ok(());
    }
    Err(Error::file("use the prefix", prefix, ErrorKind::InvalidFilename))
}
