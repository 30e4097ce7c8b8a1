//! A repository's settings, and the record of a backup.

use pgbase_core::CancelToken;
use pgbase_repo::{Repository, Settings};
use pgbase_storage::{MemoryStorage, Storage};

const RECORD: &str = "backups/b/backup.json";

/// The input is a JSON object without its last two lines. It is tried as both.
pub fn run(input: &[u8]) -> bool {
    let trailer = format!("  \"blake3\": \"{}\"\n}}\n", blake3::hash(input));
    let mut document = [input, trailer.as_bytes()].concat();
    let is_accepted = is_settings(&document) | is_record(&document);
    let place = input.iter().map(|&byte| usize::from(byte)).sum::<usize>() % document.len();
    document[place] ^= 1;
    assert!(!is_settings(&document) && !is_record(&document), "a flipped bit goes unnoticed");
    is_accepted
}

fn put(storage: &dyn Storage, name: &str, bytes: &[u8]) {
    let mut upload = storage.create(name, None, &CancelToken::new()).unwrap();
    upload.write(bytes).and_then(|()| upload.publish()).unwrap();
}

fn is_settings(document: &[u8]) -> bool {
    let (storage, cancel) = (MemoryStorage::new(), CancelToken::new());
    put(&storage, "repository.json", document);
    let Ok(repository) = Repository::open(storage, &cancel) else { return false };
    let copy = std::sync::Arc::new(MemoryStorage::new());
    if Repository::init(copy.clone(), repository.settings().clone(), &cancel).is_ok() {
        assert_eq!(Repository::open(copy, &cancel).unwrap().settings(), repository.settings());
    }
    true
}

fn is_record(document: &[u8]) -> bool {
    let (storage, cancel) = (std::sync::Arc::new(MemoryStorage::new()), CancelToken::new());
    let repository = Repository::init(storage.clone(), Settings::new(), &cancel).unwrap();
    put(&*storage, RECORD, document);
    let Ok(record) = repository.record(&"b".parse().unwrap(), &cancel) else { return false };
    let objects = record.objects.iter().map(|object| object.name.as_str());
    for name in objects.chain(record.parent.as_ref().map(|parent| parent.as_str())) {
        assert!(!name.contains('/') && !["", ".", ".."].contains(&name), "{name:?} leads outside");
    }
    let _ = (record.stored_size(), record.wal_range());
    assert!(repository.stored(&record).open(&cancel).is_err(), "its objects are absent");
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let settings = r#"{"version": 1, "compression": "zstd:level=3", "recipients": [],"#;
    let record = r#"{"version": 1, "id": "b", "parent": "a", "label": "x", "system_identifier": "7",
        "major_version": 18, "wal_segment_size": 16777216, "start_time": "2026-01-02T03:04:05Z",
        "end_time": "2026-01-02T03:04:06.5Z", "start_lsn": "0/1000028", "start_timeline": 1,
        "end_lsn": "0/1000100", "end_timeline": 1, "cluster_size": 9, "objects": [
        {"name": "0001.tar.zst", "size": 5, "archive": "base"},
        {"name": "backup_manifest", "size": 3, "blake3": "00"}],"#;
    vec![settings.into(), record.into()]
}
