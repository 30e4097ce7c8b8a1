//! The output's manifest.

use std::fs;

use pgbase_core::ManifestOptions;
use pgbase_format::manifest::ChecksumAlgorithm::{self, Crc32c, Sha224, Sha256, Sha384, Sha512};
use pgbase_restore::CombineError;
use pgbase_testkit::Scratch;

use crate::support::*;

const NONE: ChecksumAlgorithm = ChecksumAlgorithm::None;

#[test]
fn any_algorithms_in_give_any_algorithm_out() {
    in_each_place(|place, methods| {
        for inputs in
            [[Crc32c; 3], [Sha256; 3], [NONE; 3], [Crc32c, Sha512, NONE], [Sha224, Crc32c, Sha384]]
        {
            let drafts = sample().into_iter().zip(inputs);
            let drafts: Vec<_> = drafts.map(|(it, algorithm)| Draft { algorithm, ..it }).collect();
            let (backups, out) = (write_chain(&drafts, place), place.join("out"));
            for output in [NONE, Crc32c, Sha224, Sha256, Sha384, Sha512] {
                for &method in methods {
                    combine(&backups, &out)
                        .method(method)
                        .manifest(Some(ManifestOptions::new(output)))
                        .run()
                        .unwrap();
                    let case = format!("{inputs:?} to {output} by {method:?}");
                    assert_output(&out, &expected(&drafts), output, &case);
                    fs::remove_dir_all(&out).unwrap();
                }
            }
        }
    });
}

#[test]
fn files_that_change_after_a_backup_get_fresh_checksums() {
    in_each_place(|place, methods| {
        let draft = Draft::full().file("postgresql.auto.conf", "a = 1\n");
        let backups = write_chain(&[draft.clone().file("pg_wal/archive_status/1.done", "")], place);
        let edited = draft.file("postgresql.auto.conf", "b = 2\n").file("standby.signal", "");
        edited
            .files
            .iter()
            .for_each(|(name, bytes)| fs::write(backups[0].join(name), bytes).unwrap());
        fs::remove_file(backups[0].join("pg_wal/archive_status/1.done")).unwrap();
        for &method in methods {
            let out = place.join(format!("{method:?}"));
            let warnings = warnings_of(combine(&backups, &out).method(method));
            assert!(warnings.lines().all(|line| line.contains("has no WAL")), "{warnings}");
            assert_output(&out, &expected(std::slice::from_ref(&edited)), Crc32c, "edited");
        }
    });
}

#[test]
fn backups_without_manifests() {
    let scratch = Scratch::new();
    let backups = write_chain(&sample(), scratch.path());
    fs::remove_file(backups[0].join("backup_manifest")).unwrap();
    let warnings = warnings_of(combine(&backups, &scratch.join("out")));
    assert!(warnings.contains("b0\" has no manifest"), "{warnings}");
    assert_output(&scratch.join("out"), &expected(&sample()), Crc32c, "no first manifest");

    fs::remove_file(backups[2].join("backup_manifest")).unwrap();
    let error = combine(&backups, &scratch.join("bare")).run().unwrap_err();
    assert!(
        matches!(cause(&error), CombineError::NoManifest { backup , .. } if *backup == backups[2])
    );
    combine(&backups, &scratch.join("bare")).manifest(None).run().unwrap();
    assert!(read_tree(&scratch.join("bare")) == expected(&sample()));
}

#[test]
fn paths_are_encoded_when_that_is_forced() {
    let scratch = Scratch::new();
    let (backups, out) = (write_chain(&sample(), scratch.path()), scratch.join("out"));
    let options = ManifestOptions::default().with_force_encode(true);
    combine(&backups, &out).manifest(Some(options)).run().unwrap();
    let manifest = fs::read_to_string(out.join("backup_manifest")).unwrap();
    assert!(manifest.contains("\"Encoded-Path\"") && !manifest.contains("\"Path\""));
}
