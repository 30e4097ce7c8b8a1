//! The names that PostgreSQL gives to the special files of a backup, and those that are URLs.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The manifest, at the top of a backup.
pub const MANIFEST: &str = "backup_manifest";
/// The readable part of an encrypted backup's manifest: what the next incremental backup needs.
pub const MANIFEST_OUTLINE: &str = "backup_manifest.outline";
/// What encryption adds to the name of a tar backup's file.
pub const ENCRYPTED_SUFFIX: &str = ".age";
/// The label that tells recovery where to start.
pub const LABEL: &str = "backup_label";
/// What recovery renames the label to.
pub const OLD_LABEL: &str = "backup_label.old";
/// The file that holds the major version, at the top of a data directory.
pub const VERSION_FILE: &str = "PG_VERSION";
/// The control file, without which no server starts.
pub const CONTROL_FILE: &str = "global/pg_control";
/// The list from which a starting server rebuilds its tablespace links.
pub const TABLESPACE_MAP: &str = "tablespace_map";
/// The settings that `ALTER SYSTEM` writes, which override those of `postgresql.conf`.
pub const AUTO_CONFIGURATION: &str = "postgresql.auto.conf";
/// The file that makes a server start as a standby.
pub const STANDBY_SIGNAL: &str = "standby.signal";
/// The file that makes a server recover from an archive, and then start a new timeline.
pub const RECOVERY_SIGNAL: &str = "recovery.signal";
/// The file by which a running server claims its data directory.
pub const LOCK_FILE: &str = "postmaster.pid";
/// The directory of tablespace links.
pub const TABLESPACE_DIRECTORY: &str = "pg_tblspc";
/// The directory of WAL segments.
pub const WAL_DIRECTORY: &str = "pg_wal";
/// The file that marks a directory as being written, or as left by a run that was killed. A
/// number follows if the source has a file of this name.
pub const UNFINISHED_MARKER: &str = "pgbase_unfinished";

/// A member's or a manifest's path, for system calls and messages.
pub fn as_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}

/// What follows `directory/` in `path`, if `path` lies below `directory`.
pub fn below<'a>(directory: &str, path: &'a [u8]) -> Option<&'a [u8]> {
    path.strip_prefix(directory.as_bytes())?.strip_prefix(b"/")
}

/// The name that a file has until its backup is committed.
pub fn unfinished(name: &str) -> String {
    format!("{name}.partial")
}

/// The first [unfinished] name for `name` that is not taken. A source may hold the usual one, left
/// there by the killed run that it was restored from.
pub(crate) fn unfinished_unless(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let mut temporary = unfinished(name);
    let mut number = 0_u64;
    while is_taken(&temporary) {
        number += 1;
        temporary = unfinished(&format!("{name}.{number}"));
    }
    temporary
}

/// How `path` begins, if it looks like a URL or a mistyped one: `s3://vault`, `s3:/vault`, `s3:vault`,
/// `s3//vault` or `host:/vault`. No destination may look so; `./s3:/vault` means the directory.
pub fn url_start(path: &Path) -> Option<&str> {
    const STORAGE_SCHEMES: [&str; 8] = ["s3", "s3a", "gs", "gcs", "az", "azure", "abfs", "abfss"];
    let text = path.as_os_str().as_encoded_bytes().utf8_chunks().next()?.valid().trim_start();
    let end = text.find(|it: char| !it.is_ascii_alphanumeric() && !"+-._@".contains(it))?;
    let (scheme, rest) = text.split_at(end);
    let is_storage = STORAGE_SCHEMES.iter().any(|known| known.eq_ignore_ascii_case(scheme));
    let separators: &[&str] = if is_storage { &[":", "//", ";/"] } else { &[":/", ":\\"] };
    let separator = separators.iter().find(|separator| rest.starts_with(**separator))?;
    Some(&text[..end + separator.len()])
}
