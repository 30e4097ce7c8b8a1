//! What must hold before a full backup is changed, since there is no way back.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pgbase_core::{CancelToken, Error, Result, names};

use super::site::Site;
use crate::combine::CombineError;
use crate::combine::chain::{Files, is_exempt};
use crate::combine::layout::{check_apart, check_empty, new_location};
use crate::combine::run::Run;
use crate::combine::tree::{exists, is_tablespace_link};
use crate::{Verify, VerifyError};

/// No backup has these. A server leaves the second behind even when it stops cleanly.
const SERVER_FILES: [&str; 2] = ["postmaster.pid", "postmaster.opts"];
const SEGMENT_NAME_LENGTH: usize = 24;

/// A server's changes would stay in the blocks that no incremental backup replaces.
pub(super) fn check_no_server_ran(root: &Path) -> Result<()> {
    for name in SERVER_FILES {
        if exists(&root.join(name))? {
            return Err(CombineError::ServerRan { backup: root.into(), name }.into());
        }
    }
    Ok(())
}

/// `cp -al` gives a tablespace's link a second name, but not the files behind it.
pub(super) fn check_tablespaces_unshared(site: &Site) -> Result<()> {
    for link in site.links()? {
        let entry =
            link.symlink_metadata().map_err(|cause| Error::file("inspect", &link, cause))?;
        if entry.nlink() > 1 {
            let problem = "another backup shares this tablespace; copy it, and link to the copy";
            return Err(CombineError::invalid(link, problem));
        }
    }
    Ok(())
}

/// Only what the full backup's manifest lists is ours to replace or remove.
pub(super) fn check_no_strays(site: &Site, full: &Files) -> Result<()> {
    let is_known = |path: &Path| {
        let bytes = path.as_os_str().as_bytes();
        full.has(bytes)
            || is_exempt(bytes)
            || [names::MANIFEST, names::WAL_DIRECTORY].iter().any(|name| path.as_os_str() == *name)
            || site.root.join(path) == site.next_control_file()
    };
    let mut pending = vec![PathBuf::new()];
    while let Some(directory) = pending.pop() {
        for (path, kind) in
            site.entries(&directory, |path, kind| !(kind.is_file() && is_known(path)))?
        {
            if kind.is_dir() || (kind.is_symlink() && is_tablespace_link(&path)) {
                pending.push(path);
            } else if !is_known(&path) {
                return Err(CombineError::Stray { path: site.root.join(path) }.into());
            }
        }
    }
    Ok(())
}

/// Makes sure that no incremental backup is changed with the full one.
pub(super) fn check_separate(site: &Site, backups: &[Files]) -> Result<()> {
    let (full, incrementals) = backups.split_at(1);
    check_apart(site.links()?.iter().chain([&site.root]), incrementals)?;
    incrementals.iter().try_for_each(|backup| check_apart([&backup.root].into_iter(), full))
}

/// Finds an empty place for each tablespace that the full backup lacks.
pub(super) fn place_tablespaces(site: &Site, run: &Run<'_>) -> Result<Vec<(PathBuf, PathBuf)>> {
    let (mappings, backups) = (&run.combine.mappings, &run.chain.backups);
    let mut spaces: Vec<_> = run.tree.tablespaces.iter().collect();
    spaces.retain(|space| site.root.join(&space.link).symlink_metadata().is_err());
    for mapping in mappings {
        if !spaces.iter().any(|space| mapping.matches(&space.location)) {
            run.combine.context.warn(format_args!(
                "no new tablespace is at {:?}, so its mapping is not used",
                mapping.old_location()
            ));
        }
    }
    let mut placed = Vec::new();
    for space in spaces {
        placed.push((space.link.clone(), new_location(space, mappings, backups)?));
    }
    let locations = || placed.iter().map(|(_, location)| location);
    check_apart(locations(), backups)?;
    locations().try_for_each(|location| check_empty(location))?;
    Ok(placed)
}

/// No manifest covers the WAL, and the full backup is about to lose its own. A backup that was
/// taken without any passes.
pub(super) fn check_wal(newest: &Files, run: &Run<'_>, cancel: &CancelToken) -> Result<()> {
    let is_segment = |path: &[u8]| {
        names::below(names::WAL_DIRECTORY, path).is_some_and(|name| {
            name.len() == SEGMENT_NAME_LENGTH && name.iter().all(u8::is_ascii_hexdigit)
        })
    };
    if !run.tree.files.iter().any(|file| is_segment(file.path())) {
        return Ok(());
    }
    let verify = Verify::new(newest.stored.clone()).skip_checksums(true).cancel_token(cancel);
    let Err(error) = verify.run() else { return Ok(()) };
    let Some(unsound) = error.downcast_ref::<VerifyError>() else { return Err(error) };
    let is_of_wal = |path: &Path| {
        path.starts_with(names::WAL_DIRECTORY)
            || path.starts_with(newest.root.join(names::WAL_DIRECTORY))
    };
    match unsound.problems().iter().find(|problem| problem.path().is_none_or(is_of_wal)) {
        Some(fault) => Err(CombineError::invalid(newest.root.join(names::WAL_DIRECTORY), fault)),
        None => Ok(()),
    }
}
