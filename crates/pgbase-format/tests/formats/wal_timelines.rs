//! The WAL checker across promotions and crashes.

use std::cmp::Reverse;
use std::fs;

use pgbase_format::{Lsn, TimelineHistory, WalFaultKind as Kind, WalRange};
use pgbase_testkit::{Cluster, MAJORS, Postgres};

use crate::wal_support::{MIB, PAGE, Wal, cluster, emit, lsn};

/// Starts a stopped server on a new timeline.
fn promote(cluster: &mut Cluster) {
    cluster.write_file("standby.signal", "");
    cluster.start();
    cluster.promote();
}

/// The ranges from `start` on timeline 1 to `end` on `timeline`, newest first.
fn ranges(cluster: &Cluster, timeline: u32, start: Lsn, end: Lsn) -> Vec<WalRange> {
    let text =
        fs::read(cluster.data_dir().join("pg_wal").join(TimelineHistory::file_name(timeline)))
            .unwrap();
    TimelineHistory::parse(timeline, &text).unwrap().ranges(1, start, end).unwrap()
}

/// Oldest timeline first, newest first, and taking turns.
#[track_caller]
fn assert_passes_in_any_order(wal: &Wal, ranges: &[WalRange]) {
    let mut orders = [(); 3].map(|()| wal.files.keys().copied().collect::<Vec<_>>());
    orders[1].sort_by_key(|segment| (Reverse(segment.timeline()), segment.start()));
    orders[2].sort_by_key(|segment| (segment.start(), Reverse(segment.timeline())));
    for (order, piece) in orders.into_iter().zip([usize::MAX, 13, 5000]) {
        let check = wal.check_in(order.into_iter(), piece);
        for range in ranges {
            assert_eq!(check.verdict(range), Ok(()), "{range}");
        }
    }
}

#[test]
fn the_new_timelines_copy_of_the_last_segment_is_the_one_that_counts() {
    // How much of the crossing record lies before the boundary: part of its header, or more than that.
    for (major, before) in MAJORS.into_iter().zip([8, 96, 16, 24, 32, 200]) {
        let Some(postgres) = Postgres::version(major) else { continue };
        let mut cluster = cluster(&postgres, 1);
        let start = emit(&cluster, 1);
        let crossing = lsn(&cluster, &format!("land({MIB}, {before})"));
        let crossed = emit(&cluster, 20_000);
        let boundary = crossing.0 + before;
        cluster.stop();
        promote(&mut cluster);
        let end = emit(&cluster, MIB);
        cluster.stop();
        let mut ranges = ranges(&cluster, 2, start, end);
        let old = ranges[1];
        ranges.extend([WalRange { start: crossing, ..old }, WalRange { start: crossed, ..old }]);
        ranges.push(WalRange { end: crossed, ..old });

        let mut wal = Wal::read(cluster.data_dir(), MIB, start);
        assert!(ranges[..2].iter().all(|range| wal.dump(&postgres, range).is_some()));
        assert_passes_in_any_order(&wal, &ranges);

        // Recovery would read the new copy, so a sound old one does not make up for it.
        for place in [
            boundary + 8,
            boundary + 41,
            boundary + 70,
            boundary + PAGE + 16,
            crossed.0 - 50,
            old.end.0 - 20,
        ] {
            wal.flip(2, place, 1);
            assert!(wal.verdict(&old).is_err(), "version {major}, flip at {}", Lsn(place));
            wal.flip(2, place, 1);
        }
        wal.file(1, boundary)[PAGE as usize..].fill(0);
        assert_passes_in_any_order(&wal, &ranges);
        wal.files.remove(&wal.segment(1, boundary));
        assert_passes_in_any_order(&wal, &ranges);

        for place in [start.0 + 100, crossing.0 + 5, boundary - 1] {
            wal.flip(1, place, 1);
            assert!(wal.verdict(&old).is_err(), "version {major}, flip at {}", Lsn(place));
            wal.flip(1, place, 1);
        }
        // Past the switch point, the new file holds another timeline's records.
        assert!(wal.verdict(&WalRange { end: Lsn(old.end.0 + 8), ..old }).is_err());
        wal.files.remove(&wal.segment(1, boundary - 1));
        assert_eq!(wal.verdict(&old).unwrap_err().kind(), Kind::MissingSegment);
    }
}

#[test]
fn switches_right_after_a_crossing_record_twice_in_a_segment_and_at_a_boundary() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let mut cluster = cluster(&postgres, 1);
    cluster.restart();
    let start = emit(&cluster, 1);
    let boundary = lsn(&cluster, &format!("land({MIB}, 64)")).0 + 64;
    cluster.sql("select pg_logical_emit_message(false, 'p', repeat('z', 500), flush => true)");
    cluster.crash();
    promote(&mut cluster);
    cluster.stop();
    promote(&mut cluster);
    cluster.restart();
    cluster.sql("select pg_switch_wal()");
    cluster.crash();
    promote(&mut cluster);
    let end = emit(&cluster, 100);
    cluster.stop();

    let ranges = ranges(&cluster, 4, start, end);
    let mut wal = Wal::read(cluster.data_dir(), MIB, start);
    assert_passes_in_any_order(&wal, &ranges);
    for timeline in [1, 2] {
        wal.files.remove(&wal.segment(timeline, boundary)).unwrap();
        assert_passes_in_any_order(&wal, &ranges);
    }
    wal.files.remove(&wal.segment(3, boundary)).unwrap();
    assert!(ranges[1..].iter().all(|range| wal.verdict(range).is_err()));
}

#[test]
fn a_timeline_that_branched_off_earlier_is_no_substitute() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut primary = cluster(&postgres, 1);
    let mut standby = primary.standby();
    let start = emit(&primary, 1);
    primary.sql("create table t ()");
    standby.catch_up_with(&primary);
    standby.promote();
    emit(&standby, 50_000);
    let range = WalRange::new(1, start, emit(&primary, 10_000));
    standby.stop();
    primary.stop();

    let mut wal = Wal::read(standby.data_dir(), MIB, start);
    wal.files.retain(|segment, _| segment.timeline() == 2);
    assert!(wal.verdict(&range).is_err());
    wal.files.extend(Wal::read(primary.data_dir(), MIB, start).files);
    assert_passes_in_any_order(&wal, &[range]);
}

#[test]
fn a_record_torn_by_a_crash_and_overwritten_is_passed_over() {
    // The tear is at a segment boundary, or some pages after one.
    for (major, kept_pages) in [(13, 0), (18, 0), (18, 2)] {
        let Some(postgres) = Postgres::version(major) else { continue };
        let mut cluster = cluster(&postgres, 1);
        let start = emit(&cluster, 1);
        let boundary = lsn(&cluster, &format!("land({MIB}, 4000)")).0 + 4000;
        emit(&cluster, 100_000);
        cluster.sql("create table flushes_the_log ()");
        cluster.crash();
        let mut torn = Wal::read(cluster.data_dir(), MIB, start);
        torn.file(1, boundary)[kept_pages * PAGE as usize..].fill(0);
        let path = cluster.data_dir().join("pg_wal").join(torn.segment(1, boundary).to_string());
        fs::write(path, torn.file(1, boundary)).unwrap();
        cluster.start();
        let range = WalRange::new(1, start, emit(&cluster, 100));
        cluster.stop();

        let mut wal = Wal::read(cluster.data_dir(), MIB, start);
        assert!(wal.dump(&postgres, &range).unwrap().contains("OVERWRITE_CONTRECORD"));
        assert_passes_in_any_order(&wal, &[range]);
        assert!(torn.verdict(&range).is_err());
        // A length damaged so that a whole record seems to be the torn one.
        wal.flip(1, start.0 + 3, 0);
        assert!(wal.verdict(&range).is_err());

        promote(&mut cluster);
        let end = emit(&cluster, 100);
        cluster.stop();
        let mut wal = Wal::read(cluster.data_dir(), MIB, start);
        wal.files.remove(&wal.segment(1, boundary)).unwrap();
        assert_passes_in_any_order(&wal, &ranges(&cluster, 2, start, end));
    }
}
