//! Chains with tar backups.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use astreamer::{Codec, Member};
use pgbase_core::{
    Archive, CancelToken, DiskOptions, Error, ManifestOptions, TablespaceMapping, TargetError,
};
use pgbase_format::manifest::ChecksumAlgorithm::{self, Crc32c, Sha256};
use pgbase_restore::{Combine, CombineError, CopyMethod, StoredBackup};
use pgbase_testkit::{Scratch, noise};

use crate::damage::places;
use crate::model::random_chain;
use crate::packing::*;
use crate::support::*;

type Members = Vec<(Member, Vec<u8>)>;

const TABLE: &str = "pg_tblspc/7/PG_18/1/10";

#[track_caller]
fn refusal(backups: &[PathBuf], out: &Path) -> Error {
    let error = combine(backups, out).run().unwrap_err();
    assert!(!out.exists(), "something is left after: {error}");
    error
}

#[test]
fn random_mixed_chains_match_the_model() {
    let seeds = std::env::var("PGBASE_COMBINE_SEEDS").map_or(10, |text| text.parse().unwrap());
    for seed in 0..seeds {
        let (scratch, mut dice) = (Scratch::new(), Dice(seed));
        let algorithms = [Crc32c, Crc32c, Crc32c, Sha256, ChecksumAlgorithm::None];
        let mut drafts = random_chain(seed);
        drafts.iter_mut().for_each(|draft| draft.algorithm = algorithms[dice.below(5)]);
        let (mut backups, expected) = (write_chain(&drafts, scratch.path()), expected(&drafts));
        let surely = dice.below(backups.len());
        for (index, backup) in backups.iter_mut().enumerate() {
            if index == surely || dice.below(3) > 0 {
                *backup = pack(backup, CODECS[dice.below(3)]);
            }
        }
        let (out, algorithm) = (scratch.join("out"), algorithms[seed as usize * 3 / 2 % 5]);
        let run = || combine(&backups, &out).manifest(Some(ManifestOptions::new(algorithm)));
        let forecast = run().dry_run(true).run().unwrap();
        assert!(!out.exists());
        let report = run().run().unwrap();
        assert_output(&out, &expected, algorithm, &format!("seed {seed}"));
        let size = expected.values().map(|bytes| bytes.len() as u64).sum();
        for report in [forecast, report] {
            assert_eq!((report.bytes().copied(), report.files()), (size, expected.len() as u64));
        }
    }
}

/// A chain with a tablespace at `/source` and WAL, and what it combines to.
fn with_tablespace(scratch: &Scratch) -> (Vec<PathBuf>, Contents) {
    let mut drafts = sample();
    drafts[0] = drafts[0].clone().file(TABLE, noise(1, 80 * BLOCK)).file("pg_wal/01", "old");
    drafts[1] = drafts[1].clone().changes(TABLE, &[1], 80);
    drafts[2] = drafts[2].clone().changes(TABLE, &[2], 80).file("pg_wal/archive_status/02", "new");
    let expected = expected(&drafts);
    drafts.iter_mut().for_each(|it| *it = it.clone().file("tablespace_map", "7 /source\n"));
    (write_chain(&drafts, scratch.path()), expected)
}

#[test]
fn each_object_of_a_store_is_applied_in_one_pass_however_it_is_split() {
    let scratch = Scratch::new();
    let (backups, expected) = with_tablespace(&scratch);
    for (codec, piece) in CODECS.into_iter().zip([4099, 1, 70_001, 13]).chain([(None, 7)]) {
        let (opened, home) = (Arc::new(Mutex::new(Vec::new())), Scratch::new());
        let packed = pack_all(&backups, codec);
        let stored = packed.iter().map(|directory| {
            let store = Watched { directory: directory.clone(), opened: opened.clone(), piece };
            StoredBackup::in_store(store)
        });
        Combine::new(stored, home.join("out"))
            .disk(DiskOptions::new().buffers(4, 256 << 10))
            .map_tablespace(TablespaceMapping::new("/source", home.join("space")).unwrap())
            .run()
            .unwrap();
        assert_output(&home.join("out"), &expected, Crc32c, &format!("{codec:?}"));
        assert_eq!(fs::read_link(home.join("out/pg_tblspc/7")).unwrap(), home.join("space"));

        let mut wanted = vec![packed[2].join(Archive::Wal.file_name(codec))];
        // The smallest incremental backup is first searched for its control file.
        wanted.push(packed[2].join(Archive::Base.file_name(codec)));
        for backup in &packed {
            let archives = [Archive::Base, Archive::Tablespace(7)].map(|it| it.file_name(codec));
            wanted.extend(archives.map(|name| backup.join(name)));
            wanted.push(backup.join("backup_manifest"));
        }
        wanted.sort();
        opened.lock().unwrap().sort();
        assert_eq!(*opened.lock().unwrap(), wanted);
    }
}

#[test]
fn a_tablespace_needs_an_empty_place_and_its_archive() {
    let scratch = Scratch::new();
    let (backups, out) = (pack_all(&with_tablespace(&scratch).0, None), scratch.join("out"));
    let mapped_to = |new: &Path, dry_run| {
        let mapping = TablespaceMapping::new("/source", new).unwrap();
        let run = combine(&backups, &out).map_tablespace(mapping).dry_run(dry_run);
        let error = run.run().unwrap_err();
        assert!(!out.exists() && !scratch.join("space").exists(), "{error}");
        error
    };
    assert!(matches!(cause(&refusal(&backups, &out)), CombineError::UnmappedTablespace { .. }));
    for dry_run in [false, true] {
        let error = mapped_to(&scratch.join("b0"), dry_run);
        assert!(matches!(error.downcast_ref(), Some(TargetError::NotEmpty { .. })), "{error}");
        let error = mapped_to(&backups[0].join("inside"), dry_run);
        assert!(matches!(cause(&error), CombineError::OutputInsideInput { .. }));
    }
    fs::remove_file(backups[0].join("7.tar")).unwrap();
    let error = mapped_to(&scratch.join("space"), false);
    assert!(matches!(cause(&error), CombineError::Missing { path , .. } if path.ends_with(TABLE)));
    fs::remove_file(backups[2].join("7.tar")).unwrap();
    assert!(mapped_to(&scratch.join("space"), false).to_string().contains("no archive for"));
}

#[test]
fn a_backslash_in_the_map_is_read_as_its_server_meant_it() {
    for (major, map) in [("13\n", "7 /a\\b\n"), ("14\n", "7 /a\\\\b\n")] {
        let (scratch, draft) =
            (Scratch::new(), Draft::full().file(TABLE, "x").file("PG_VERSION", major));
        let backups = write_chain(&[draft.file("tablespace_map", map)], scratch.path());
        let mapping = TablespaceMapping::new("/a\\b", scratch.join("space")).unwrap();
        let run = combine(&pack_all(&backups, None), &scratch.join("out"));
        run.map_tablespace(mapping).run().unwrap();
        assert!(scratch.join("space/PG_18/1/10").exists());
    }
}

/// Every input is read whole, so damage is refused at once or is in nothing that is needed.
#[test]
fn one_damaged_byte_of_a_file_never_reaches_the_output() {
    for (input, output, stride) in [(Crc32c, Crc32c, 1), (Sha256, Sha256, 4), (Sha256, Crc32c, 4)] {
        let drafts: Vec<_> =
            sample().into_iter().map(|it| Draft { algorithm: input, ..it }).collect();
        let (scratch, expected) = (Scratch::new(), expected(&drafts));
        let (plain, out) = (write_chain(&drafts, scratch.path()), scratch.join("out"));
        let backups = pack_all(&plain, None);
        for backup in &plain {
            for (name, sound) in read_tree(backup) {
                for offset in places(&name, sound.len()).into_iter().step_by(stride) {
                    let mut damaged = sound.clone();
                    damaged[offset] ^= 1;
                    fs::write(backup.join(&name), damaged).unwrap();
                    let packed = pack(backup, None);
                    let run = combine(&backups, &out).manifest(Some(ManifestOptions::new(output)));
                    let is_needed = backup == &plain[2]
                        || !["PG_VERSION", "base/1/dropped"].contains(&&*name)
                            && (backup, &*name) != (&plain[0], "base/1/13");
                    let message = if is_needed {
                        run.run().expect_err(&format!("byte {offset} of {name}")).to_string()
                    } else {
                        let warnings = warnings_of(run);
                        assert_output(&out, &expected, output, &name);
                        fs::remove_dir_all(&out).unwrap();
                        warnings
                    };
                    let names_it = message.contains(packed.to_str().unwrap());
                    assert!(names_it && message.contains(&name), "{name}, {offset}: {message}");
                    assert!(!out.exists());
                }
                fs::write(backup.join(&name), sound).unwrap();
            }
            pack(backup, None);
        }
    }
}

#[test]
fn a_damaged_or_cut_archive_is_named_or_harmless() {
    let (scratch, expected) = (Scratch::new(), expected(&sample()));
    let (plain, out) = (write_chain(&sample(), scratch.path()), scratch.join("out"));
    let mut dice = Dice(1);
    for codec in CODECS {
        let backups = pack_all(&plain, codec);
        for backup in &backups {
            let file = backup.join(Archive::Base.file_name(codec));
            let sound = fs::read(&file).unwrap();
            let named = |error: Error| {
                assert!(error.to_string().contains(backup.to_str().unwrap()), "{error}");
                assert!(!out.exists());
            };
            let random: Vec<_> = (0..4).map(|_| dice.below(sound.len())).collect();
            for offset in [0, 130, sound.len() - 1].into_iter().chain(random) {
                let mut damaged = sound.clone();
                damaged[offset] ^= 4;
                fs::write(&file, damaged).unwrap();
                match combine(&backups, &out).run() {
                    Err(error) => named(error),
                    Ok(_) => {
                        assert_output(&out, &expected, Crc32c, &format!("{file:?}, {offset}"));
                        fs::remove_dir_all(&out).unwrap();
                    }
                }
            }
            for length in [0, sound.len() / 2, sound.len() - 600] {
                fs::write(&file, &sound[..length]).unwrap();
                named(refusal(&backups, &out));
            }
            fs::write(file, sound).unwrap();
        }
    }
}

#[test]
fn a_chain_that_does_not_fit_is_refused_before_any_older_archive_is_read() {
    let (scratch, full) = (Scratch::new(), Draft::full().file("base/1/10", noise(1, BLOCK)));
    let stranger = Draft { system_identifier: 9, ..full.next() };
    let orphan = full.next().changes("base/1/99", &[0], 1);
    // It changes a file that was made after the full backup.
    let after_gap = full.next().next().changes("base/1/99", &[0], 1);
    let drafts = [full.clone(), full.next(), full.next().next(), stranger, orphan, after_gap];
    let packed = pack_all(&write_chain(&drafts, scratch.path()), None);
    let refused = |order: &[usize], archives_read: usize| {
        let opened = Arc::new(Mutex::new(Vec::new()));
        let stored = order.iter().map(|&index| {
            let (directory, opened) = (packed[index].clone(), opened.clone());
            StoredBackup::in_store(Watched { directory, opened, piece: usize::MAX })
        });
        let error = Combine::new(stored, scratch.join("out")).run().unwrap_err();
        assert_eq!(opened.lock().unwrap().len(), order.len() + archives_read, "{error}");
        assert!(!scratch.join("out").exists());
        error
    };
    use CombineError::*;
    assert!(matches!(cause(&refused(&[0, 3], 0)), DifferentClusters { .. }));
    assert!(matches!(cause(&refused(&[0, 2, 1], 0)), OutOfOrder { .. }));
    assert!(matches!(cause(&refused(&[0, 4], 1)), MissingBase { .. }));
    assert!(matches!(cause(&refused(&[4], 0)), FirstIsIncremental { .. }));
    assert!(matches!(cause(&refused(&[0, 2], 1)), Gap { .. }));
    assert!(matches!(cause(&refused(&[0, 5], 1)), Gap { .. }));
    assert!(matches!(cause(&refused(&[0, 1, 1], 1)), OutOfOrder { .. }));
    assert!(matches!(cause(&refused(&[0, 0], 1)), LaterIsFull { .. }));
    assert!(matches!(cause(&refused(&[1], 1)), FirstIsIncremental { .. }));
}

#[test]
fn without_manifests_labels_and_control_files_decide() {
    let (scratch, mut drafts) = (Scratch::new(), sample());
    drafts.push(Draft { system_identifier: 9, ..drafts[0].clone() });
    let backups = pack_all(&write_chain(&drafts, scratch.path()), Some(Codec::Lz4));
    backups.iter().for_each(|backup| fs::remove_file(backup.join("backup_manifest")).unwrap());
    let run = |order: &[usize]| {
        let backups: Vec<_> = order.iter().map(|&index| backups[index].clone()).collect();
        combine(&backups, &scratch.join("out")).manifest(None).run()
    };
    let error = run(&[3, 1, 2]).unwrap_err();
    assert!(matches!(cause(&error), CombineError::DifferentClusters { .. }));
    assert!(matches!(cause(&run(&[0, 2]).unwrap_err()), CombineError::Gap { .. }));
    run(&[0, 1, 2]).unwrap();
    assert!(read_tree(&scratch.join("out")) == expected(&sample()));
}

#[test]
fn an_incremental_file_must_fit_the_control_file_that_follows_it() {
    let full = Draft::full().file("base/1/10", noise(1, BLOCK));
    let other_size = Draft { block_size: 4096, ..full.next() }.changes("base/1/10", &[0], 1);
    let too_long = [0xD3AE_1F0D_u32, 0, 131_073].map(u32::to_ne_bytes).concat();
    for next in [
        Draft { block_size: 8192, ..other_size },
        full.next().file("base/1/INCREMENTAL.10", too_long),
        full.next().file("base/1/INCREMENTAL.10", ""),
    ] {
        let scratch = Scratch::new();
        let backups = pack_all(&write_chain(&[full.clone(), next], scratch.path()), None);
        let error = refusal(&backups, &scratch.join("out"));
        let is_it = |path: &Path| path.ends_with("INCREMENTAL.10");
        assert!(matches!(cause(&error), CombineError::Invalid { path, .. } if is_it(path)));
    }
}

#[test]
fn odd_members_write_nothing_outside_the_output() {
    let scratch = Scratch::new();
    let (plain, out) = (write_chain(&sample()[..1], scratch.path()), scratch.join("out"));
    let (backups, outside) = (pack_all(&plain, None), scratch.server_dir("outside"));
    let repack = |change: &dyn Fn(&mut Members)| {
        let mut members = members(&plain[0], Archive::Base);
        change(&mut members);
        write_archive(&backups[0].join("base.tar"), None, &members);
    };
    let absolute = outside.join("x");
    for (member, words) in [
        (Member::file("../outside/x", 0), "leads outside"),
        (Member::file(absolute.to_str().unwrap(), 0), "leads outside"),
        (Member::hard_link("again", "PG_VERSION"), "hard link"),
        (Member::symlink("pg_tblspc/9", outside.to_str().unwrap()), "needs a tablespace mapping"),
        (Member::file("base/1/INCREMENTAL.5", 0), "does not list"),
    ] {
        repack(&|members| members.push((member.clone(), Vec::new())));
        let message = refusal(&backups, &out).to_string();
        assert!(message.contains(words), "{message}");
    }
    repack(&|members| members.push(members[2].clone()));
    assert!(refusal(&backups, &out).to_string().contains("base/1/10"));
    for lost in ["base/1/10", "backup_label", "global/pg_control"] {
        repack(&|members| members.retain(|(member, _)| member.path() != lost.as_bytes()));
        assert!(refusal(&backups, &out).to_string().contains(lost));
    }

    repack(&|members| {
        members.push((Member::symlink("log", outside.to_str().unwrap()), Vec::new()));
        members.push((Member::file("log/x", 0), Vec::new()));
        members.insert(0, (Member::directory(".").with_mode(0o750), Vec::new()));
    });
    assert!(warnings_of(combine(&backups, &out)).contains("skipping the symbolic link"));
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
    let mode = |name| out.join(name).metadata().unwrap().mode() & 0o777;
    assert_eq!(
        ["", "base/1", "base/1/10", "backup_manifest"].map(mode),
        [0o750, 0o750, 0o600, 0o640]
    );
}

#[test]
fn what_cannot_apply_is_refused_and_a_cancelled_run_leaves_nothing() {
    let scratch = Scratch::new();
    let (mut backups, out) = (write_chain(&sample(), scratch.path()), scratch.join("out"));
    backups[1] = pack(&backups[1], Some(Codec::Zstd));
    for method in [CopyMethod::Clone, CopyMethod::CopyFileRange, CopyMethod::HardLink] {
        let error = combine(&backups, &out).method(method).run().unwrap_err();
        assert!(
            matches!(cause(&error), CombineError::NotPlain { backup, .. } if *backup == backups[1])
        );
    }

    let cancel = CancelToken::new();
    let run = combine(&backups, &out).cancel_token(&cancel).on_file(move |file| {
        if file.path() == Path::new("base/1/13") {
            cancel.cancel();
        }
    });
    assert!(matches!(run.run(), Err(Error::Cancelled)));
    assert!(!out.exists());

    fs::write(backups[1].join("base.tar"), "").unwrap();
    assert!(refusal(&backups, &out).to_string().contains("also has"));
}
