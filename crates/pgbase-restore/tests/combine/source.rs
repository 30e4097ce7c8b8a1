//! A chain as a `Source`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use astreamer::{Collect, SinkWriter};
use pgbase_core::{
    Backup, BlackholeTarget, CancelToken, DirectoryStore, DirectoryTarget, DiskOptions, ErrorKind,
    Result, TarTarget,
};
use pgbase_format::manifest::ChecksumAlgorithm::{self, Crc32c, Sha256};
use pgbase_restore::{ChainSource, CombineError, StoredBackup};
use pgbase_testkit::{Scratch, noise};

use crate::model::random_chain;
use crate::packing::*;
use crate::support::*;

pub fn unsynced() -> DiskOptions {
    DiskOptions::new().skip_sync(true)
}

pub fn restore(source: ChainSource, out: &Path) -> Result<()> {
    Backup::new(source, DirectoryTarget::new(out).disk(unsynced())).run().map(drop)
}

pub fn read_file(source: &ChainSource, path: &str) -> Result<Vec<u8>> {
    let (sink, collected) = Collect::new(1 << 30);
    source.read_file(path, SinkWriter::new(Box::new(sink)), &CancelToken::new())?;
    Ok(collected.take())
}

#[test]
fn random_chains_of_any_layout_match_the_model_through_any_target() {
    for seed in 0..16 {
        let (scratch, mut dice) = (Scratch::new(), Dice(seed));
        let mut drafts = random_chain(seed);
        drafts.truncate(drafts.len().min(1 + seed as usize));
        for draft in &mut drafts {
            draft.algorithm = [Crc32c, Crc32c, Sha256, ChecksumAlgorithm::None][dice.below(4)];
        }
        let (mut backups, expected) = (write_chain(&drafts, scratch.path()), expected(&drafts));
        for backup in &mut backups {
            if dice.below(3) > 0 || seed == 0 {
                *backup = pack(backup, CODECS[dice.below(3)]);
            }
        }
        let (case, out, tar) = (format!("seed {seed}"), scratch.join("out"), scratch.join("tar"));
        let source = || ChainSource::new(&backups);
        if seed % 2 == 0 {
            restore(source(), &out).unwrap();
        } else {
            let target = TarTarget::new(DirectoryStore::new(&tar).disk(unsynced()));
            Backup::new(source(), target).run().unwrap();
            combine(&[tar], &out).run().unwrap();
        }
        assert_output(&out, &expected, Crc32c, &case);
        for (path, bytes) in expected.iter().skip(seed as usize % 3).step_by(3) {
            assert!(read_file(&source(), path).unwrap() == *bytes, "{case}: {path}");
        }
        assert_eq!(read_file(&source(), "base/1/404").unwrap_err().kind(), ErrorKind::NotFound);
    }
}

fn with_table() -> Vec<Draft> {
    let full = Draft::full().file("base/1/10", noise(1, 80 * BLOCK)).file("notes", "old");
    let next = full.next().changes("base/1/10", &[3, 40], 80).file("notes", "new");
    vec![full, next]
}

#[test]
fn a_full_backup_is_read_once_in_pieces_of_any_size() {
    let (scratch, drafts) = (Scratch::new(), with_table());
    let packed = pack_all(&write_chain(&drafts, scratch.path()), None);
    for piece in [1000, BLOCK, 1 << 20] {
        let (opened, out) = (Arc::new(Mutex::new(Vec::new())), scratch.join(piece.to_string()));
        let full = Watched { directory: packed[0].clone(), opened: Arc::clone(&opened), piece };
        restore(ChainSource::new([StoredBackup::in_store(full), (&packed[1]).into()]), &out)
            .unwrap();
        assert_output(&out, &expected(&drafts), Crc32c, "in pieces");
        let reads = opened.lock().unwrap().iter().filter(|it| it.ends_with("base.tar")).count();
        assert_eq!(reads, 1);
    }
}

#[test]
fn damage_and_misfits_are_refused_and_leave_nothing() {
    type Harm = fn(&[PathBuf]);
    fn flip(file: PathBuf) {
        let mut bytes = fs::read(&file).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(file, bytes).unwrap();
    }
    let harms: [(Harm, &str, usize); 6] = [
        (|chain| flip(chain[0].join("base/1/10")), "damaged", 2),
        (|chain| flip(chain[0].join("base/1/10")), "damaged", 1),
        (|chain| flip(chain[1].join("base/1/INCREMENTAL.10")), "damaged", 2),
        (|chain| fs::remove_file(chain[0].join("base/1/10")).unwrap(), "missing", 2),
        (|chain| fs::remove_file(chain[0].join("notes")).unwrap(), "missing", 1),
        (|chain| fs::remove_file(chain[1].join("notes")).unwrap(), "missing", 2),
    ];
    for (harm, word, length) in harms {
        let scratch = Scratch::new();
        let (plain, out) = (write_chain(&with_table(), scratch.path()), scratch.join("out"));
        harm(&plain);
        for chain in [plain.clone(), pack_all(&plain, None)] {
            let error = restore(ChainSource::new(&chain[..length]), &out).unwrap_err();
            assert!(error.to_string().contains(word) && !out.exists(), "{error}");
        }
    }

    let (scratch, drafts) = (Scratch::new(), with_table());
    let gapped = [drafts[0].clone(), drafts[1].next().changes("base/1/10", &[], 80)];
    let chain = pack_all(&write_chain(&gapped, scratch.path()), None);
    let error = restore(ChainSource::new(&chain), &scratch.join("out")).unwrap_err();
    assert!(matches!(cause(&error), CombineError::Gap { .. }), "{error}");
    let error = restore(ChainSource::new(&chain[1..]), &scratch.join("out")).unwrap_err();
    assert!(matches!(cause(&error), CombineError::FirstIsIncremental { .. }), "{error}");
}

#[test]
fn page_checksums_stand_in_for_a_manifest_without_any_in_every_layout() {
    let (scratch, mut pages) = (Scratch::new(), noise(1, 3 * BLOCK));
    for (block, page) in pages.chunks_mut(BLOCK).enumerate() {
        page[..8].fill(0);
        let checksum = pgbase_format::Page::new(page).unwrap().checksum(block as u32);
        page[8..10].copy_from_slice(&checksum.to_ne_bytes());
    }
    for (is_damaged, page_checksums) in [(false, 1), (true, 1), (true, 0)] {
        let mut pages = pages.clone();
        pages[2 * BLOCK + 99] ^= u8::from(is_damaged);
        let full = Draft { algorithm: ChecksumAlgorithm::None, page_checksums, ..Draft::full() };
        let next = Draft { page_checksums: 1, ..full.next() }.changes("base/1/10", &[], 3);
        let plain = write_chain(&[full.file("base/1/10", pages), next], scratch.path());
        let packed = [pack(&plain[0], None), pack(&plain[1], None)];
        for chain in [&plain[..], &plain[..1], &packed[..], &packed[..1]] {
            let outcome = Backup::new(ChainSource::new(chain), BlackholeTarget).run();
            assert_eq!(outcome.is_err(), is_damaged && page_checksums == 1, "{chain:?}");
            if let Err(error) = outcome {
                assert!(matches!(cause(&error), CombineError::Page { block: 2, .. }), "{error}");
            }
        }
    }
}
