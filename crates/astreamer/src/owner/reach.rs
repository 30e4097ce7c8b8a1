//! Finds a directory for root, without letting another user's link choose it.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::entries::open_directory;
use crate::member_path::as_path;
use crate::{Error, ErrorKind, Result};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// These end a path. After any other error, a directory further up would pass for the last one.
const OBSTACLES: [Errno; 4] = [Errno::NOENT, Errno::NOTDIR, Errno::ACCESS, Errno::NAMETOOLONG];

/// Over NFS, root may be allowed to pass through a directory and not to read it.
#[cfg(all(target_os = "linux", not(pgbase_portable)))]
const PASS_THROUGH: OFlags = OFlags::PATH;
#[cfg(not(all(target_os = "linux", not(pgbase_portable))))]
const PASS_THROUGH: OFlags = OFlags::RDONLY;

/// The last directory along a path that exists.
pub(super) struct Reached {
    /// It serves only as the start of other paths.
    directory: OwnedFd,
    pub status: Stat,
    /// Why the rest of the path could not be opened, if there is any.
    obstacle: Option<Errno>,
}

impl Reached {
    pub fn open(&self) -> rustix::io::Result<OwnedFd> {
        open_directory(&self.directory, ".".as_ref())
    }

    /// Fails unless the whole path exists.
    pub fn open_whole(&self) -> rustix::io::Result<OwnedFd> {
        self.obstacle.map_or_else(|| self.open(), Err)
    }
}

/// Follows `path` one name at a time, so that no link can be slipped in behind the check.
///
/// Fails if a link of any user but root is on the way, and the
/// directory is not that user's.
pub(super) fn reach(path: &Path) -> Result<Reached> {
    let failed = |errno| Error::file("inspect", path, errno);
    let flags = PASS_THROUGH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut directory = fs::open("/", flags, Mode::empty()).map_err(failed)?;
    let absolute = std::path::absolute(path).map_err(|it| Error::file("resolve", path, it))?;
    let mut names: Vec<_> = absolute.iter().rev().map(OsString::from).collect();
    let (mut so_far, mut links, mut obstacle) = (PathBuf::new(), Vec::new(), None);
    while let Some(name) = names.pop() {
        let errno = match fs::openat(&directory, &name, flags, Mode::empty()) {
            Ok(next) => {
                directory = next;
                so_far.push(name);
                continue;
            }
            Err(errno) => errno,
        };
        let entry = match fs::statat(&directory, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(errno) if !OBSTACLES.contains(&errno) => return Err(failed(errno)),
            entry => entry.ok(),
        };
        let Some(link) = entry.filter(|it| FileType::from_raw_mode(it.st_mode).is_symlink()) else {
            if !OBSTACLES.contains(&errno) {
                return Err(failed(errno));
            }
            obstacle = Some(errno);
            break;
        };
        if links.len() == MAX_LINKS {
            return Err(failed(Errno::LOOP));
        }
        let target = fs::readlinkat(&directory, &name, Vec::new()).map_err(failed)?;
        names.extend(as_path(target.as_bytes()).iter().rev().map(OsString::from));
        links.push((link.st_uid, so_far.join(name)));
    }
    let status = fs::fstat(&directory).map_err(failed)?;
    match links.into_iter().find(|(user, _)| ![0, status.st_uid].contains(user)) {
        Some((_, link)) => Err(Error::new(
            ErrorKind::Denied,
            format!(
                "{link:?} is another user's symbolic link, and root does not follow it to \
                 {so_far:?}, which is not that user's; name the directory without the link"
            ),
        )),
        None => Ok(Reached { directory, status, obstacle }),
    }
}
