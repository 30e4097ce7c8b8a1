//! What a cluster holds, and whether a restored one holds the same.

use super::SqlClient;
use crate::Cluster;

const DATABASES: &str = "SELECT datname FROM pg_database WHERE datallowconn ORDER BY 1";
const IS_OURS: &str = "relnamespace = 'public'::regnamespace";

/// A source's tablespaces, databases, relations and rows, as a restore must have them: with
/// unlogged tables empty. It covers the schema `public` of every database.
#[derive(Debug)]
pub struct Contents {
    lines: Vec<String>,
    rules: Rules,
}

/// What a restore can be held to, beyond its rows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    /// A relation that grows during a backup may end in empty pages that recovery does not add.
    pub same_lengths: bool,
    pub sound_visibility_maps: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Source,
    Restore,
}

impl Contents {
    /// Reads them by sequential scans alone.
    #[track_caller]
    pub fn of(source: &Cluster) -> Self {
        Self::with_rules(source, Rules { same_lengths: false, sound_visibility_maps: true })
    }

    #[track_caller]
    pub(super) fn with_rules(source: &Cluster, rules: Rules) -> Self {
        Self { lines: describe(source, Side::Source, rules), rules }
    }

    /// Panics unless `restore` has these rows, by a sequential scan and an index-only scan of each
    /// B-tree, passes `amcheck`, and has visibility maps that agree with its tables.
    #[track_caller]
    pub fn assert_restored_in(&self, restore: &Cluster) {
        let found = describe(restore, Side::Restore, self.rules);
        let only_in = |these: &[String], those: &[String]| {
            let lines = these.iter().filter(|line| !those.contains(line));
            lines.map(|line| format!("  {line}\n")).collect::<String>()
        };
        assert!(
            found == self.lines,
            "only the source says\n{}and only the restore says\n{}",
            only_in(&self.lines, &found),
            only_in(&found, &self.lines),
        );
    }
}

#[track_caller]
fn describe(cluster: &Cluster, side: Side, rules: Rules) -> Vec<String> {
    let mut client = SqlClient::connect(cluster, "postgres");
    let mut lines = client.rows(
        "SELECT 'tablespace', spcname, datname FROM pg_tablespace t
         LEFT JOIN pg_database ON dattablespace = t.oid ORDER BY 2, 3",
    );
    for database in client.rows(DATABASES) {
        if database != client.database() {
            client = SqlClient::connect(cluster, &database);
        }
        let mut own = relations(&mut client, rules);
        own.extend(rows(&mut client, side, rules));
        if side == Side::Restore {
            own.extend(amcheck(&mut client, cluster.postgres().major()));
        }
        if side == Side::Restore && rules.sound_visibility_maps {
            own.extend(check_visibility_maps(&mut client));
        }
        lines.extend(own.iter().map(|line| format!("{database}: {line}")));
    }
    lines
}

fn relations(client: &mut SqlClient, Rules { same_lengths, .. }: Rules) -> Vec<String> {
    client.rows(&format!(
        "SELECT relname, relkind, relpersistence, pg_relation_filepath(oid),
                CASE WHEN {same_lengths} AND relpersistence = 'p' THEN pg_relation_size(oid) END
         FROM pg_class WHERE {IS_OURS} ORDER BY relname"
    ))
}

/// A count and a hash of each table's rows, and of the first column of each of its B-trees.
fn rows(client: &mut SqlClient, side: Side, rules: Rules) -> Vec<String> {
    let is_kept = format!("relpersistence = 'p' OR {}", side == Side::Restore);
    let tables = client.rows(&format!(
        "SELECT format(
             'SELECT %1$L, count(*), sum(hashtextextended(t::text, 0)) FROM %1$I t WHERE %2$L',
             relname, {is_kept})
         FROM pg_class WHERE {IS_OURS} AND relkind = 'r' ORDER BY relname"
    ));
    let columns = client.rows(&format!(
        "SELECT DISTINCT format(
             'SELECT %1$L, ''by index on'', %2$L, count(*), sum(hashtext(%2$I::text)) '
             'FROM %1$I WHERE %2$I IS NOT NULL AND %3$L', relname, attname, {is_kept})
         FROM pg_class c JOIN pg_index ON indrelid = c.oid
         JOIN pg_attribute ON (attrelid, attnum) = (c.oid, indkey[0])
         WHERE {IS_OURS} AND indisvalid ORDER BY 1"
    ));
    client.rows("SET enable_indexscan = off; SET enable_bitmapscan = off");
    let mut lines: Vec<_> = tables.iter().map(|query| client.text(query)).collect();

    let index_only = side == Side::Restore && rules.sound_visibility_maps;
    if side == Side::Restore {
        client.rows("SET enable_indexscan = on; SET enable_seqscan = off");
        client.rows(&format!("SET enable_indexonlyscan = {index_only}"));
    }
    for query in columns {
        if index_only {
            let plan = client.text(&format!("EXPLAIN {query}"));
            assert!(plan.contains("Index Only Scan"), "{query} has the plan\n{plan}");
        }
        lines.push(client.text(&query));
    }
    client.rows("RESET ALL");
    lines
}

/// The damage that `amcheck` finds in tables. It raises an error for that in an index.
fn amcheck(client: &mut SqlClient, major: u32) -> Vec<String> {
    client.rows("CREATE EXTENSION IF NOT EXISTS amcheck");
    // Matching an index with its table has a fixed cost, too high for catalogs that never change.
    client.rows(
        "SELECT CASE WHEN indexrelid >= 16384 OR indrelid::regclass IN
                     ('pg_class', 'pg_attribute', 'pg_depend', 'pg_database')
                THEN bt_index_parent_check(indexrelid, true)::text
                ELSE bt_index_check(indexrelid)::text END
         FROM pg_index WHERE indisvalid",
    );
    // PostgreSQL 13's amcheck knows only indexes.
    if major < 14 {
        return Vec::new();
    }
    client.rows(
        "SELECT relname, 'amcheck', blkno, offnum, msg
         FROM pg_class, verify_heapam(oid, check_toast => true)
         WHERE relkind IN ('r', 't') LIMIT 5",
    )
}

/// Bits that are wrongly set. They mislead vacuum and later scans, even where today's rows are right.
fn check_visibility_maps(client: &mut SqlClient) -> Vec<String> {
    client.rows("CREATE EXTENSION IF NOT EXISTS pg_visibility");
    client.rows(&format!(
        "SELECT relname, 'has pages that only the map calls all visible', min(blkno), count(*)
         FROM pg_class, pg_visibility(oid)
         WHERE relkind IN ('r', 't') AND all_visible AND NOT pd_all_visible GROUP BY 1;

         SELECT relname, 'has rows that only the map calls frozen', min(t_ctid::text), count(*)
         FROM pg_class, pg_check_frozen(oid) WHERE relkind IN ('r', 't') GROUP BY 1;

         SELECT relname, 'has a map with bits past its end'
         FROM pg_class, pg_visibility_map(oid, pg_relation_size(oid) / 8192)
         WHERE {IS_OURS} AND relkind = 'r' AND all_visible"
    ))
}
