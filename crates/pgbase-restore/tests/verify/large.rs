//! Backups of made-up files, too large or too many for a real cluster in a quick test.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crc_fast::crc32_iscsi;
use pgbase_format::manifest::{Checksum, FileEntry, Writer};
use pgbase_restore::{ManifestError, Verify, VerifyError};
use pgbase_testkit::{RunCommand, Scratch, clean_command, noise};

use crate::support::findings;

fn write_manifest(directory: &Path, entries: impl IntoIterator<Item = FileEntry>) {
    let mut writer = Writer::new(Vec::new(), None);
    entries.into_iter().for_each(|entry| writer.add(&entry).unwrap());
    fs::write(directory.join("backup_manifest"), writer.finish(&[]).unwrap()).unwrap();
}

#[test]
fn a_file_that_threads_share_is_checked_in_every_part() {
    const PIECE: usize = 32 << 20;
    let (plain, tar) = (Scratch::new(), Scratch::new());
    let contents = noise(1, (1 << 20) + 1).repeat(65);
    let entries =
        [("large", &contents[..]), ("exact", &contents[..2 * PIECE])].map(|(name, bytes)| {
            fs::write(plain.join(name), bytes).unwrap();
            FileEntry::new(name, bytes.len() as u64, 0, Checksum::from_crc32c(crc32_iscsi(bytes)))
        });
    let mut pack = clean_command("tar");
    pack.current_dir(plain.path())
        .arg("-cf")
        .arg(tar.join("base.tar"))
        .args(["large", "exact"])
        .run();

    for (directory, holder, start) in [(&plain, "large", 0), (&tar, "base.tar", 512)] {
        write_manifest(directory.path(), entries.clone());
        let verify = |jobs: usize| {
            Verify::new(directory.path()).skip_wal(true).jobs(jobs.try_into().unwrap())
        };
        for jobs in [1, 5] {
            let bytes = verify(jobs).run().unwrap().checksummed_bytes();
            assert_eq!(bytes, (contents.len() + 2 * PIECE) as u64);
        }
        let file = File::options().write(true).open(directory.join(holder)).unwrap();
        for at in [0, PIECE - 1, PIECE, contents.len() - 1] {
            file.write_all_at(&[!contents[at]], (start + at) as u64).unwrap();
            assert_eq!(findings(verify(3).ignore("exact")), ["Checksum large"], "byte {at}");
            file.write_all_at(&[contents[at]], (start + at) as u64).unwrap();
        }
    }
}

#[test]
fn problems_past_the_limit_are_counted_and_handed_over_but_not_kept() {
    let (directory, count) = (Scratch::new(), VerifyError::MAX_PROBLEMS + 5);
    let entry = |number: usize| FileEntry::new(number.to_string(), 0, 0, Checksum::NONE);
    write_manifest(directory.path(), (0..count).map(entry));
    let handled = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&handled);
    let verify = Verify::new(directory.path()).skip_wal(true).on_problem(move |_| {
        counter.fetch_add(1, Relaxed);
    });
    let error = verify.run().unwrap_err();
    let unsound = error.downcast_ref::<VerifyError>().unwrap();
    assert_eq!((unsound.count(), handled.load(Relaxed)), (count as u64, count));
    assert_eq!(unsound.problems().len(), VerifyError::MAX_PROBLEMS);
}

#[test]
fn a_manifest_that_lists_a_file_twice_is_refused() {
    let directory = Scratch::new();
    write_manifest(
        directory.path(),
        ["a", "b", "a"].map(|it| FileEntry::new(it, 0, 0, Checksum::NONE)),
    );
    let error = Verify::new(directory.path()).run().unwrap_err();
    let repeated =
        matches!(error.downcast_ref(), Some(ManifestError::Duplicate { path, .. }) if path == "a");
    assert!(repeated, "{error}");
}

#[test]
fn a_manifest_cannot_lead_outside_the_backup() {
    let scratch = Scratch::new();
    let backup = scratch.server_dir("backup");
    fs::write(scratch.join("outside"), "").unwrap();
    write_manifest(&backup, [FileEntry::new("../outside", 0, 0, Checksum::NONE)]);
    assert_eq!(findings(Verify::new(&backup).skip_wal(true)), ["Missing ../outside"]);
}
