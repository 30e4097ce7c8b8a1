//! Keeps an extraction out of other backups.

use std::fs;
use std::path::{Path, PathBuf};

use astreamer::Result;

use crate::disk::occupant::Occupant;
use crate::disk::places::{directories_above, refuse_url};
use crate::{names, resolve_path};

/// Fails if `directory` belongs to a backup that the archive would spoil.
pub(super) fn refuse_backups_around(directory: &Path) -> Result<()> {
    refuse_url(directory)?;
    let resolved = resolve_path(directory)?;
    for above in [resolved.clone()].into_iter().chain(directories_above(directory)?) {
        match Occupant::of(&above) {
            Some(Occupant::Plain(backup)) if awaits_archive(&backup, &resolved) => {}
            Some(occupant) => return Err(occupant.refusal(directory).into()),
            None => {}
        }
    }
    Ok(())
}

/// Whether the plain `backup` may be a tar backup that is being unpacked, with more to come at `resolved`.
fn awaits_archive(backup: &Path, resolved: &Path) -> bool {
    let leads_there = |path: PathBuf| resolve_path(&path).is_ok_and(|it| it == resolved);
    let tablespaces = backup.join(names::TABLESPACE_DIRECTORY);
    let mut links = fs::read_dir(&tablespaces).into_iter().flatten().flatten();
    let is_tablespace =
        resolved.parent() == Some(&tablespaces) || links.any(|link| leads_there(link.path()));
    let is_empty = fs::read_dir(resolved).into_iter().flatten().next().is_none();
    !backup.join(names::MANIFEST).exists()
        || leads_there(backup.join(names::WAL_DIRECTORY))
        || (is_tablespace && is_empty)
}
