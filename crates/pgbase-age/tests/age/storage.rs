//! Encrypted objects, read by range and by seeking.

use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::ErrorKind;
use pgbase_age::{AgeKeys, AgeStorage, AgeStore, Identity};
use pgbase_core::{CancelToken, DirectoryStore, Result, Store};
use pgbase_storage::{
    DirectoryStorage, Listing, MemoryStorage, RangeReader, Storage, Upload, conformance,
};
use pgbase_testkit::{Scratch, noise};

use crate::support::{CHUNK, decrypt, encrypt, keys_of, read_all};

fn put(storage: &dyn Storage, name: &str, bytes: &[u8]) -> Result<()> {
    let mut upload = storage.create(name, None, &CancelToken::new())?;
    upload.write(bytes)?;
    upload.publish()
}

fn get(storage: &dyn Storage, name: &str, range: Range<usize>) -> Result<Vec<u8>> {
    read_all(storage.read(name, range.start as u64..range.end as u64, &CancelToken::new())?)
}

#[test]
fn encrypted_memory_conforms() {
    let keys = keys_of(&Identity::generate());
    conformance::check(&AgeStorage::new(MemoryStorage::new(), keys)).unwrap();
}

#[test]
fn an_object_is_an_age_file_that_only_its_key_reads() {
    let (inner, identity) = (MemoryStorage::new(), Identity::generate());
    let writer = AgeStorage::new(inner.clone(), AgeKeys::new().recipient(identity.recipient()));
    put(&writer, "wal/1", b"secret").unwrap();
    let stored = get(&inner, "wal/1.age", 0..usize::MAX).unwrap();
    assert_eq!(decrypt(&keys_of(&identity), &stored).unwrap(), b"secret");

    let stranger = AgeStorage::new(inner.clone(), keys_of(&Identity::generate()));
    for storage in [&writer, &stranger] {
        assert_eq!(get(storage, "wal/1", 0..1).unwrap_err().kind(), ErrorKind::Denied);
    }

    put(&inner, "plain", b"readable").unwrap();
    put(&inner, "wal/1", b"readable").unwrap();
    assert_eq!(get(&writer, "plain", 0..8).unwrap_err().kind(), ErrorKind::NotFound);
    let cancel = CancelToken::new();
    let names: Vec<_> = writer.list("", &cancel).unwrap().map(|it| it.unwrap().name).collect();
    assert_eq!(names, ["wal/1"]);
    writer.delete("wal/1", &cancel).unwrap();
    assert_eq!(get(&writer, "wal/1", 0..8).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(get(&inner, "wal/1", 0..8).unwrap(), b"readable");
}

/// Memory that notes the ranges that are read.
#[derive(Clone, Default)]
struct Watched(MemoryStorage, Arc<Mutex<Vec<Range<u64>>>>);

impl Storage for Watched {
    fn location(&self) -> String {
        self.0.location()
    }

    fn list(&self, prefix: &str, cancel: &CancelToken) -> Result<Listing> {
        self.0.list(prefix, cancel)
    }

    fn read(&self, name: &str, range: Range<u64>, cancel: &CancelToken) -> Result<RangeReader> {
        self.1.lock().unwrap().push(range.clone());
        self.0.read(name, range, cancel)
    }

    fn create(&self, name: &str, _: Option<u64>, cancel: &CancelToken) -> Result<Box<dyn Upload>> {
        self.0.create(name, None, cancel)
    }

    fn delete(&self, name: &str, cancel: &CancelToken) -> Result<()> {
        self.0.delete(name, cancel)
    }
}

#[test]
fn each_further_range_is_one_read_of_its_own_chunks() {
    let (inner, size) = (Watched::default(), 40 * CHUNK + 9);
    let storage = AgeStorage::new(inner.clone(), keys_of(&Identity::generate()));
    let requests = || std::mem::take(&mut *inner.1.lock().unwrap());
    let plain = noise(4, size);
    put(&storage, "a", &plain).unwrap();
    assert_eq!(requests(), []);
    assert!(get(&storage, "a", 0..usize::MAX).unwrap() == plain);
    assert_eq!(requests().len(), 1);

    for (range, chunks) in
        [(CHUNK..9 * CHUNK, 8), (20 * CHUNK - 1..30 * CHUNK + 1, 12), (39 * CHUNK..size, 2)]
    {
        assert!(get(&storage.clone(), "a", range.clone()).unwrap() == plain[range]);
        let [request] = requests().try_into().unwrap();
        assert_eq!(request.end - request.start, chunks * (CHUNK as u64 + 16));
    }
}

#[test]
fn an_object_that_another_host_made_anew_is_read_with_its_new_key() {
    let (inner, keys) = (MemoryStorage::new(), keys_of(&Identity::generate()));
    let (reader, writer) =
        (AgeStorage::new(inner.clone(), keys.clone()), AgeStorage::new(inner, keys));
    for (seed, size) in [(1, 3 * CHUNK), (2, 3 * CHUNK), (3, CHUNK + 5), (4, 0), (5, 2 * CHUNK)] {
        let plain = noise(seed, size);
        writer.delete("a", &CancelToken::new()).unwrap();
        put(&writer, "a", &plain).unwrap();
        assert!(get(&reader, "a", CHUNK..usize::MAX).unwrap() == plain[size.min(CHUNK)..]);
    }
}

#[test]
fn a_range_needs_only_its_own_chunks_to_be_sound() {
    let (inner, keys, plain) =
        (MemoryStorage::new(), keys_of(&Identity::generate()), noise(1, 5 * CHUNK));
    let mut file = encrypt(&keys, &plain);
    file[CHUNK + CHUNK / 2] ^= 1;
    put(&inner, "a.age", &file).unwrap();
    let storage = AgeStorage::new(inner, keys);
    assert!(get(&storage, "a", 2 * CHUNK + 1..usize::MAX).unwrap() == plain[2 * CHUNK + 1..]);
    assert!(get(&storage, "a", 0..CHUNK).unwrap() == plain[..CHUNK]);
    for range in [0..CHUNK + 1, CHUNK + 5..CHUNK + 6] {
        assert_eq!(get(&storage, "a", range).unwrap_err().kind(), ErrorKind::Corrupt);
    }
}

#[test]
fn a_cut_file_never_passes_for_a_shorter_one() {
    let (keys, stored_chunk) = (keys_of(&Identity::generate()), CHUNK + 16);
    let file = encrypt(&keys, &noise(2, 3 * CHUNK));
    for cut in [1, 16, stored_chunk - 1, stored_chunk, stored_chunk + 1, 3 * stored_chunk] {
        let inner = MemoryStorage::new();
        put(&inner, "a.age", &file[..file.len() - cut]).unwrap();
        let storage = AgeStorage::new(inner, keys.clone());
        for start in [0, 1, CHUNK, 2 * CHUNK, 3 * CHUNK - 1, 9 * CHUNK] {
            let error = get(&storage, "a", start..usize::MAX).map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt, "cut {cut}, from {start}: {error}");
        }
    }
}

#[test]
fn an_encrypted_store_seeks() {
    let (scratch, keys, cancel) =
        (Scratch::new(), keys_of(&Identity::generate()), CancelToken::new());
    let store = AgeStore::new(DirectoryStore::new(scratch.path()), keys.clone());
    let storage = AgeStorage::new(DirectoryStorage::new(scratch.path()), keys);
    fs::write(scratch.join("plain"), noise(3, 100)).unwrap();
    for (name, size) in [("plain", 100), ("empty", 0), ("even", 3 * CHUNK), ("odd", 3 * CHUNK + 7)]
    {
        let plain = noise(3, size);
        if name != "plain" {
            put(&storage, name, &plain).unwrap();
        }
        let mut object = store.open_seekable(name, &cancel).unwrap().unwrap();
        assert_eq!(object.seek(SeekFrom::End(0)).unwrap(), size as u64);
        for start in [2 * CHUNK, 5, size + 9, 0, CHUNK - 1, size] {
            object.seek(SeekFrom::Start(start as u64)).unwrap();
            let piece = read_all(object.by_ref().take(1000)).unwrap();
            assert_eq!(piece, plain[start.min(size)..(start + 1000).min(size)], "{name} {start}");
            assert_eq!(object.stream_position().unwrap() as usize, start + piece.len());
        }
    }
    assert_eq!(store.open_seekable("absent", &cancel).err().unwrap().kind(), ErrorKind::NotFound);
}
