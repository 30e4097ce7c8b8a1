//! Asking beforehand.

use std::fs;
use std::os::unix::fs::MetadataExt;

use fileclone::{Method, probe, probe_file};

use crate::{LINUX, Place};

#[test]
fn both_probes_tell_what_works_and_leave_no_trace() {
    let (sources, destinations) = (Place::all(), Place::all());
    for (from, to) in sources.iter().flat_map(|from| destinations.iter().map(move |to| (from, to)))
    {
        from.file("source", b"17\n");
        let by_directory = probe(from.path(), to.path()).unwrap();
        let stamps = || {
            let [file, directory] = ["source", "."].map(|name| from.join(name).metadata().unwrap());
            (file.mtime_nsec(), file.nlink(), directory.mtime_nsec())
        };
        let before = stamps();
        let by_file = probe_file(from.join("source"), to.path()).unwrap();
        assert_eq!(stamps(), before);

        let same = from.kind == to.kind;
        for support in [by_directory, by_file] {
            let case = (from.kind, to.kind, &support);
            assert_eq!(support.clone_unit(), (same && to.clones()).then_some(4096), "{case:?}");
            assert_eq!(support.reason(Method::Clone).is_none(), same && to.clones(), "{case:?}");
            assert_eq!(support.supports(Method::CopyFileRange), same && LINUX, "{case:?}");
            assert_eq!(support.supports(Method::HardLink), same, "{case:?}");
            assert!(support.supports(Method::ReadWrite));
        }
        let count = |place: &Place| fs::read_dir(place.path()).unwrap().count();
        assert_eq!((count(from), count(to)), (1, 0));
    }
}

#[test]
fn a_probe_that_cannot_tell_fails() {
    let directory = tempfile::tempdir().unwrap();
    let missing = probe(&directory, directory.path().join("missing")).unwrap_err().to_string();
    assert!(missing.contains("missing\": could not create"), "{missing}");
    fs::write(directory.path().join("empty"), "").unwrap();
    let empty = probe_file(directory.path().join("empty"), &directory).unwrap_err().to_string();
    assert!(empty.contains("an empty file"), "{empty}");
}
