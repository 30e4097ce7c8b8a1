//! Backups that do not fit together.

use std::fs;

use pgbase_format::manifest::ChecksumAlgorithm;
use pgbase_restore::{Combine, CombineError};
use pgbase_testkit::Scratch;

use crate::support::*;

/// Expects a refusal that names the backups at `named`, from a real run and a dry one alike.
#[track_caller]
fn assert_refused(drafts: &[Draft], named: &[usize], is: fn(&CombineError) -> bool) {
    let scratch = Scratch::new();
    let backups = write_chain(drafts, scratch.path());
    for dry_run in [false, true] {
        let error = combine(&backups, &scratch.join("new/out")).dry_run(dry_run).run().unwrap_err();
        assert!(is(cause(&error)), "{error}");
        for (index, backup) in backups.iter().enumerate() {
            let is_named = error.to_string().contains(backup.to_str().unwrap());
            assert_eq!(is_named, named.contains(&index), "{backup:?} in: {error}");
        }
        assert!(!scratch.join("new").exists());
    }
}

#[test]
fn a_misfit_names_the_two_backups() {
    use CombineError::*;
    let a = Draft::full;
    let (b, c) = (|| a().next(), || a().next().next());
    assert_refused(&[a(), b(), c().next()], &[1, 2], |it| matches!(it, Gap { .. }));
    assert_refused(&[a(), c(), b()], &[0, 1], |it| matches!(it, Gap { .. }));
    assert_refused(&[a(), b(), b()], &[1, 2], |it| matches!(it, OutOfOrder { .. }));
    assert_refused(&[c(), b(), a()], &[0, 1], |it| matches!(it, OutOfOrder { .. }));
    assert_refused(&[b(), a()], &[0, 1], |it| matches!(it, LaterIsFull { .. }));
    assert_refused(&[a(), b(), a()], &[1, 2], |it| matches!(it, LaterIsFull { .. }));
    assert_refused(&[b(), c()], &[0], |it| matches!(it, FirstIsIncremental { .. }));
    assert_refused(&[a(), Draft { timeline: 2, ..b() }, c()], &[1, 2], |it| {
        matches!(it, Timeline { expected: 1, actual: 2, .. })
    });
    assert_refused(&[a(), b(), Draft { system_identifier: 9, ..c() }], &[1, 2], |it| {
        matches!(it, DifferentClusters { earlier_value: 7001, later_value: 9, .. })
    });
    assert_refused(&[a(), Draft { block_size: 4096, ..b() }], &[0, 1], |it| {
        matches!(it, DifferentClusters { what: "block size", .. })
    });
    assert_refused(&[], &[], |it| matches!(it, NoBackups));
}

#[test]
fn changes_to_nothing_are_refused() {
    let full = Draft::full().file("base/1/10", [1; BLOCK]);
    let last = full.next().next().changes("base/1/10", &[], 1);
    assert_refused(&[full.clone(), full.next(), last], &[1, 2], |it| {
        matches!(it, CombineError::MissingBase { .. })
    });
    let full = Draft::full().changes("base/1/10", &[], 1);
    let last = full.next().changes("base/1/10", &[], 1);
    assert_refused(&[full.clone(), last], &[0], |it| it.to_string().contains("in a full backup"));
    assert_refused(&[full], &[0], |it| it.to_string().contains("in a full backup"));
}

#[test]
fn what_is_no_backup_is_refused() {
    let scratch = Scratch::new();
    let message = |name| combine(&[scratch.join(name)], &scratch.join("out")).run().unwrap_err();
    assert!(message("absent").to_string().contains("absent"));

    fs::create_dir(scratch.join("tar")).unwrap();
    fs::write(scratch.join("tar/base.tar.zst"), "").unwrap();
    assert!(matches!(cause(&message("tar")), CombineError::NoManifest { .. }));

    Draft::full().write(&scratch.join("booted"));
    fs::remove_file(scratch.join("booted/backup_label")).unwrap();
    assert!(matches!(cause(&message("booted")), CombineError::NotABackup { .. }));

    Draft::full().file("PG_VERSION", "eighteen\n").write(&scratch.join("odd"));
    assert!(message("odd").to_string().contains("odd/PG_VERSION"));
    assert!(!scratch.join("out").exists());
}

#[test]
fn another_backups_manifest_is_refused_even_without_checksums() {
    let full = Draft { algorithm: ChecksumAlgorithm::None, ..Draft::full() };
    for other in [full.next().next(), Draft { system_identifier: 9, ..full.next() }] {
        let scratch = Scratch::new();
        let backups = write_chain(&[full.clone(), full.next(), other], scratch.path());
        fs::copy(backups[2].join("backup_manifest"), backups[1].join("backup_manifest")).unwrap();
        let error = Combine::new(&backups[..2], scratch.join("out")).run().unwrap_err();
        assert!(matches!(cause(&error), CombineError::ForeignManifest { .. }), "{error}");
    }
}

#[test]
fn page_checksums_turned_on_midway_are_a_warning() {
    for (before, after, warns) in [(0, 1, true), (1, 0, false), (1, 1, false)] {
        let (scratch, full) = (Scratch::new(), Draft { page_checksums: before, ..Draft::full() });
        let next = Draft { page_checksums: after, ..full.next() };
        let backups = write_chain(&[full, next], scratch.path());
        let warnings = warnings_of(combine(&backups, &scratch.join("out")));
        let warnings: String = warnings.lines().filter(|it| !it.contains("no WAL")).collect();
        let named = ["b0", "b1", "page checksums"].map(|word| warnings.contains(word));
        assert_eq!(named, [warns; 3], "{warnings}");
    }
}
