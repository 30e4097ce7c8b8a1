//! A run that fails leaves nothing, and one that succeeds survives a power cut.

use std::fs;
use std::os::unix::fs::symlink;

use pgbase_core::{CancelToken, Error, Event, Phase, TargetError};
use pgbase_format::manifest::ChecksumAlgorithm::Crc32c;
use pgbase_restore::{Combine, CombineError, CopyMethod};
use pgbase_testkit::{FileSystem, Mount, Scratch, noise};

use crate::support::*;

#[test]
fn a_full_disk_leaves_nothing() {
    let Some(mount) = Mount::new(FileSystem::Ext4, 32) else { return };
    let full = Draft::full().file("base/1/10", noise(1, 2048 * BLOCK));
    let drafts = [full.clone(), full.next().changes("base/1/10", &[5], 2048)];
    let (backups, out) = (write_chain(&drafts, mount.path()), mount.path().join("out"));
    for method in [CopyMethod::Automatic, CopyMethod::CopyFileRange] {
        let message = Combine::new(&backups, &out).method(method).run().unwrap_err().to_string();
        assert!(message.contains("No space left") && message.contains("/out/"), "{message}");
        assert!(!out.exists());
    }
}

#[test]
fn cancelling_at_any_file_or_phase_leaves_nothing() {
    let scratch = Scratch::new();
    let (backups, out) = (write_chain(&sample(), scratch.path()), scratch.join("out"));
    fs::create_dir(&out).unwrap();
    let assert_cancelled = |combine: Combine| {
        assert!(matches!(combine.run(), Err(Error::Cancelled)));
        assert_eq!(fs::read_dir(&out).unwrap().count(), 0);
    };
    for name in expected(&sample()).into_keys() {
        let cancel = CancelToken::new();
        assert_cancelled(combine(&backups, &out).cancel_token(&cancel).on_file(move |file| {
            if file.path() == &name {
                cancel.cancel();
            }
        }));
    }
    for phase in [Phase::Transfer, Phase::Commit] {
        let (cancel, root) = (CancelToken::new(), out.clone());
        assert_cancelled(combine(&backups, &out).cancel_token(&cancel).observer(move |event| {
            if matches!(event, Event::Phase(now) if now == phase) {
                assert!(!root.join("global/pg_control").exists());
                assert!(!root.join("backup_manifest").exists());
                cancel.cancel();
            }
        }));
    }
    combine(&backups, &out).run().unwrap();
}

#[test]
fn an_output_that_is_taken_or_inside_an_input_is_refused() {
    let scratch = Scratch::new();
    let backups = write_chain(&sample(), scratch.path());
    let before = fingerprint(&backups);
    symlink(&backups[1], scratch.join("link")).unwrap();
    for inside in ["b0", "b2/out", "link/base/new/out", "absent/../b0/out"] {
        let error = combine(&backups, &scratch.join(inside)).run().unwrap_err();
        assert!(matches!(cause(&error), CombineError::OutputInsideInput { .. }), "{error}");
    }
    let error = combine(&backups[..2], &backups[2]).run().unwrap_err();
    assert!(matches!(error.downcast_ref(), Some(TargetError::NotEmpty { .. })), "{error}");
    assert!(fingerprint(&backups) == before);
}

#[test]
fn success_survives_a_power_cut() {
    use CopyMethod::*;
    for (kind, options, methods) in [
        (FileSystem::Xfs, &["nouuid"][..], &[Clone, HardLink][..]),
        (FileSystem::Ext4, &[], &[ReadWrite, CopyFileRange, HardLink]),
    ] {
        for &method in methods {
            let Some(mount) = Mount::new(kind, 16) else { return };
            // The inputs are not synced, so what is shared with them is at risk too.
            let backups = write_chain(&sample(), mount.path());
            let run = Combine::new(&backups, mount.path().join("out")).method(method).run();
            assert!(run.unwrap().is_durable());
            let (after, case) = (mount.snapshot(options), format!("{kind:?} {method:?}"));
            assert_output(&after.path().join("out"), &expected(&sample()), Crc32c, &case);
        }
    }
}
