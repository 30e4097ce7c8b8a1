//! What must hold before a full backup is changed, since there is no way back.

use std::fs;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pgbase_core::check::is_exempt;
use pgbase_core::{Error, Result, names, resolve_path};

use super::directory::BackupDirectory;
use crate::combine::chain::{ChainBackup, newest};
use crate::combine::layout::check_outside;
use crate::combine::tree::{exists, is_scratch, is_tablespace_link};
use crate::combine::{Combine, CombineError};

/// No backup has these. A server leaves the second behind even when it stops cleanly.
const SERVER_FILES: [&str; 2] = ["postmaster.pid", "postmaster.opts"];
/// What release 0.1.0 leaves if it is killed just before its journal takes effect.
const OLD_JOURNAL_DRAFT: &str = "global/pg_control.partial";

/// A server's changes would stay in the blocks that no incremental backup replaces.
pub(super) fn check_no_server_ran(root: &Path) -> Result<()> {
    for name in SERVER_FILES {
        if exists(&root.join(name))? {
            return Err(CombineError::ServerRan { backup: root.into(), name }.into());
        }
    }
    Ok(())
}

/// Only what the full backup's manifest lists is ours to replace or remove.
pub(super) fn check_no_strays(target: &BackupDirectory, full: &ChainBackup) -> Result<()> {
    let is_known = |path: &Path| {
        let bytes = path.as_os_str().as_bytes();
        full.manifest().is_some_and(|manifest| manifest.find(bytes).is_some())
            || is_exempt(bytes)
            || is_scratch(bytes)
            || [names::MANIFEST, names::WAL_DIRECTORY, OLD_JOURNAL_DRAFT]
                .iter()
                .any(|name| path.as_os_str() == *name)
    };
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        for (path, kind) in
            target.entries(&directory, |path, kind| !(kind.is_file() && is_known(path)))?
        {
            if kind.is_dir() || (kind.is_symlink() && is_tablespace_link(&path)) {
                pending.push(path);
            } else if !is_known(&path) {
                return Err(CombineError::Stray { path: target.root.join(path) }.into());
            }
        }
    }
    Ok(())
}

/// Makes sure that no incremental backup is changed with the full one.
pub(super) fn check_separate(target: &BackupDirectory, backups: &[ChainBackup]) -> Result<()> {
    let (full, incrementals) = backups.split_at(1);
    check_outside(target.links()?.iter().chain([&target.root]), incrementals)?;
    check_outside(incrementals.iter().map(|backup| &backup.root), full)
}

/// The full backup's `pg_wal` is about to be emptied, so the WAL that the result needs cannot be there.
pub(super) fn check_wal_survives(
    target: &BackupDirectory,
    combine: &Combine,
    backups: &[ChainBackup],
) -> Result<()> {
    let (root, own) =
        (resolve_path(&target.root)?, newest(backups).root.join(names::WAL_DIRECTORY));
    for directory in combine.wal_directory.iter().chain([&own]) {
        for path in links_in(directory)?.into_iter().chain([directory.clone()]) {
            if resolve_path(&path)?.starts_with(&root) {
                let problem = "it lies in the backup that is to be changed, where it would be lost";
                return Err(CombineError::invalid(path, problem));
            }
        }
    }
    Ok(())
}

fn links_in(directory: &Path) -> Result<Vec<PathBuf>> {
    let unreadable = |cause| Error::file("read directory", directory, cause);
    let entries = match fs::read_dir(directory) {
        // The WAL check says what is missing.
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => return Ok(Vec::new()),
        entries => entries.map_err(unreadable)?,
    };
    let mut links = Vec::new();
    for entry in entries {
        let entry = entry.map_err(unreadable)?;
        if entry.file_type().map_err(unreadable)?.is_symlink() {
            links.push(entry.path());
        }
    }
    Ok(links)
}
