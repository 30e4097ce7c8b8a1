//! Objects in memory.

use std::collections::{BTreeMap, btree_map};
use std::fmt;
use std::io::{Cursor, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use astreamer::{CancelToken, Error, Result};

use crate::{Entry, Listing, RangeReader, Storage, Upload, check_name, check_prefix, lock};

/// Keeps objects in memory, for tests. Clones share them.
#[derive(Clone, Default)]
pub struct MemoryStorage(Arc<Mutex<BTreeMap<String, Object>>>);

struct Object {
    bytes: Arc<[u8]>,
    modified: SystemTime,
}

impl MemoryStorage {
    /// An empty storage.
    pub fn new() -> Self {
        Self::default()
    }
}

impl Storage for MemoryStorage {
    fn location(&self) -> String {
        "memory".into()
    }

    fn list(&self, prefix: &str, _: &CancelToken) -> Result<Listing> {
        check_prefix(prefix)?;
        let entries: Vec<_> = lock(&self.0)
            .range(prefix.to_owned()..)
            .take_while(|(name, _)| name.starts_with(prefix))
            .map(|(name, object)| Ok(Entry::new(name, object.bytes.len() as u64, object.modified)))
            .collect();
        Ok(Box::new(entries.into_iter()))
    }

    fn read(&self, name: &str, range: Range<u64>, _: &CancelToken) -> Result<RangeReader> {
        check_name(name)?;
        match lock(&self.0).get(name) {
            Some(object) => RangeReader::seek_in(Cursor::new(Arc::clone(&object.bytes)), range),
            None => Err(Error::file("open", name, ErrorKind::NotFound)),
        }
    }

    fn create(&self, name: &str, _: Option<u64>, _: &CancelToken) -> Result<Box<dyn Upload>> {
        check_name(name)?;
        Ok(Box::new(MemoryUpload { storage: self.clone(), name: name.into(), bytes: Vec::new() }))
    }

    fn delete(&self, name: &str, _: &CancelToken) -> Result<()> {
        check_name(name)?;
        lock(&self.0).remove(name);
        Ok(())
    }

    fn is_durable(&self) -> bool {
        false
    }
}

impl fmt::Debug for MemoryStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(lock(&self.0).keys()).finish()
    }
}

struct MemoryUpload {
    storage: MemoryStorage,
    name: String,
    bytes: Vec<u8>,
}

impl Upload for MemoryUpload {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn publish(&mut self) -> Result<()> {
        let bytes = std::mem::take(&mut self.bytes).into();
        let mut objects = lock(&self.storage.0);
        let btree_map::Entry::Vacant(place) = objects.entry(self.name.clone()) else {
            return Err(Error::file("create", &self.name, ErrorKind::AlreadyExists));
        };
        place.insert(Object { bytes, modified: SystemTime::now() });
        Ok(())
    }
}
