//! Root combines backups that belong to another user.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown, symlink};

use pgbase_core::{CancelToken, Error, ErrorKind};
use pgbase_format::manifest::ChecksumAlgorithm::Crc32c;
use pgbase_testkit::{Scratch, give_to_server, is_root, skip};

use crate::in_place::{in_place, with_mappings, with_tablespaces};
use crate::support::*;

#[test]
fn links_are_checked_when_a_combine_in_place_goes_on() {
    if !is_root() {
        return skip("only root can give files away");
    }
    let scratch = Scratch::new();
    let backups = write_chain(&sample(), scratch.path());
    let cancel = CancelToken::new();
    let stopped = in_place(&backups).cancel_token(&cancel).on_file(move |_| cancel.cancel());
    assert!(matches!(stopped.run(), Err(Error::Cancelled)));

    let (file, roots) = (backups[0].join("base/1/12"), scratch.join("roots"));
    fs::rename(&file, &roots).unwrap();
    symlink(&roots, &file).unwrap();
    give_to_server(&backups[0]);
    let error = in_place(&backups).run().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
    assert!(error.to_string().contains("base/1/12"), "{error}");

    fs::rename(&roots, &file).unwrap();
    in_place(&backups).run().unwrap();
    assert_output(&backups[0], &expected(&sample()), Crc32c, "finished");
}

#[test]
fn roots_backup_in_a_users_directory_is_rolled_forward() {
    if !is_root() {
        return skip("only root can give files away");
    }
    let scratch = Scratch::new();
    let (backups, expected) = with_tablespaces(scratch.path());
    lchown(&backups[0], Some(1234), Some(5678)).unwrap();
    let new = scratch.join("new/space");
    with_mappings(in_place(&backups), scratch.path(), &new).run().unwrap();
    assert_output(&backups[0], &expected, Crc32c, "two owners");
    for path in [new, backups[0].join("pg_tblspc/9"), backups[0].join("backup_label")] {
        let status = path.symlink_metadata().unwrap();
        assert_eq!((status.uid(), status.gid()), (1234, 5678), "{path:?}");
    }
}

#[test]
fn a_directory_that_a_stopped_run_left_roots_goes_to_the_owner() {
    if !is_root() {
        return skip("only root can give files away");
    }
    let scratch = Scratch::new();
    let full = Draft::full();
    let next = full.next().file("base/2/10", "new");
    let backups = write_chain(&[full, next], scratch.path());
    lchown(&backups[0], Some(1234), Some(5678)).unwrap();
    let left = backups[0].join("base/2");
    fs::create_dir_all(&left).unwrap();
    in_place(&backups).run().unwrap();
    assert_eq!(left.metadata().unwrap().uid(), 1234);
}
