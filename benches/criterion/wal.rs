//! Checking WAL that a real server wrote.

use std::cell::LazyCell;
use std::hint::black_box;

use criterion::{Criterion, Throughput};
use pgbase_format::{Lsn, WalCheck, WalRange, WalSegment, WalSegmentSize};
use pgbase_testkit::Postgres;

use crate::READ_SIZE;

/// How much of the segment is checked. Each statement fills more than that.
const FED: usize = 8 << 20;
const STATEMENTS: [(&str, &str); 2] = [
    ("small-records", "INSERT INTO rows SELECT generate_series(1, 150000)"),
    (
        "large-records",
        "SELECT count(pg_logical_emit_message(true, '', repeat('x', 8000))) FROM generate_series(1, 1200)",
    ),
];

pub fn check(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("wal");
    group.throughput(Throughput::Bytes(FED as u64));
    for (name, statement) in STATEMENTS {
        // A filter that leaves this out starts no server.
        let wal = LazyCell::new(|| written_by(statement));
        group.bench_function(name, |b| {
            let (segment, range, bytes) = &*wal;
            b.iter(|| {
                let mut check =
                    WalCheck::new(segment.size(), None).with_backup(1, range.start, None);
                check.begin_segment(*segment);
                bytes[..FED].chunks(READ_SIZE).for_each(|part| check.feed(black_box(part)));
                check.verdict(range).unwrap();
            });
        });
    }
}

/// A segment, a range in it that ends shortly before [`FED`], and its contents.
fn written_by(statement: &str) -> (WalSegment, WalRange, Vec<u8>) {
    let postgres = Postgres::find_newest().unwrap_or_else(|missing| panic!("{missing}"));
    let cluster = postgres.cluster().start();
    cluster.sql("CREATE TABLE rows (n int); SELECT pg_switch_wal()");
    let start = Lsn::parse(cluster.sql("SELECT pg_current_wal_insert_lsn()").as_bytes()).unwrap();
    cluster.sql(statement);
    let segment = WalSegment::containing(1, start, WalSegmentSize::default());
    let end = Lsn(segment.start().0 + (FED - READ_SIZE) as u64);
    let bytes = std::fs::read(cluster.data_dir().join(format!("pg_wal/{segment}"))).unwrap();
    (segment, WalRange::new(1, start, end), bytes)
}
