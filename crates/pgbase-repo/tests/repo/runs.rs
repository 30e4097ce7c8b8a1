//! A large file's frames come several to a request, and each is still checked alone.

use std::sync::Arc;

use pgbase_core::ErrorKind;
use pgbase_repo::{Repository, Settings};
use pgbase_testkit::noise;

use crate::faulty::Faulty;
use crate::made_up::MadeUp;
use crate::support::*;

const FRAMES: usize = 12;
const SIZE: usize = FRAMES * (4 << 20);

#[test]
fn neighbours_share_a_request_and_a_fault_in_it_changes_no_byte() {
    let (storage, repository) = in_memory(Settings::new());
    let (files, pattern) = (vec![("base/1".into(), SIZE as u64)], noise(1, 1 << 16));
    let id = MadeUp { files, pattern: pattern.clone(), threads: 1 }.back_up(&repository).unwrap();
    let record = repository.record(&id, &never()).unwrap();
    // Gives how many of the file's first bytes came, and the storage's calls before and after.
    let read = |failing| {
        let faulty = Faulty::new(storage.clone(), failing);
        let repository = Repository::open(Arc::new(faulty.clone()), &never()).unwrap();
        let reader = repository.stored(&record).open(&never()).unwrap();
        reader.read_file("backup_label", std::io::sink()).unwrap();
        let (before, mut bytes) = (faulty.calls(), Vec::new());
        let outcome = reader.read_file("base/1", &mut bytes);
        assert!(bytes.chunks(pattern.len()).all(|chunk| pattern.starts_with(chunk)));
        (outcome.map(|_| bytes.len()), before..faulty.calls())
    };

    let (length, calls) = read(0..0);
    assert_eq!(length.unwrap(), SIZE);
    // The first frame, and one run. The last came with the label. A read counts twice.
    assert_eq!(calls.len(), 2 * 2);
    for call in calls {
        let error = read(call..call + 1).0.unwrap_err();
        assert!(error.to_string().contains("the storage is down"), "{error}");
        assert_ne!(error.kind(), ErrorKind::Corrupt);
    }

    let volume = record.objects.iter().max_by_key(|object| object.size).unwrap();
    let name = format!("backups/{id}/{}", volume.name);
    let mut stored = get(&*storage, &name);
    stored[volume.size as usize / 2] ^= 1;
    put(&*storage, &name, &stored);
    let error = read(0..0).0.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Corrupt);
    assert!(error.to_string().contains("does not match its digest"), "{error}");
}
