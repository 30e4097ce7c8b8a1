//! What a server leaves out of a backup.

use std::collections::HashSet;

use pgbase_core::{names, needed};
use pgbase_format::{Fork, RelationFile};

use super::ListedFile;

/// Directories that a starting server empties. These names count at any depth.
const EMPTIED: [&str; 7] = [
    "pg_dynshmem",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat_tmp",
    "pg_subtrans",
];

/// So do these.
const OMITTED: [&str; 8] = [
    ".DS_Store",
    names::LABEL,
    names::MANIFEST,
    "current_logfiles.tmp",
    "postgresql.auto.conf.tmp",
    "postmaster.opts",
    "postmaster.pid",
    names::TABLESPACE_MAP,
];
const OMITTED_PREFIXES: [&str; 2] = ["pg_internal.init", "pgsql_tmp"];

/// Whether a link at `path` is taken as what it leads to.
pub(crate) fn follows_link(path: &[u8]) -> bool {
    let is_beside_tablespaces =
        names::below(names::TABLESPACE_DIRECTORY, path).is_some_and(|rest| !rest.contains(&b'/'));
    needed::is_needed(path) && !is_beside_tablespaces
}

pub(crate) fn oid_named(name: &[u8]) -> Option<u32> {
    let is_canonical = matches!(name.first(), Some(b'1'..=b'9'));
    str::from_utf8(name).ok().filter(|_| is_canonical)?.parse().ok()
}

/// Whether the server might keep files in a directory at `path`. Among tables, it names them by OID.
pub(super) fn may_be_servers_directory(path: &[u8]) -> bool {
    let trees = ["base", "global", names::TABLESPACE_DIRECTORY];
    let is_among_tables = trees.iter().any(|tree| names::below(tree, path).is_some());
    needed::is_needed(path) && (!is_among_tables || oid_named(name_of(path)).is_some())
}

pub(crate) fn name_of(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// Whether the directory at `path` goes in without its contents.
pub(super) fn stays_empty(path: &[u8]) -> bool {
    let name = name_of(path);
    path == names::WAL_DIRECTORY.as_bytes() || EMPTIED.iter().any(|it| it.as_bytes() == name)
}

/// The control file and the tablespaces are not left out, but are sent apart.
pub(super) fn is_omitted(name: &[u8], path: &[u8]) -> bool {
    OMITTED.iter().any(|omitted| omitted.as_bytes() == name)
        || OMITTED_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
        || path == names::CONTROL_FILE.as_bytes()
        || names::below(names::TABLESPACE_DIRECTORY, path).and_then(oid_named).is_some()
        || RelationFile::is_temporary(path)
}

/// Of an unlogged relation, keeps only the fork that it is reset to.
pub(super) fn drop_unlogged(files: &mut Vec<ListedFile>) {
    let parsed = files.iter().filter_map(|file| RelationFile::parse(&file.path));
    let unlogged: HashSet<_> =
        parsed.filter(|file| file.fork == Fork::Init).map(|file| file.relation).collect();
    let is_reset = |file: &ListedFile| {
        RelationFile::parse(&file.path)
            .is_some_and(|file| file.fork != Fork::Init && unlogged.contains(&file.relation))
    };
    files.retain(|file| !is_reset(file));
}
