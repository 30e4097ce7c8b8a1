//! Encrypted objects, read by range and by seeking.

use std::fs;
use std::io::{Read, Seek, SeekFrom};

use astreamer::ErrorKind;
use pgbase_age::{AgeKeys, AgeStorage, AgeStore, Identity};
use pgbase_core::{CancelToken, DirectoryStore, Result, Store};
use pgbase_storage::{DirectoryStorage, MemoryStorage, Storage, conformance};
use pgbase_testkit::{Scratch, noise};

use crate::support::{CHUNK, decrypt, encrypt, keys_of, read_all};

fn put(storage: &dyn Storage, name: &str, bytes: &[u8]) -> Result<()> {
    let mut upload = storage.create(name, None, &CancelToken::new())?;
    upload.write(bytes)?;
    upload.publish()
}

fn get(storage: &dyn Storage, name: &str, range: std::ops::Range<usize>) -> Result<Vec<u8>> {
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
    assert_eq!(put(&writer, "plain", b"").unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(get(&writer, "plain", 4..8).unwrap(), b"able");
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
