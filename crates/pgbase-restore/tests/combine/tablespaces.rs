//! Links in a backup.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use pgbase_core::{TablespaceMapping, TargetError};
use pgbase_format::manifest::ChecksumAlgorithm::Crc32c;
use pgbase_restore::{Combine, CombineError};
use pgbase_testkit::{Scratch, noise};

use crate::in_place::{in_place, with_mappings, with_tablespaces};
use crate::packing::pack_all;
use crate::support::*;

const TABLE: &str = "pg_tblspc/7/PG_18/1/10";

/// Moves `name` out of `backup`, leaves a link, and gives the new place.
pub fn move_out(backup: &Path, name: &str) -> PathBuf {
    let location = backup.with_extension(name.replace('/', "-"));
    fs::rename(backup.join(name), &location).unwrap();
    symlink(&location, backup.join(name)).unwrap();
    location
}

/// A chain as unpacked from tar backups, and where the newest has its tablespace.
fn chain(scratch: &Scratch) -> (Vec<PathBuf>, PathBuf, Contents) {
    let full = Draft::full().file(TABLE, noise(1, 3 * BLOCK));
    let next = full.next().changes(TABLE, &[1], 3);
    let expected = expected(&[full.clone(), next.clone()]);
    let backups = write_chain(&[full, next.file("tablespace_map", "7 /source\n")], scratch.path());
    move_out(&backups[0], "pg_tblspc/7");
    let location = move_out(&backups[1], "pg_tblspc/7");
    (backups, location, expected)
}

#[test]
fn the_output_has_mapped_links_and_no_map() {
    let scratch = Scratch::new();
    let ((backups, old, expected), new) = (chain(&scratch), scratch.join("space"));
    let run = combine(&backups, &scratch.join("out"))
        .map_tablespace(TablespaceMapping::new("/source", scratch.join("unused")).unwrap())
        .map_tablespace(TablespaceMapping::new(old, &new).unwrap());
    assert!(warnings_of(run).contains("\"/source\", so its mapping is not used"));
    assert_eq!(fs::read_link(scratch.join("out/pg_tblspc/7")).unwrap(), new);
    assert_output(&scratch.join("out"), &expected, Crc32c, "mapped");
}

#[test]
fn a_tablespace_with_no_place_of_its_own_is_refused() {
    let scratch = Scratch::new();
    let ((backups, old, _), out) = (chain(&scratch), scratch.join("out"));
    let mapped_to = |new: &Path| {
        let mapping = TablespaceMapping::new(&old, new).unwrap();
        combine(&backups, &out).map_tablespace(mapping).run().unwrap_err()
    };
    let unmapped = || combine(&backups, &out).run().unwrap_err();
    assert!(matches!(cause(&unmapped()), CombineError::UnmappedTablespace { .. }));
    for input in [old.clone(), scratch.join("b0.pg_tblspc-7/new")] {
        assert!(matches!(cause(&mapped_to(&input)), CombineError::OutputInsideInput { .. }));
    }
    let occupied = scratch.server_dir("occupied");
    fs::write(occupied.join("file"), "").unwrap();
    assert!(matches!(mapped_to(&out).downcast_ref(), Some(TargetError::SharedDestination { .. })));
    assert!(matches!(mapped_to(&occupied).downcast_ref(), Some(TargetError::NotEmpty { .. })));

    // A failure after the tablespace was begun takes that away too.
    fs::write(old.join("PG_18/1/INCREMENTAL.10"), [0; 2 * BLOCK]).unwrap();
    assert!(matches!(cause(&mapped_to(&scratch.join("space"))), CombineError::Invalid { .. }));
    assert!(!scratch.join("space").exists());

    let link = backups[1].join("pg_tblspc/7");
    fs::remove_file(&link).unwrap();
    assert!(matches!(cause(&unmapped()), CombineError::UnlinkedTablespace { .. }));
    symlink("../../b1.pg_tblspc-7", &link).unwrap();
    assert!(matches!(cause(&unmapped()), CombineError::RelativeTablespace { .. }));
    assert!(!out.exists());
}

#[test]
fn no_output_lies_in_another_or_in_any_backup() {
    let scratch = Scratch::new();
    let (out, other) = (scratch.join("out"), scratch.join("other"));
    let (plain, old, _) = chain(&scratch);
    let packed = pack_all(&plain, None);
    Draft::full().write(&other);
    let assert_misplaced = |run: Combine| {
        let error = run.run().unwrap_err();
        use TargetError::{InsideBackup, NestedDestination};
        let cause = error.downcast_ref();
        assert!(matches!(cause, Some(NestedDestination { .. } | InsideBackup { .. })), "{error}");
        assert!(!out.exists() && !other.join("inside").exists(), "{error}");
    };
    let home = Scratch::new();
    let (rolled, _) = with_tablespaces(home.path());
    for dry_run in [false, true] {
        for (backups, old) in [(&plain, &*old), (&packed, Path::new("/source"))] {
            for (out, new) in [
                (out.clone(), out.join("inside")),
                (out.join("inside"), out.clone()),
                (out.clone(), other.join("inside")),
                (other.join("inside"), out.clone()),
            ] {
                let mapping = TablespaceMapping::new(old, new).unwrap();
                assert_misplaced(combine(backups, &out).map_tablespace(mapping).dry_run(dry_run));
            }
        }
        for new in [home.join("copy/inside"), other.join("inside")] {
            assert_misplaced(with_mappings(in_place(&rolled), home.path(), &new).dry_run(dry_run));
        }
    }
}

#[test]
fn linked_wal_is_brought_in_and_other_links_are_skipped() {
    let (scratch, drafts) = (Scratch::new(), [Draft::full().file("pg_wal/0001", noise(1, 999))]);
    let (backups, out) = (write_chain(&drafts, scratch.path()), scratch.join("out"));
    let wal = move_out(&backups[0], "pg_wal");
    symlink(&wal, backups[0].join("log")).unwrap();
    assert!(warnings_of(combine(&backups, &out)).contains("skipping the symbolic link"));
    assert!(!out.join("pg_wal").is_symlink());
    assert_output(&out, &expected(&drafts), Crc32c, "linked WAL");

    fs::remove_dir_all(wal).unwrap();
    let error = combine(&backups, &scratch.join("other")).run().unwrap_err();
    assert!(error.to_string().contains("b0/pg_wal"), "{error}");
}
