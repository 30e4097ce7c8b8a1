//! Writing and reading a manifest, its own SHA-256 included.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use pgbase_format::manifest::{self, Checksum, FileEntry};
use pgbase_format::{Lsn, WalRange};

const FILES: u32 = 10_000;

pub fn write_and_read(criterion: &mut Criterion) {
    let entry = |number: u32| {
        let checksum = Checksum::from_crc32c(number.wrapping_mul(0x9e37_79b9));
        let mtime = 1_700_000_000 + i64::from(number);
        FileEntry::new(format!("base/16384/{}", 20_000 + number), 8192, mtime, checksum)
    };
    let files: Vec<_> = (0..FILES).map(entry).collect();
    let json = write(&files);
    assert_eq!(read(&json), u64::from(FILES));

    let mut group = criterion.benchmark_group("manifest");
    group.throughput(Throughput::Elements(FILES.into()));
    group.bench_function("write", |b| b.iter(|| write(black_box(&files))));
    group.bench_function("read", |b| b.iter(|| read(black_box(&json))));
}

fn write(files: &[FileEntry]) -> Vec<u8> {
    let mut writer = manifest::Writer::new(Vec::new(), Some(1));
    files.iter().for_each(|file| writer.add(file).unwrap());
    writer.finish(&[WalRange::new(1, Lsn(0x200_0028), Lsn(0x200_0120))]).unwrap()
}

fn read(json: &[u8]) -> u64 {
    let summary = manifest::read(json, |file| {
        black_box(file);
        Ok::<_, pgbase_format::Error>(())
    });
    summary.unwrap().file_count()
}
