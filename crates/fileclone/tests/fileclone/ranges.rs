//! Ranges between different offsets.

use std::os::unix::fs::{FileExt, MetadataExt};

use fileclone::{Copier, Method, Tally};
use pgbase_testkit::{effort, noise};

use crate::{LINUX, Place, copiers};

const BLOCK: u64 = 4096;

#[test]
fn random_ranges_of_a_sparse_file_match_a_model() {
    let places = Place::all();
    let mut dice = noise(1, effort() << 20).into_iter().map(u64::from);
    // Mostly on a block boundary, and otherwise next to one.
    let mut offset = |blocks: u64| {
        let nudge = [0, 0, 0, 0, 1, 100, BLOCK - 1][dice.next().unwrap() as usize % 7];
        dice.next().unwrap() % blocks * BLOCK + nudge
    };
    for (from, to) in places.iter().flat_map(|from| places.iter().map(move |to| (from, to))) {
        let source = from.file("source", b"");
        for (block, blocks) in [(2, 5), (12, 1), (20, 9)] {
            source.write_all_at(&noise(block, blocks * BLOCK as usize), block * BLOCK).unwrap();
        }
        source.set_len(36 * BLOCK + 100).unwrap();
        let contents = from.read("source");
        for copier in copiers().iter().take(if from.kind == to.kind { usize::MAX } else { 1 }) {
            for _ in 0..60 * effort() {
                let mut model = noise(2, offset(48) as usize);
                let copy = to.file("copy", &model);
                let (start, at) = (offset(36), offset(40));
                let end = (start + offset(24)).min(contents.len() as u64);
                let tally = copier.copy_range(&source, start..end, &copy, at).unwrap();

                let part = &contents[start as usize..end as usize];
                if !part.is_empty() {
                    model.resize(model.len().max(at as usize + part.len()), 0);
                    model[at as usize..][..part.len()].copy_from_slice(part);
                }
                let case = (from.kind, to.kind, copier, start..end, at, tally);
                assert!(to.read("copy") == model, "{case:?}");
                assert_eq!(tally.total(), end - start, "{case:?}");
            }
        }
    }
}

#[test]
fn alignment_decides_what_is_cloned() {
    const END: u64 = 10 * BLOCK + 5;
    // The range, its place, the destination's length, and the part that can be cloned.
    let cases = [
        (BLOCK..3 * BLOCK, 5 * BLOCK, END, BLOCK..3 * BLOCK),
        (100..3 * BLOCK + 7, BLOCK + 100, END, BLOCK..3 * BLOCK),
        (100..3 * BLOCK, 101, END, 100..100),
        (BLOCK..BLOCK + 100, 0, END, BLOCK..BLOCK),
        (BLOCK..BLOCK, 0, 0, BLOCK..BLOCK),
        (8 * BLOCK..END, 0, 0, 8 * BLOCK..END),
        (8 * BLOCK..END, 0, END, 8 * BLOCK..10 * BLOCK),
    ];
    for place in Place::all() {
        let contents = noise(3, END as usize);
        let source = place.file("source", &contents);
        for (range, at, length, aligned) in cases.clone() {
            let expected = if place.clones() { aligned } else { range.start..range.start };
            let mut model = vec![1; length as usize];
            let copy = place.file("copy", &model);
            let cloned = Copier::automatic().try_clone_range(&source, range.clone(), &copy, at);
            assert_eq!(cloned.unwrap(), expected, "{:?}", place.kind);
            let part = &contents[expected.start as usize..expected.end as usize];
            let start = (at + expected.start - range.start) as usize;
            model.resize(model.len().max(start + part.len()), 0);
            model[start..][..part.len()].copy_from_slice(part);
            assert!(place.read("copy") == model, "{range:?}");

            let tally = Copier::automatic().copy_range(&source, range.clone(), &copy, at).unwrap();
            assert_eq!(tally.bytes(Method::Clone), part.len() as u64);
            let strict = Copier::only(Method::Clone).copy_range(&source, range.clone(), &copy, at);
            assert_eq!(strict.is_ok(), expected == range, "{range:?}: {strict:?}");
        }
    }
}

#[test]
fn a_hole_replaces_old_data_and_frees_it() {
    for place in Place::all() {
        let source = place.file("source", b"");
        source.set_len(4 << 20).unwrap();
        for copier in copiers() {
            let copy = place.file("copy", &vec![9; 2 << 20]);
            copier.copy_range(&source, 0..4 << 20, &copy, 0).unwrap();
            copy.sync_all().unwrap();
            assert!(place.read("copy") == vec![0; 4 << 20]);
            assert!(
                !LINUX || copy.metadata().unwrap().blocks() < 128,
                "{:?} {copier:?}",
                place.kind
            );
        }
    }
}

#[test]
fn threads_share_a_copier_and_a_file() {
    const PART: u64 = 4 * BLOCK;
    for place in Place::all() {
        let source = place.file("source", b"");
        for part in 0..64 {
            source.write_all_at(&noise(part, BLOCK as usize), part * PART).unwrap();
        }
        source.set_len(64 * PART).unwrap();
        for copier in copiers() {
            let copy = place.file("copy", b"");
            let copy_part = |part: u64| {
                let start = part * PART;
                copier.copy_range(&source, start..start + PART, &copy, start).unwrap()
            };
            let tally: Tally = std::thread::scope(|scope| {
                let share = |first| (first..64).step_by(4).map(copy_part).sum::<Tally>();
                let threads = [0, 1, 2, 3].map(|first| scope.spawn(move || share(first)));
                threads.into_iter().map(|thread| thread.join().unwrap()).sum()
            });
            assert_eq!(tally.total(), 64 * PART);
            assert!(place.read("copy") == place.read("source"), "{:?} {copier:?}", place.kind);
        }
    }
}
