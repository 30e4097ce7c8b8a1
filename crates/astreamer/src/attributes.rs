//! Modes and owners, also on shares that have none to set.
//!
//! An SMB share or a FAT disk shows every file with one owner and mode, and may refuse to change
//! them. The functions here accept that. They never accept a refusal that leaves a file more open
//! than it could be, nor any other error.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, RawMode, Stat, Uid};
use rustix::io::Errno;

const GROUP_AND_OTHERS: Mode = Mode::RWXG.union(Mode::RWXO);

/// Whether `error` says that a change is not allowed or not supported, and not that it went wrong.
pub fn is_refusal(error: &io::Error) -> bool {
    let refusals = [Errno::PERM, Errno::ACCESS, Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOSYS];
    Errno::from_io_error(error).is_some_and(|errno| refusals.contains(&errno))
}

/// For a change whose refusal leaves nothing more open than it has to be.
pub(crate) fn unless_refused(changed: rustix::io::Result<()>) -> rustix::io::Result<()> {
    match changed {
        Err(errno) if is_refusal(&errno.into()) => Ok(()),
        changed => changed,
    }
}

/// Creates a file for writing, with `mode` whatever the umask. Fails if it exists.
///
/// Where modes cannot be changed, the file has what the file system made of `mode`.
pub fn create_file(path: &Path, mode: u32) -> io::Result<File> {
    let file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    if mode_of(&fs::fstat(&file)?) != to_mode(mode) {
        unless_refused(fs::fchmod(&file, to_mode(mode)))?;
    }
    Ok(file)
}

/// Creates a directory as [`create_file`] does a file.
pub fn create_directory(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().mode(mode).create(path)?;
    Ok(set_mode_of_new_directory(fs::CWD, path, to_mode(mode))?)
}

/// Follows no link that has taken the directory's place, unless the umask keeps its maker from
/// opening it. That is never so for root.
pub(crate) fn set_mode_of_new_directory(
    parent: BorrowedFd<'_>,
    name: &Path,
    mode: Mode,
) -> rustix::io::Result<()> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    unless_refused(match fs::openat(parent, name, flags, Mode::empty()) {
        Err(Errno::ACCESS) => fs::chmodat(parent, name, mode, AtFlags::empty()),
        opened => fs::fchmod(opened?, mode),
    })
}

/// Gives `mode` to an open directory, whoever made it.
///
/// A refusal is an error if the directory then gives others any access that is neither in `mode`
/// nor forced on every new directory. To tell, one is made in it and removed again.
pub fn set_directory_mode(directory: impl AsFd, mode: u32) -> io::Result<()> {
    let (directory, mode) = (directory.as_fd(), to_mode(mode));
    let refusal = match fs::fchmod(directory, mode).map_err(io::Error::from) {
        Err(error) if is_refusal(&error) => error,
        changed => return changed,
    };
    let excess = mode_of(&fs::fstat(directory)?).intersection(GROUP_AND_OTHERS).difference(mode);
    if excess.is_empty() {
        return Ok(());
    }
    match mode_of_private_directory_in(directory) {
        Ok(forced) if forced.contains(excess) => Ok(()),
        Err(error) if !is_refusal(&error) => Err(error),
        _ => Err(refusal),
    }
}

/// The mode that a new directory gets if it asks to be its owner's alone.
fn mode_of_private_directory_in(parent: BorrowedFd<'_>) -> io::Result<Mode> {
    static PROBES: AtomicU64 = AtomicU64::new(0);
    loop {
        let number = PROBES.fetch_add(1, Ordering::Relaxed);
        let name = format!(".astreamer_probe_{}_{number}", std::process::id());
        match fs::mkdirat(parent, &name, Mode::RWXU) {
            Err(Errno::EXIST) => continue,
            made => made?,
        }
        let status = fs::statat(parent, &name, AtFlags::SYMLINK_NOFOLLOW);
        fs::unlinkat(parent, &name, AtFlags::REMOVEDIR)?;
        return Ok(mode_of(&status?));
    }
}

/// Gives an open file to a user and group.
///
/// A refusal is no error if the file is that user's already, or anyone may read and write it.
pub fn set_owner(file: impl AsFd, uid: u32, gid: u32) -> io::Result<()> {
    let (user, group) = (Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(gid));
    judge_owner(fs::fchown(&file, Some(user), Some(group)), uid, || fs::fstat(&file))
}

/// Does as [`set_owner`] for a name in a directory. A symbolic link is not followed.
pub(crate) fn set_owner_at(
    parent: BorrowedFd<'_>,
    name: &Path,
    uid: u32,
    gid: u32,
) -> io::Result<()> {
    let (user, group) = (Uid::from_raw_unchecked(uid), Gid::from_raw_unchecked(gid));
    let changed = fs::chownat(parent, name, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW);
    judge_owner(changed, uid, || fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW))
}

fn judge_owner(
    changed: rustix::io::Result<()>,
    uid: u32,
    status: impl FnOnce() -> rustix::io::Result<Stat>,
) -> io::Result<()> {
    let refusal = match changed.map_err(io::Error::from) {
        Err(error) if is_refusal(&error) => error,
        changed => return changed,
    };
    let status = status()?;
    let is_usable = status.st_uid == uid || mode_of(&status).contains(Mode::ROTH | Mode::WOTH);
    if is_usable { Ok(()) } else { Err(refusal) }
}

pub(crate) fn to_mode(bits: u32) -> Mode {
    Mode::from_raw_mode(bits as RawMode)
}

fn mode_of(status: &Stat) -> Mode {
    Mode::from_raw_mode(status.st_mode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_is_no_refusal() {
        assert_eq!(unless_refused(Err(Errno::PERM)), Ok(()));
        assert_eq!(unless_refused(Err(Errno::NOTSUP)), Ok(()));
        for errno in [Errno::IO, Errno::NOSPC, Errno::ROFS, Errno::STALE, Errno::NOENT] {
            assert_eq!(unless_refused(Err(errno)), Err(errno));
        }
    }

    #[test]
    fn a_link_in_the_place_of_a_new_directory_is_not_followed() {
        let directory = tempfile::tempdir().unwrap();
        let (other, link) = (directory.path().join("other"), directory.path().join("link"));
        create_directory(&other, 0o750).unwrap();
        std::os::unix::fs::symlink(&other, &link).unwrap();
        set_mode_of_new_directory(fs::CWD, &link, Mode::RWXU).unwrap_err();
        assert_eq!(mode_of(&fs::stat(&other).unwrap()) & to_mode(0o777), to_mode(0o750));
    }

    #[test]
    fn a_refused_owner_is_accepted_only_if_that_user_can_use_the_file() {
        let file = tempfile::tempfile().unwrap();
        let judge = |errno, uid| judge_owner(Err(errno), uid, || fs::fstat(&file)).is_ok();
        let own = fs::fstat(&file).unwrap().st_uid;
        fs::fchmod(&file, to_mode(0o644)).unwrap();
        assert!(judge(Errno::PERM, own));
        assert!(!judge(Errno::PERM, own + 1));
        fs::fchmod(&file, to_mode(0o666)).unwrap();
        assert!(judge(Errno::PERM, own + 1));
        assert!(!judge(Errno::IO, own));
    }
}
