//! The directories that a cluster needs even when they are empty.
//!
//! No manifest lists directories, and object stores and some copying tools drop the empty ones.

use std::path::PathBuf;

use pgbase_format::ControlFile;

use super::tree::is_tablespace_link;

/// Parents first.
const OF_EVERY_VERSION: [&str; 21] = [
    "base",
    "global",
    "pg_commit_ts",
    "pg_dynshmem",
    "pg_logical",
    "pg_logical/mappings",
    "pg_logical/snapshots",
    "pg_multixact",
    "pg_multixact/members",
    "pg_multixact/offsets",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat",
    "pg_stat_tmp",
    "pg_subtrans",
    "pg_tblspc",
    "pg_twophase",
    "pg_wal",
    "pg_xact",
];

/// Those of a cluster that has the directories `present`, parents first. A server makes the ones
/// inside `pg_wal` itself.
pub(super) fn directories<'a>(
    present: impl Iterator<Item = &'a PathBuf>,
    major: u32,
    control: &ControlFile,
) -> Vec<PathBuf> {
    let version = format!("PG_{major}_{}", control.catalog_version());
    let in_tablespaces = present.filter(|it| is_tablespace_link(it)).map(|it| it.join(&version));
    OF_EVERY_VERSION.iter().map(PathBuf::from).chain(in_tablespaces).collect()
}
