//! Comparing the files of a combined backup with those that the stock tool makes.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const BLOCK: usize = 8192;
const PAGE_HEADER: usize = 24;

/// Compares names, modes and contents, through tablespace links. Manifests hold times, and differ.
#[track_caller]
pub(super) fn assert_same_files(expected: &Path, actual: &Path) {
    let [wanted, found] = [expected, actual].map(|path| path.metadata().expect("a file's status"));
    assert_eq!(found.mode(), wanted.mode(), "the type or mode of {actual:?}");
    if wanted.is_dir() {
        let [wanted, found] = [expected, actual].map(names);
        let odd: Vec<_> = wanted.symmetric_difference(&found).collect();
        assert!(odd.is_empty(), "only one of {expected:?} and {actual:?} has {odd:?}");
        for name in wanted.iter().filter(|name| *name != "backup_manifest") {
            assert_same_files(&expected.join(name), &actual.join(name));
        }
        return;
    }
    assert_eq!(found.len(), wanted.len(), "the length of {actual:?}");
    if actual.as_os_str().as_encoded_bytes().ends_with(b"_vm") {
        return assert_sets_no_more_bits(expected, actual);
    }
    let open = |path| BufReader::with_capacity(1 << 16, File::open(path).expect("a file"));
    let (mut wanted, mut found, mut offset) = (open(expected), open(actual), 0);
    loop {
        let (left, right) = (wanted.fill_buf().expect("a read"), found.fill_buf().expect("a read"));
        let length = left.len().min(right.len());
        if length == 0 {
            return;
        }
        if left[..length] != right[..length] {
            let same = left.iter().zip(right).take_while(|(left, right)| left == right).count();
            panic!("{actual:?} differs from {expected:?} in block {}", (offset + same) / BLOCK);
        }
        wanted.consume(length);
        found.consume(length);
        offset += length;
    }
}

/// A combiner may clear bits of a visibility map that the stock tool leaves wrongly set.
#[track_caller]
fn assert_sets_no_more_bits(expected: &Path, actual: &Path) {
    let [wanted, found] = [expected, actual].map(|path| fs::read(path).expect("a file"));
    for (block, (wanted, found)) in wanted.chunks(BLOCK).zip(found.chunks(BLOCK)).enumerate() {
        let mut bits = wanted.iter().zip(found).skip(PAGE_HEADER);
        let sets_more = bits.any(|(wanted, found)| found & !wanted != 0);
        assert!(!sets_more, "{actual:?} sets bits in block {block} that {expected:?} does not");
    }
}

fn names(directory: &Path) -> BTreeSet<OsString> {
    let entries = fs::read_dir(directory).expect("a directory");
    entries.map(|entry| entry.expect("an entry").file_name()).collect()
}
