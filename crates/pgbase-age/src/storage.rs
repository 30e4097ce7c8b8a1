//! A storage that encrypts another.

use std::collections::VecDeque;
use std::fmt;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use astreamer::{ByteSink, CancelToken, Error, ErrorKind, Result, lock};
use pgbase_core::names;
use pgbase_storage::{
    Entry, Listing, RangeReader, SeekableObject, SharedUpload, Storage, Upload, check_name,
};

use crate::AgeKeys;
use crate::decrypt::Seekable;
use crate::encrypt::Encrypt;
use crate::header::{HEADER_LIMIT, Header};
use crate::layout::{CHUNK, chunk_offset, encrypted_name, encrypted_size};

/// How many objects' headers are remembered.
const REMEMBERED: usize = 256;

/// Keeps each object in another storage, encrypted and with `.age` added to its name. Objects of
/// other names are not listed, read or deleted, so none can pass for an encrypted one.
///
/// Creating needs a recipient, reading an identity, and listing and deleting no key. A read gives
/// out nothing that is not authentic. The headers and keys of the objects that were read last are
/// remembered, and shared by clones, so a further range of one costs one read of its own chunks.
///
/// For a backup, put an [`AgeStore`](crate::AgeStore) around its store instead. That also leaves the
/// outline which the next incremental backup needs.
#[derive(Clone)]
pub struct AgeStorage {
    inner: Arc<dyn Storage>,
    keys: AgeKeys,
    /// By the objects' stored names, the oldest first.
    headers: Arc<Mutex<Headers>>,
}

type Headers = VecDeque<(String, Arc<Header>)>;

impl AgeStorage {
    /// Wraps `inner`. Nothing is opened or created yet.
    pub fn new(inner: impl Storage + 'static, keys: AgeKeys) -> Self {
        Self { inner: Arc::new(inner), keys, headers: Arc::default() }
    }

    /// Opens the object `stored` at the start of `range`, with one request for all its chunks.
    fn open(
        &self,
        stored: &str,
        header: Option<Arc<Header>>,
        range: &Range<u64>,
        cancel: &CancelToken,
    ) -> Result<Seekable<SeekableObject>> {
        let first = range.start / CHUNK;
        let (start, end) =
            (chunk_offset(first), chunk_offset(range.end.div_ceil(CHUNK).max(first + 1)));
        let request = match &header {
            Some(header) => start.saturating_add(header.len())..end.saturating_add(header.len()),
            None => 0..end.saturating_add(HEADER_LIMIT),
        };
        let input = SeekableObject::open_at(Arc::clone(&self.inner), stored, request, cancel)?;
        let mut plain = self.keys.decrypt_seekable(header, input, &self.location(), stored)?;
        if range.start > 0 {
            let sought = plain.seek(SeekFrom::Start(range.start));
            sought.map_err(|cause| Error::io("seek in an object", cause))?;
        }
        Ok(plain)
    }

    fn remember(&self, stored: &str, header: Arc<Header>) {
        let mut headers = lock(&self.headers);
        headers.retain(|(name, _)| name != stored);
        if headers.len() == REMEMBERED {
            headers.pop_front();
        }
        headers.push_back((stored.into(), header));
    }

    /// Does as `open` for a range that lies too far in to be fetched with the header.
    fn open_further_in(
        &self,
        stored: &str,
        range: &Range<u64>,
        cancel: &CancelToken,
    ) -> Result<Seekable<SeekableObject>> {
        let known = lock(&self.headers).iter().find(|it| it.0 == stored).map(|it| it.1.clone());
        if known.is_some() {
            // Opening authenticates a chunk, which fails if the object was deleted and made anew.
            match self.open(stored, known, range, cancel) {
                Err(error) if error.kind() == ErrorKind::Corrupt => {}
                // There was no chunk at the range's start to authenticate.
                Ok(plain) if plain.size() <= range.start => {}
                outcome => return outcome,
            }
        }
        let header = self.open(stored, None, &(0..0), cancel)?.header();
        self.open(stored, Some(header), range, cancel)
    }
}

impl Storage for AgeStorage {
    fn location(&self) -> String {
        self.inner.location()
    }

    fn list(&self, prefix: &str, cancel: &CancelToken) -> Result<Listing> {
        let rename = |it: Entry| {
            let name = it.name.strip_suffix(names::ENCRYPTED_SUFFIX)?;
            Some(Entry::new(name, it.stored_size, it.modified))
        };
        let stored = self.inner.list(prefix, cancel)?;
        Ok(Box::new(stored.filter_map(move |entry| entry.map(rename).transpose())))
    }

    fn read(&self, name: &str, range: Range<u64>, cancel: &CancelToken) -> Result<RangeReader> {
        check_name(name)?;
        let stored = encrypted_name(name);
        let plain = if range.start < CHUNK {
            self.open(&stored, None, &range, cancel)?
        } else {
            self.open_further_in(&stored, &range, cancel)?
        };
        self.remember(&stored, plain.header());
        let size = plain.size();
        Ok(RangeReader::new(plain, range, size))
    }

    fn create(
        &self,
        name: &str,
        size_hint: Option<u64>,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Upload>> {
        check_name(name)?;
        let inner = self.inner.create(&encrypted_name(name), size_hint.map(encrypted_size), cancel);
        let inner = SharedUpload::new(inner?);
        let encrypt = Some(self.keys.stage(Box::new(inner.clone()))?);
        Ok(Box::new(AgeUpload { encrypt, inner }))
    }

    fn delete(&self, name: &str, cancel: &CancelToken) -> Result<()> {
        check_name(name)?;
        self.inner.delete(&encrypted_name(name), cancel)
    }

    fn is_durable(&self) -> bool {
        self.inner.is_durable()
    }

    fn directories(&self, prefix: &str) -> Vec<PathBuf> {
        self.inner.directories(prefix)
    }

    fn check_write_once(&self, cancel: &CancelToken) -> Result<()> {
        self.inner.check_write_once(cancel)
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
