//! The search for commands that recovery would replay wrongly, judged by `pg_waldump`.

use std::cmp::Reverse;

use pgbase_format::{Lsn, WalCheck, WalHazard, WalRange};
use pgbase_testkit::{Cluster, MAJORS, Postgres};

use crate::wal_support::{MIB, Wal, cluster, emit, lsn, records};

/// A stretch of WAL, and what `pg_waldump` says of each record in it.
struct Stretch {
    wal: Wal,
    range: WalRange,
    records: Vec<(Lsn, String)>,
}

impl Stretch {
    fn written_by(cluster: &Cluster, commands: impl FnOnce()) -> Self {
        let start = emit(cluster, 1);
        commands();
        let range = WalRange::new(1, start, emit(cluster, 1));
        // A commit has the WAL written out.
        cluster.sql("select pg_logical_emit_message(true, 'p', '')");
        let wal = Wal::read(cluster.data_dir(), MIB, start);
        let dump = wal.dump(cluster.postgres(), &range).unwrap();
        let starts = records(&dump).into_iter().map(|(start, _)| Lsn(start));
        let lines = dump.lines().filter(|line| line.starts_with("rmgr:")).map(String::from);
        Self { wal, range, records: starts.zip(lines).collect() }
    }

    /// Where the first record starts whose line has each of `words`.
    #[track_caller]
    fn find(&self, words: &[&str]) -> Lsn {
        let has_all = |line: &str| words.iter().all(|word| line.contains(word));
        self.records.iter().find(|(_, line)| has_all(line)).unwrap().0
    }

    fn hazard(&self, start: Lsn, end: Lsn, piece: usize) -> Option<WalHazard> {
        let mut check = WalCheck::new(self.wal.size, None).with_backup(1, start, Some(end));
        for (segment, bytes) in self.wal.files.iter().filter(|(it, _)| it.start() < self.range.end)
        {
            check.begin_segment(*segment);
            bytes.chunks(piece).for_each(|bytes| check.feed(bytes));
        }
        check.hazard(end)
    }
}

fn copy(cluster: &Cluster, name: &str, template: &str) {
    let strategy = if cluster.postgres().major() < 15 { "" } else { "strategy file_copy" };
    cluster.sql(&format!("create database {name} template {template} {strategy}"));
}

fn oid_of(cluster: &Cluster, name: &str) -> String {
    cluster.sql(&format!("select oid from pg_database where datname = '{name}'"))
}

#[test]
fn each_record_that_changes_a_template_is_found_and_no_other() {
    for (postgres, compression) in MAJORS.into_iter().zip(["off", "on"].into_iter().cycle()) {
        let Some(postgres) = Postgres::version(postgres) else { continue };
        let cluster = cluster(&postgres, 1);
        cluster.configure("wal_compression", compression);
        copy(&cluster, "model", "template1");
        let model = oid_of(&cluster, "model");
        let stretch = Stretch::written_by(&cluster, || {
            cluster.sql_in("model", "create table t as select generate_series(1, 300) n");
            copy(&cluster, "made", "model");
            cluster.sql_in("made", "delete from t");
            for sql in ["delete from t", "vacuum t", "drop table t", "vacuum full pg_type"] {
                cluster.sql_in("model", sql);
            }
            cluster.sql("drop database model");
        });
        let copied = stretch.find(&["Database", "copy dir"]);
        for words in [["Storage", "TRUNCATE"], ["RelMap", "UPDATE"], ["Database", "DROP"]] {
            assert!(stretch.find(&words) > copied);
        }

        let mut last_change = None;
        for (index, pair) in stretch.records.windows(2).enumerate() {
            let [(start, line), (end, _)] = pair else { unreachable!() };
            let names_it = line.split(|c: char| !c.is_ascii_digit()).any(|word| word == model);
            let is_of_files = !line.contains("Transaction") && !line.contains("Standby");
            if *start > copied && names_it && is_of_files {
                last_change = Some(*start);
            }
            if line.contains("blkref") && !line.contains("FPW") && index % 20 != 0 {
                continue;
            }
            let piece = if index % 50 == 0 { 13 } else { usize::MAX };
            let found = match stretch.hazard(stretch.range.start, *end, piece) {
                None => None,
                Some(WalHazard::ChangedTemplate { lsn, template, changed, .. }) => {
                    assert_eq!((lsn, template.to_string()), (copied, model.clone()));
                    Some(changed)
                }
                Some(other) => panic!("{other}"),
            };
            // Once the command has begun, the record that names the database counts at once.
            let removal = stretch.find(&["Database", "DROP"]);
            if found != Some(removal) || *start >= removal {
                assert_eq!(found, last_change, "version {}: {line}", postgres.major());
            }
        }
        // The copy was made before this backup began.
        assert_eq!(stretch.hazard(Lsn(copied.0 + 8), stretch.range.end, usize::MAX), None);
    }
}

#[test]
fn a_drop_that_outlasts_the_backup_counts_unless_it_is_seen_to_be_of_another_database() {
    for major in [13, 18] {
        let Some(postgres) = Postgres::version(major) else { continue };
        let cluster = cluster(&postgres, 1);
        for (dropped, is_template) in [("made", false), ("model", true)] {
            cluster.sql("drop database if exists model");
            copy(&cluster, "model", "template1");
            let mut stretch = Stretch::written_by(&cluster, || {
                copy(&cluster, "made", "model");
                cluster.sql(&format!("drop database {dropped}"));
            });
            let (start, end) = (stretch.range.start, stretch.find(&["Database", "DROP"]));
            let found = stretch.hazard(start, end, usize::MAX);
            assert_eq!(matches!(found, Some(WalHazard::ChangedTemplate { .. })), is_template);
            assert_eq!(found.is_some(), is_template);

            stretch.wal.file(1, end.0).truncate((end.0 % MIB) as usize);
            stretch.range.end = end;
            let found = stretch.hazard(start, end, usize::MAX);
            assert!(matches!(found, Some(WalHazard::UnfinishedDrop { .. })), "{found:?}");
            // The next round meets the catalog under another file number.
            cluster.sql("vacuum full pg_database");
        }
    }
}

#[test]
fn timelines_may_come_in_any_order_and_share_a_record() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut cluster = cluster(&postgres, 1);
    let mut lead = 8;
    // Each try shows how much the command writes before the record that is to cross the boundary.
    let crossing = (10..30).find_map(|number| {
        let landed = lsn(&cluster, &format!("land({MIB}, {})", lead + 16));
        let stretch = Stretch::written_by(&cluster, || {
            cluster.create_tablespace(&format!("space{number}"));
        });
        let created = stretch.find(&["Tablespace"]);
        let crosses = created.0 % MIB == MIB - 16;
        lead = if created.0 - landed.0 < 2000 { created.0 - landed.0 } else { 1000 };
        if created.0 / MIB > landed.0 / MIB {
            lead += 200;
        }
        crosses.then_some(created)
    });
    let crossing = crossing.unwrap();
    cluster.stop();
    cluster.write_file("standby.signal", "");
    cluster.start();
    cluster.promote();
    emit(&cluster, MIB);
    let before_copy = emit(&cluster, 1);
    copy(&cluster, "made", "template1");
    emit(&cluster, MIB);
    cluster.stop();
    cluster.write_file("standby.signal", "");
    cluster.start();
    cluster.promote();
    cluster.sql_in("template1", "create table late ()");
    let end = emit(&cluster, 1);
    cluster.stop();

    let mut wal = Wal::read(cluster.data_dir(), MIB, crossing);
    wal.files.remove(&wal.segment(1, crossing.0 + 16)).unwrap();
    let mut order: Vec<_> = wal.files.keys().copied().collect();
    for _ in 0..2 {
        let hazard = |timeline, start, end| {
            let mut check = WalCheck::new(wal.size, None).with_backup(timeline, start, None);
            for segment in &order {
                check.begin_segment(*segment);
                check.feed(&wal.files[segment]);
            }
            check.hazard(end)
        };
        let found = hazard(1, crossing, before_copy);
        assert!(matches!(found, Some(WalHazard::NewTablespace { lsn, .. }) if lsn == crossing));
        let found = hazard(2, before_copy, end);
        assert!(matches!(found, Some(WalHazard::ChangedTemplate { .. })), "{found:?}");
        // A copy after the end is made from the right files.
        assert_eq!(hazard(2, before_copy, before_copy), None);
        order.sort_by_key(|segment| (Reverse(segment.timeline()), segment.start()));
    }
}
