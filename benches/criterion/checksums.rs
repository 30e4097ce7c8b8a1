//! Checksums of files and of pages.

use std::hint::black_box;

use astreamer::{DigestAlgorithm, Hasher};
use criterion::{Criterion, Throughput};
use pgbase_format::{DerivedCrc, Page};
use pgbase_testkit::noise;

use crate::READ_SIZE;

const PAGE: usize = 8192;
const SEGMENT: u64 = 1 << 30;

pub fn files(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("checksum");
    for (name, algorithm) in
        [("crc32c", DigestAlgorithm::Crc32c), ("sha256", DigestAlgorithm::Sha256)]
    {
        for size in [PAGE, READ_SIZE] {
            let bytes = noise(1, size);
            group.throughput(Throughput::Bytes(size as u64));
            group.bench_function(format!("{name}/{size}"), |b| {
                b.iter(|| {
                    let mut hasher = Hasher::new(algorithm);
                    hasher.update(black_box(&bytes));
                    hasher.finish()
                });
            });
        }
    }
}

pub fn pages(criterion: &mut Criterion) {
    let bytes = noise(2, READ_SIZE);
    let mut group = criterion.benchmark_group("checksum");
    group.throughput(Throughput::Bytes(READ_SIZE as u64));
    group.bench_function("pages", |b| {
        b.iter(|| {
            for (block, page) in (0..).zip(black_box(&bytes).chunks(PAGE)) {
                black_box(Page::new(page).unwrap().checksum(block));
            }
        });
    });
}

/// The CRC of a full segment in which scattered blocks are replaced.
pub fn derived_crc(criterion: &mut Criterion) {
    const CHANGED: u64 = 1000;
    let (old, new) = (noise(3, PAGE), noise(4, PAGE));
    let mut group = criterion.benchmark_group("derived-crc");
    group.throughput(Throughput::Elements(CHANGED));
    group.bench_function("replace-blocks", |b| {
        b.iter(|| {
            let mut crc = DerivedCrc::new(black_box(0x1234_5678), SEGMENT);
            for offset in (0..CHANGED).map(|number| number * 131 * PAGE as u64) {
                crc.toggle(offset, black_box(&old));
                crc.toggle(offset, black_box(&new));
            }
            crc.value()
        });
    });
}
