//! A storage that encrypts another.

use std::io::Seek;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use astreamer::{ByteSink, CancelToken, Error, ErrorKind, Result};
use pgbase_storage::{
    Entry, Listing, RangeReader, SeekableObject, SharedUpload, Storage, Upload, check_name,
};

use crate::AgeKeys;
use crate::encrypt::Encrypt;
use crate::layout::{CHUNK, encrypted_name, encrypted_size, plain_name};

/// Keeps each object in another storage, encrypted and with `.age` added to its name.
///
/// Creating needs a recipient, reading an identity, and listing and deleting no key. A read fetches
/// only the file's header and the chunks of its range, and gives out nothing that is not authentic.
/// Objects that are not encrypted are listed, read and deleted as they are.
///
/// For a backup, put an [`AgeStore`](crate::AgeStore) around its store instead. That also leaves the
/// outline which the next incremental backup needs.
#[derive(Clone)]
pub struct AgeStorage {
    inner: Arc<dyn Storage>,
    keys: AgeKeys,
}

impl AgeStorage {
    /// Wraps `inner`. Nothing is opened or created yet.
    pub fn new(inner: impl Storage + 'static, keys: AgeKeys) -> Self {
        Self { inner: Arc::new(inner), keys }
    }
}

impl Storage for AgeStorage {
    fn location(&self) -> String {
        self.inner.location()
    }

    fn list(&self, prefix: &str, cancel: &CancelToken) -> Result<Listing> {
        let rename =
            |it: Entry| Some(Entry::new(plain_name(&it.name)?, it.stored_size, it.modified));
        let stored = self.inner.list(prefix, cancel)?;
        Ok(Box::new(stored.filter_map(move |entry| entry.map(rename).transpose())))
    }

    fn read(&self, name: &str, range: Range<u64>, cancel: &CancelToken) -> Result<RangeReader> {
        check_name(name)?;
        let stored = encrypted_name(name);
        let input = match SeekableObject::open(Arc::clone(&self.inner), &stored, cancel) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return self.inner.read(name, range, cancel);
            }
            input => input?,
        };
        // The chunks at both ends of the range are needed whole.
        let length = range.end.saturating_sub(range.start).saturating_add(2 * CHUNK);
        let input = input.read_ahead(encrypted_size(length));
        let mut plain = self.keys.decrypt_seekable(input, &self.location(), &stored)?;
        let size = plain.size();
        let start = plain.seek(io::SeekFrom::Start(range.start));
        start.map_err(|cause| Error::io("seek in an object", cause))?;
        Ok(RangeReader::new(plain, range, size))
    }

    fn create(
        &self,
        name: &str,
        size_hint: Option<u64>,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Upload>> {
        // An encrypted object would hide one of the same name that is not encrypted.
        match self.inner.read(name, 0..0, cancel) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
            Ok(_) => return Err(Error::file("create", name, io::ErrorKind::AlreadyExists)),
        }
        let inner = self.inner.create(&encrypted_name(name), size_hint.map(encrypted_size), cancel);
        let inner = SharedUpload::new(inner?);
        let encrypt = Some(self.keys.stage(Box::new(inner.clone()))?);
        Ok(Box::new(AgeUpload { encrypt, inner }))
    }

    fn delete(&self, name: &str, cancel: &CancelToken) -> Result<()> {
        self.inner.delete(name, cancel)?;
        self.inner.delete(&encrypted_name(name), cancel)
    }

    fn is_durable(&self) -> bool {
        self.inner.is_durable()
    }

    fn directories(&self, prefix: &str) -> Vec<PathBuf> {
        self.inner.directories(prefix)
    }
}

impl fmt::Debug for AgeStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AgeStorage").field("location", &self.location()).finish_non_exhaustive()
    }
}

struct AgeUpload {
    /// Gone once the last chunk is written.
    encrypt: Option<Encrypt>,
    inner: SharedUpload,
}

impl Upload for AgeUpload {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.encrypt.as_mut().ok_or(Error::AlreadyFailed)?.write(bytes)
    }

    fn finish(&mut self) -> Result<()> {
        self.encrypt.take().ok_or(Error::AlreadyFailed)?.end()?.finish()
    }

    fn publish(&mut self) -> Result<()> {
        if !self.inner.is_finished() {
            // The inner upload is not finished, so that a small one can go in a single request.
            self.encrypt.take().ok_or(Error::AlreadyFailed)?.end()?;
        }
        self.inner.publish()
    }

    fn abort(&mut self, cancel: &CancelToken) -> Result<()> {
        self.inner.abort(cancel)
    }
}
