//! A storage whose calls fail on cue.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use pgbase_core::{CancelToken, Error, ErrorKind, Result};
use pgbase_storage::{Listing, RangeReader, Storage, Upload};

#[derive(Clone)]
pub struct Faulty {
    inner: Arc<dyn Storage>,
    calls: Arc<AtomicUsize>,
    failing: Range<usize>,
    is_read_only: bool,
}

impl Faulty {
    /// Fails the calls with these numbers. A read counts twice, for its answer and for its bytes, and
    /// so does a publication, which can fail before or after it has taken effect.
    pub fn new(inner: Arc<dyn Storage>, failing: Range<usize>) -> Self {
        Self { inner, calls: Arc::default(), failing, is_read_only: false }
    }

    pub fn read_only(inner: Arc<dyn Storage>) -> Self {
        Self { is_read_only: true, ..Self::new(inner, 0..0) }
    }

    pub fn calls(&self) -> usize {
        self.calls.load(Ordering::SeqCst)
    }

    fn call(&self, writes: bool) -> Result<()> {
        if writes && self.is_read_only {
            return Err(Error::new(ErrorKind::Denied, "the storage is read-only"));
        }
        if self.failing.contains(&self.calls.fetch_add(1, Ordering::SeqCst)) {
            return Err(Error::new(ErrorKind::Transient, "the storage is down"));
        }
        Ok(())
    }
}

impl Storage for Faulty {
    fn location(&self) -> String {
        self.inner.location()
    }

    fn list(&self, prefix: &str, cancel: &CancelToken) -> Result<Listing> {
        self.call(false)?;
        self.inner.list(prefix, cancel)
    }

    fn read(&self, name: &str, range: Range<u64>, cancel: &CancelToken) -> Result<RangeReader> {
        self.call(false)?;
        let reader = self.inner.read(name, range.clone(), cancel)?;
        let size = reader.object_size();
        Ok(match self.call(false) {
            Ok(()) => reader,
            Err(_) => RangeReader::new(Reset, range, size),
        })
    }

    fn create(
        &self,
        name: &str,
        hint: Option<u64>,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Upload>> {
        self.call(true)?;
        Ok(Box::new(FaultyUpload(self.clone(), self.inner.create(name, hint, cancel)?)))
    }

    fn delete(&self, name: &str, cancel: &CancelToken) -> Result<()> {
        self.call(true)?;
        self.inner.delete(name, cancel)
    }
}

struct Reset;

impl Read for Reset {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::new(io::ErrorKind::ConnectionReset, "the storage is down"))
    }
}

struct FaultyUpload(Faulty, Box<dyn Upload>);

impl Upload for FaultyUpload {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.call(true)?;
        self.1.write(bytes)
    }

    fn publish(&mut self) -> Result<()> {
        self.0.call(true)?;
        self.1.publish()?;
        self.0.call(true)
    }
}
