//! Whole files.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::process::Command;

use fileclone::{Copier, ErrorKind, Method, Tally};
use pgbase_testkit::{FileSystem, Mount, RunCommand, noise};

use crate::{LINUX, Place, copiers};

const SIZE: u64 = (2 << 20) + 77;

/// The bytes that went by `method`, and all bytes.
fn share(tally: Tally, method: Method) -> (u64, u64) {
    (tally.bytes(method), tally.total())
}

#[test]
fn the_cheapest_method_is_used_between_any_two_file_systems() {
    let (places, contents, copier) = (Place::all(), noise(1, SIZE as usize), Copier::automatic());
    // One copier, so that what it learns of one pair must not spoil another.
    for from in places.iter().rev() {
        from.file("source", &contents);
        for to in &places {
            let name = format!("from-{:?}", from.kind);
            let tally = copier.copy_path(from.join("source"), to.join(&name)).unwrap();
            let method = match (LINUX && from.kind == to.kind, to.clones()) {
                (true, true) => Method::Clone,
                (true, false) => Method::CopyFileRange,
                (false, _) => Method::ReadWrite,
            };
            assert_eq!(share(tally, method), (SIZE, SIZE), "{name} to {:?}", to.kind);
            assert!(to.read(&name) == contents);
        }
    }
}

#[test]
fn a_strict_copier_fails_with_the_reason_and_leaves_nothing() {
    let places = Place::all();
    for (from, to) in places.iter().flat_map(|from| places.iter().map(move |to| (from, to))) {
        from.file("source", &noise(2, 10_000));
        for method in [Method::Clone, Method::CopyFileRange, Method::HardLink] {
            let result = Copier::only(method).copy_path(from.join("source"), to.join("copy"));
            let reason = if from.kind != to.kind {
                "different file systems"
            } else if method == Method::Clone && !to.clones()
                || method == Method::CopyFileRange && !LINUX
            {
                "does not support"
            } else {
                assert_eq!(share(result.unwrap(), method), (10_000, 10_000));
                fs::remove_file(to.join("copy")).unwrap();
                continue;
            };
            let message = result.unwrap_err().to_string();
            assert!(message.contains(reason) && message.contains("/source\" to"), "{message}");
            assert!(!to.join("copy").exists());
        }
    }
}

#[test]
fn links_are_made_on_request_and_fall_back_if_allowed() {
    let places = Place::all();
    let [here, .., elsewhere] = &places[..] else {
        // Where a file system could have been mounted and was not, CI has failed already.
        return pgbase_testkit::skip_unsupported("it needs two file systems");
    };
    let source = here.file("source", b"abc");
    std::os::unix::fs::symlink("source", here.join("symlink")).unwrap();
    let copier = Copier::among([Method::HardLink, Method::ReadWrite]);
    copier.copy_path(here.join("symlink"), here.join("link")).unwrap();
    assert_eq!(
        here.join("link").symlink_metadata().unwrap().ino(),
        source.metadata().unwrap().ino()
    );
    let tally = copier.copy_path(here.join("source"), elsewhere.join("copy")).unwrap();
    assert_eq!(share(tally, Method::ReadWrite), (3, 3));

    let other = here.file("other", b"kept");
    assert!(Copier::only(Method::HardLink).copy_file(&source, &other).is_err());
    assert_eq!(here.read("other"), b"kept");
}

#[test]
fn holes_stay_holes_and_old_contents_go() {
    for place in Place::all() {
        let mut source = place.file("source", b"");
        source.write_all_at(&noise(3, 65536), 1 << 20).unwrap();
        source.write_all_at(&noise(4, 65536), 3 << 20).unwrap();
        source.set_len((5 << 20) + 1).unwrap();
        source.seek(SeekFrom::Start(17)).unwrap();
        for copier in copiers() {
            let copy = place.file("copy", &vec![9; 6 << 20]);
            let tally = copier.copy_file(&source, &copy).unwrap();
            copy.sync_all().unwrap();
            let context = format!("{:?} {copier:?} {tally:?}", place.kind);
            assert!(place.read("copy") == place.read("source"), "{context}");
            assert_eq!(tally.total(), (5 << 20) + 1);
            if LINUX {
                assert!(copy.metadata().unwrap().blocks() * 512 < 1 << 20, "{context}");
                assert!(tally.bytes(Method::Clone) > 0 || tally.holes() > 4 << 20, "{context}");
            }
            assert_eq!(source.stream_position().unwrap(), 17);
        }
    }
}

#[test]
fn senseless_requests_lose_nothing() {
    let place = Place { kind: FileSystem::Tmpfs, directory: tempfile::tempdir().unwrap() };
    let (source, other) = (place.file("source", b"source"), place.file("other", b"other"));
    let appending = File::options().append(true).open(place.join("other")).unwrap();
    Command::new("mkfifo").arg(place.join("fifo")).run();
    for copier in copiers() {
        let invalid = [
            copier.copy_file(&source, &File::open(place.join("source")).unwrap()),
            copier.copy_file(&source, &appending),
            copier.copy_range(&source, 1..3, &appending, 0),
            copier.copy_range(&source, 0..3, &source, 2),
            copier.copy_range(&source, std::ops::Range { start: 3, end: 1 }, &other, 0),
            copier.copy_range(&source, 0..3, &other, u64::MAX - 1),
            copier.copy_path(place.join("fifo"), place.join("new")),
            copier.copy_path(place.path(), place.join("new")),
        ];
        for error in invalid.map(Result::unwrap_err) {
            assert!(matches!(error.kind(), ErrorKind::Invalid(_)), "{error}");
        }
        let short = copier.copy_range(&source, 2..7, &other, 0).unwrap_err();
        assert!(matches!(short.kind(), ErrorKind::ShortSource { end: 6, expected: 7, .. }));
        let exists = copier.copy_path(place.join("source"), place.join("other")).unwrap_err();
        assert_eq!(io::Error::from(exists).kind(), io::ErrorKind::AlreadyExists);
    }
    assert_eq!((place.read("source"), place.read("other")), (b"source".into(), b"other".into()));
    assert!(!place.join("new").exists());
}

#[test]
fn an_empty_private_file_stays_so() {
    for place in Place::all() {
        place.file("source", b"").set_permissions(Permissions::from_mode(0o4400)).unwrap();
        let tally =
            Copier::automatic().copy_path(place.join("source"), place.join("copy")).unwrap();
        let copy = place.join("copy").metadata().unwrap();
        assert_eq!((tally.total(), copy.len(), copy.mode() & 0o7777), (0, 0, 0o400));
    }
}

#[test]
fn a_full_disk_is_reported_and_the_partial_copy_removed() {
    let Some(mount) = Mount::new(FileSystem::Tmpfs, 3) else { return };
    let (source, copy) = (mount.path().join("source"), mount.path().join("copy"));
    fs::write(&source, noise(5, SIZE as usize)).unwrap();
    for copier in copiers() {
        let error = io::Error::from(copier.copy_path(&source, &copy).unwrap_err());
        assert_eq!(error.kind(), io::ErrorKind::StorageFull, "{error}");
        assert!(!copy.exists());
    }
}
