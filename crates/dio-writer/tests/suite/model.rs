//! Seeded sequences of calls, checked against a `Vec` for each file.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;

use dio_writer::{Builder, Ring};

use crate::common::*;

const LENGTHS: &[usize] = &[0, 1, 511, 4095, 4096, 4097, 8192, 65_536, 100_001, 512 * KIB];

#[test]
fn any_sequence_of_calls() {
    let seeds = 12 * pgbase_testkit::effort() as u64;
    each_engine(|builder, dir| (0..seeds).for_each(|seed| run(builder.clone(), dir, seed)));
}

pub fn run(builder: Builder, dir: &Path, seed: u64) {
    println!("seed: {seed}");
    let mut random = Random(seed);
    let ring = builder
        .buffers(random.pick(&[1, 2, 5, 32, 200]), random.pick(&[1, 20_000, 256 * KIB, MIB]))
        .preallocation_step(random.pick(&[1, 300_000, 128 << 20]))
        .sync_on_close(random.pick(&[false, true]))
        .build()
        .unwrap();
    let dir = tempfile::tempdir_in(dir).unwrap();
    let source = data(seed, MIB);
    in_order(&ring, dir.path(), &mut random, &source);
    by_position(&ring, &dir.path().join("patched"), &mut random, &source);
}

fn piece<'a>(random: &mut Random, source: &'a [u8]) -> &'a [u8] {
    // A length at an edge, or any length at all, short ones as often as long ones.
    let most = 2 << random.below(19);
    let lengths = [random.pick(LENGTHS), random.below(most)];
    &source[random.below(512 * KIB)..][..random.pick(&lengths)]
}

fn in_order(ring: &Ring, dir: &Path, random: &mut Random, source: &[u8]) {
    let sizes = [None, Some(9000), Some(MIB as u64 + 1), Some(4 << 20)];
    let mut files = Vec::new();
    for (n, size) in sizes.into_iter().enumerate() {
        let path = dir.join(n.to_string());
        files.push((ring.create(&path, size).unwrap(), path, size, Vec::new()));
    }
    for _ in 0..100 {
        let (writer, path, size, model) = &mut files[random.below(sizes.len())];
        let bytes = piece(random, source);
        match random.below(12) {
            action @ (0 | 1) => {
                if action == 0 {
                    writer.sync().unwrap()
                } else {
                    writer.flush().unwrap()
                }
                let length = fs::metadata(&path).unwrap().len();
                assert!(length <= size.unwrap_or(0).max(model.len() as u64));
                let mut padded = model.clone();
                padded.resize(model.len().max(length as usize), 0);
                assert_holds(path, &padded);
            }
            2..=4 => {
                let count = writer.fill(|buffer| { bytes }.read(buffer)).unwrap();
                assert_eq!(count == 0, bytes.is_empty());
                model.extend_from_slice(&bytes[..count]);
            }
            _ => {
                writer.append(bytes).unwrap();
                model.extend_from_slice(bytes);
            }
        }
    }
    for (writer, path, _, model) in files {
        writer.finish().unwrap();
        assert_holds(&path, &model);
    }
}

fn by_position(ring: &Ring, path: &Path, random: &mut Random, source: &[u8]) {
    let mut model = data(99, random.pick(&[100, MIB, MIB + 777]));
    fs::write(path, &model).unwrap();
    let mut writer = ring.positional(write_only(path), path, None).unwrap();
    for _ in 0..60 {
        let bytes = piece(random, source);
        let nudges = [0, 0, 0, random.below(8 * KIB)];
        let offset = random.below(40) * 8 * KIB * random.pick(&[1, 4]) + random.pick(&nudges);
        writer.write_at(offset as u64, bytes).unwrap();
        if !bytes.is_empty() {
            model.resize(model.len().max(offset + bytes.len()), 0);
            model[offset..][..bytes.len()].copy_from_slice(bytes);
        }
        if random.below(25) == 0 {
            writer.sync().unwrap();
            assert_holds(path, &model);
        }
    }
    writer.finish().unwrap();
    assert_holds(path, &model);
}
