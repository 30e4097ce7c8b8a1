//! Random chains against the model.

use std::fs;

use pgbase_format::manifest::ChecksumAlgorithm::Crc32c;
use pgbase_testkit::noise;

use crate::support::*;

pub fn random_chain(seed: u64) -> Vec<Draft> {
    let mut dice = Dice(seed);
    // Blocks of 1 KiB are smaller than any file system's clone unit.
    let block_size = [1024, 8192][seed as usize % 2];
    let mut drafts: Vec<Draft> = Vec::new();
    for _ in 0..1 + seed % 5 {
        let previous = expected(&drafts);
        let mut draft = drafts.last().map_or(Draft { block_size, ..Draft::full() }, Draft::next);
        for (number, directory) in
            (0..12).zip(["base/5", "global", "pg_tblspc/7/PG_18/5"].iter().cycle())
        {
            let path = format!("{directory}/{number}");
            // The first file takes the route of large files.
            let most = if number == 0 { (3 << 20) / block_size as usize } else { 24 };
            draft = match dice.below(10) {
                0 => draft,
                2.. if previous.contains_key(&path) => {
                    let (density, end) = (dice.below(5), dice.below(most) as u32);
                    let blocks: Vec<_> = (0..end).filter(|_| dice.below(4) < density).collect();
                    let length = previous[&path].len() / block_size as usize;
                    let truncation = [length, dice.below(most)][dice.below(2)];
                    draft.changes(&path, &blocks, truncation as u32)
                }
                _ => {
                    let ragged = [0, 0, 0, 100][dice.below(4)];
                    let size = dice.below(most) * block_size as usize + ragged;
                    draft.file(&path, noise(dice.0, size))
                }
            };
        }
        drafts.push(draft);
    }
    drafts
}

#[test]
pub fn random_chains_match_the_model_by_every_method() {
    let seeds = std::env::var("PGBASE_COMBINE_SEEDS").map_or(10, |text| text.parse().unwrap());
    in_each_place(|place, methods| {
        for seed in 0..seeds {
            let (drafts, home) = (random_chain(seed), place.join("chain"));
            let (backups, expected) = (write_chain(&drafts, &home), expected(&drafts));
            let before = fingerprint(&backups);
            for &method in methods {
                let (output, case) =
                    (home.join(format!("{method:?}")), format!("{seed} {method:?}"));
                let report = combine(&backups, &output).method(method).run().unwrap();
                assert_output(&output, &expected, Crc32c, &case);
                let size = expected.values().map(|bytes| bytes.len() as u64).sum();
                assert_eq!((report.bytes().total(), report.files()), (size, expected.len() as u64));
            }
            assert!(fingerprint(&backups) == before, "seed {seed} changed an input");
            fs::remove_dir_all(home).unwrap();
        }
    });
}

#[test]
fn a_cut_in_the_middle_of_the_chain_hides_older_blocks() {
    let full = Draft::full().file("base/1/10", noise(1, 4 * BLOCK));
    let cut = full.next().changes("base/1/10", &[], 1);
    let regrown = cut.next().changes("base/1/10", &[], 4);
    in_each_place(|place, _| {
        let backups = write_chain(&[full.clone(), cut.clone(), regrown.clone()], place);
        combine(&backups, &place.join("out")).run().unwrap();
        let wanted = [&noise(1, 4 * BLOCK)[..BLOCK], &[0; 3 * BLOCK]].concat();
        assert!(fs::read(place.join("out/base/1/10")).unwrap() == wanted);
    });
}

#[test]
fn an_output_stands_in_for_its_chain() {
    in_each_place(|place, _| {
        let backups = write_chain(&sample(), place);
        combine(&backups[..2], &place.join("half")).run().unwrap();
        combine(&[place.join("half"), backups[2].clone()], &place.join("out")).run().unwrap();
        assert_output(&place.join("out"), &expected(&sample()), Crc32c, "in two steps");
    });
}

#[test]
fn the_prefix_means_nothing_outside_the_directories_of_relations() {
    let drafts = [Draft::full().file("INCREMENTAL.1", "a").file("log/INCREMENTAL.2", "b")];
    let scratch = pgbase_testkit::Scratch::new();
    combine(&write_chain(&drafts, scratch.path()), &scratch.join("out")).run().unwrap();
    assert_output(&scratch.join("out"), &expected(&drafts), Crc32c, "odd names");
}
