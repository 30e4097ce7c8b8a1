//! Keeps root from restoring for a user what that user may not read.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pgbase_core::{CancelToken, Error, ErrorKind, Result};
use rustix::io::Errno;

/// For root, fails if a backup in another user's directory holds a link to what is not that user's.
/// The user would get a copy of it with the output.
pub(super) fn check(backup: &Path, cancel: &CancelToken) -> Result<()> {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root || !follow(backup)?.is_some_and(|it| it.is_dir() && it.uid() != 0) {
        return Ok(());
    }
    // Each with whether a link has led to it. Only the WAL and the tablespaces are read through one.
    let mut directories = vec![(backup.to_owned(), false)];
    while let Some((directory, is_linked)) = directories.pop() {
        let unreadable = |cause| Error::file("read directory", &directory, cause);
        for entry in fs::read_dir(&directory).map_err(unreadable)? {
            cancel.check()?;
            let entry = entry.map_err(unreadable)?;
            let kind = entry.file_type().map_err(unreadable)?;
            if kind.is_dir() {
                directories.push((entry.path(), is_linked));
            }
            if !kind.is_symlink() {
                continue;
            }
            let Some(target) = follow(&entry.path())? else { continue };
            let user = entry.metadata().map_err(unreadable)?.uid();
            if user != 0 && user != target.uid() {
                let reason = format!(
                    "{:?} is another user's symbolic link, and root does not follow it to what is \
                     not that user's; remove the link, or restore as that user",
                    entry.path()
                );
                return Err(Error::new(ErrorKind::Denied, reason));
            }
            if target.is_dir() && !is_linked {
                directories.push((entry.path(), true));
            }
        }
    }
    Ok(())
}

/// What `path` leads to, unless it leads nowhere.
pub(super) fn follow(path: &Path) -> Result<Option<fs::Metadata>> {
    let nowhere = [Errno::NOENT, Errno::NOTDIR, Errno::LOOP];
    match fs::metadata(path) {
        Ok(status) => Ok(Some(status)),
        Err(cause) if Errno::from_io_error(&cause).is_some_and(|it| nowhere.contains(&it)) => {
            Ok(None)
        }
        Err(cause) => Err(Error::file("inspect", path, cause)),
    }
}
