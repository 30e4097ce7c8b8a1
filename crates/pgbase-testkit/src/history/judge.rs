//! Comparing a combined backup with what it should be.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::run_each;
use crate::Cluster;

/// Compares names, modes and contents, through tablespace links. Manifests hold times, and differ.
#[track_caller]
pub(super) fn assert_same_files(expected: &Path, actual: &Path) {
    let [wanted, found] = [expected, actual].map(|path| path.metadata().expect("a file's status"));
    assert_eq!(found.mode(), wanted.mode(), "the type or mode of {actual:?}");
    if wanted.is_dir() {
        let [wanted, found] = [expected, actual].map(names);
        let odd: Vec<_> = wanted.symmetric_difference(&found).collect();
        assert!(odd.is_empty(), "only one of {expected:?} and {actual:?} has {odd:?}");
        for name in wanted.iter().filter(|name| *name != "backup_manifest") {
            assert_same_files(&expected.join(name), &actual.join(name));
        }
        return;
    }
    assert_eq!(found.len(), wanted.len(), "the length of {actual:?}");
    let open = |path| BufReader::with_capacity(1 << 16, File::open(path).expect("a file"));
    let (mut wanted, mut found, mut offset) = (open(expected), open(actual), 0);
    loop {
        let (left, right) = (wanted.fill_buf().expect("a read"), found.fill_buf().expect("a read"));
        let length = left.len().min(right.len());
        if length == 0 {
            return;
        }
        if left[..length] != right[..length] {
            let same = left.iter().zip(right).take_while(|(left, right)| left == right).count();
            panic!("{actual:?} differs from {expected:?} in block {}", (offset + same) / 8192);
        }
        wanted.consume(length);
        found.consume(length);
        offset += length;
    }
}

fn names(directory: &Path) -> BTreeSet<OsString> {
    let entries = fs::read_dir(directory).expect("a directory");
    entries.map(|entry| entry.expect("an entry").file_name()).collect()
}

/// What to do about unlogged tables, which a backup does not hold.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unlogged {
    Ask,
    AssumeEmpty,
}

/// Every database, the place and length of its relations, and its tables' rows by each kind of scan.
#[track_caller]
pub(super) fn answers(cluster: &Cluster, unlogged: Unlogged) -> String {
    // Older servers leave cleared bits of the visibility map out of incremental backups.
    let version: u32 = cluster.sql("SHOW server_version_num").parse().expect("a version");
    let maps_are_right = matches!(version, 170_011..180_000 | 180_006..);

    let mut answers = String::new();
    let databases = cluster.sql("SELECT datname FROM pg_database WHERE datallowconn ORDER BY 1");
    for database in databases.lines() {
        let relations = cluster.sql_in(
            database,
            "SELECT relkind, relpersistence, relname, pg_relation_filepath(oid),
                    CASE relpersistence WHEN 'p' THEN pg_relation_size(oid) END
             FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY relname",
        );
        let mut queries = vec![format!("SET enable_indexonlyscan = {maps_are_right}")];
        for relation in relations.lines() {
            let ["r", persistence, table, ..] = relation.split('|').collect::<Vec<_>>()[..] else {
                continue;
            };
            let skip = persistence == "u" && unlogged == Unlogged::AssumeEmpty;
            let rows = format!("FROM {table} t WHERE {}", !skip);
            queries.extend([
                "SET enable_seqscan = on; SET enable_bitmapscan = off".into(),
                format!("SELECT '{table}', count(*), sum(hashtextextended(t::text, 0)) {rows}"),
                "SET enable_seqscan = off".into(),
                format!("SELECT '{table} by index', count(*), sum(id) {rows} AND id > 0"),
            ]);
        }
        answers += &format!("{database}\n{relations}\n{}\n", run_each(cluster, database, &queries));
    }
    answers
}
