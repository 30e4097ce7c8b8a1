//! Tablespaces lie outside the full backup's directory, and a copy of that still links to the
//! original's. So each is changed only where a mapping says.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use astreamer::{OpenWriter, StdWriter};
use fileclone::Copier;
use pgbase_core::{CancelToken, Error, Result, TablespaceMapping, resolve_path};

use super::directory::{BackupDirectory, kind_of};
use super::preflight;
use crate::combine::CombineError;
use crate::combine::assemble::transfer_failed;
use crate::combine::input::Input;
use crate::combine::layout::{check_apart, check_empty, new_location, warn_of_unused};
use crate::combine::plain::PlainCombine;
use crate::combine::tree::{SCRATCH, exists};

/// A tablespace's link, relative to the full backup, and where that is to lead.
pub(super) type Placement = (PathBuf, PathBuf);

/// The tablespaces that need an empty place.
#[derive(Default)]
pub(super) struct Placements {
    /// Those that the full backup lacks.
    pub new: Vec<Placement>,
    /// Those of the full backup that are copied, and rolled forward in the copy.
    pub copied: Vec<Placement>,
}

/// The mapping that allows changes where `link` leads.
pub(super) fn naming<'a>(
    link: &Path,
    mappings: &'a [TablespaceMapping],
) -> Result<Option<&'a TablespaceMapping>> {
    let real = resolve_path(link)?;
    for mapping in mappings {
        if resolve_path(mapping.new_location())? == real {
            return Ok(Some(mapping));
        }
    }
    Ok(None)
}

/// Finds out from the mappings what happens to each tablespace. Writes nothing.
pub(super) fn place(target: &BackupDirectory, run: &PlainCombine<'_>) -> Result<Placements> {
    let (mappings, backups) = (&run.combine.mappings, &run.chain.backups);
    let (mut placements, mut used) = (Placements::default(), Vec::new());
    for relative in target.relative_links()? {
        let link = target.root.join(&relative);
        if let Some(mapping) = naming(&link, mappings)? {
            check_unshared(&link)?;
            used.push(mapping);
        } else if run.tree.directories.contains(&relative) {
            let target =
                fs::read_link(&link).map_err(|it| Error::file("read the link", &link, it))?;
            let in_newest = run.tree.tablespaces.iter().find(|space| space.link == relative);
            let location = resolve_path(&link)?;
            let names = [&target, &location].into_iter().chain(in_newest.map(|it| &it.location));
            let mapping = names.rev().find_map(|old| mappings.iter().find(|it| it.matches(old)));
            let mapping = mapping.ok_or(CombineError::OutsideTablespace { link, location })?;
            placements.copied.push((relative, mapping.new_location().into()));
            used.push(mapping);
        }
    }
    for space in &run.tree.tablespaces {
        if kind_of(&target.root.join(&space.link))?.is_none() {
            placements.new.push((space.link.clone(), new_location(space, mappings, backups)?));
            used.extend(mappings.iter().find(|mapping| mapping.matches(&space.location)));
        }
    }
    warn_of_unused(mappings, |mapping| used.contains(&mapping), &run.combine.context);
    let all = placements.new.iter().chain(&placements.copied);
    check_apart(all.map(|(_, location)| location), backups)?;
    placements.new.iter().try_for_each(|(_, location)| check_empty(location))?;
    placements.copied.iter().try_for_each(|(_, location)| check_free_for_copy(location))?;
    Ok(placements)
}

/// `cp -al` gives a tablespace's link a second name, but not the files behind it.
fn check_unshared(link: &Path) -> Result<()> {
    let entry = link.symlink_metadata().map_err(|cause| Error::file("inspect", link, cause))?;
    if entry.nlink() > 1 {
        let problem = "another backup shares this tablespace; map it to an empty directory";
        return Err(CombineError::invalid(link, problem));
    }
    Ok(())
}

/// Fails unless `location` is absent, empty, or holds a copy that was left unfinished.
fn check_free_for_copy(location: &Path) -> Result<()> {
    if exists(&location.join(SCRATCH))? { Ok(()) } else { check_empty(location) }
}

/// Copies a tablespace, and then turns its link to the copy. The full backup is whole throughout.
pub(super) fn copy(
    target: &mut BackupDirectory,
    (link, location): &Placement,
    copier: &Copier,
    cancel: &CancelToken,
) -> Result<()> {
    let (link, marker) = (target.root.join(link), location.join(SCRATCH));
    target.claim_location(location, check_free_for_copy)?;
    if !exists(&marker)? {
        target.write_file(&marker, &[])?;
    }
    target.sync_path(location)?;
    clear(location)?;
    let copied = copy_tree(target, &link, location, copier, cancel)
        .and_then(|()| target.sync_tree(location, cancel))
        .and_then(|()| preflight::check_no_server_ran(&target.root));
    if copied.is_err() {
        // The cause of the failure matters more, and the marker lets the next attempt clear up.
        let _ = clear(location).and_then(|()| remove_file(&marker));
        return copied;
    }

    let next = link.with_file_name(SCRATCH);
    // If an earlier attempt's cannot be removed, creating ours fails.
    let _ = fs::remove_file(&next);
    symlink(location, &next).map_err(|cause| Error::file("create", &next, cause))?;
    target.give_link(&next)?;
    fs::rename(&next, &link).map_err(|cause| Error::file("rename", &next, cause))?;
    link.parent().map_or(Ok(()), |directory| target.sync_path(directory))?;
    remove_file(&marker)?;
    target.sync_path(location)
}

/// Removes all from `location` but its marker.
fn clear(location: &Path) -> Result<()> {
    for path in entries(location)? {
        if kind_of(&path)?.is_some_and(|kind| kind.is_dir()) {
            fs::remove_dir_all(&path).map_err(|cause| Error::file("remove", &path, cause))?;
        } else {
            remove_file(&path)?;
        }
    }
    Ok(())
}

fn copy_tree(
    target: &BackupDirectory,
    from: &Path,
    to: &Path,
    copier: &Copier,
    cancel: &CancelToken,
) -> Result<()> {
    let mut pending = vec![(from.to_owned(), to.to_owned())];
    while let Some((from, to)) = pending.pop() {
        for original in entries(&from)? {
            cancel.check()?;
            let copy = to.join(original.file_name().unwrap_or_default());
            let entry = original.symlink_metadata();
            let entry = entry.map_err(|cause| Error::file("inspect", &original, cause))?;
            if entry.is_dir() {
                target.create_directory(&copy, entry.mode())?;
                pending.push((original, copy));
                continue;
            }
            let input = Input::open(original, None, cancel)?;
            let file = target.create_file(&copy, input.mode)?;
            let copied = copier.copy_file(input.local()?, &file);
            copied.map_err(|cause| transfer_failed("copy", &input.path, &copy, cause))?;
            StdWriter.close(file, &copy)?;
        }
    }
    Ok(())
}

/// The paths in `directory`, without a marker.
fn entries(directory: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>());
    let mut paths = paths.map_err(|cause| Error::file("read directory", directory, cause))?;
    paths.retain(|path| !path.ends_with(SCRATCH));
    Ok(paths)
}

fn remove_file(path: &Path) -> Result<()> {
    fs::remove_file(path).map_err(|cause| Error::file("remove", path, cause))
}
