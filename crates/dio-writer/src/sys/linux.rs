//! Direct I/O, preallocation and write-back control on Linux.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::fs::{self, Advice, AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::io::retry_on_intr;

use super::{Capabilities, block_size};

// From statfs(2).
const BTRFS: u32 = 0x9123_683e;
const CIFS: u32 = 0xff53_4d42;
const EXT4: u32 = 0xef53;
const FUSE: u32 = 0x6573_5546;
const NFS: u32 = 0x6969;
const SMB: u32 = 0x517b;
const SMB2: u32 = 0xfe53_4d42;
const TMPFS: u32 = 0x0102_1994;
const XFS: u32 = 0x5846_5342;

pub(crate) fn probe(file: &File) -> Capabilities {
    match fs::fstatfs(file).ok().and_then(|stats| unsuited(stats.f_type as u32)) {
        Some(reason) => Capabilities { against_direct: Some(reason), preallocate: false },
        None => Capabilities { against_direct: alignment_problem(file), preallocate: true },
    }
}

/// Why a type of file system gets neither direct writes nor preallocation by default.
fn unsuited(magic: u32) -> Option<&'static str> {
    match magic {
        BTRFS => Some("preallocating on btrfs would turn its compression off"),
        CIFS | SMB | SMB2 => Some("CIFS is a network file system"),
        FUSE => Some("direct I/O is unreliable on FUSE"),
        NFS => Some("NFS is a network file system"),
        TMPFS => Some("tmpfs lives in the page cache"),
        _ => None,
    }
}

fn alignment_problem(file: &File) -> Option<&'static str> {
    let stats = fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    match stats.filter(|stats| stats.stx_mask & StatxFlags::DIOALIGN.bits() != 0) {
        None => Some("the kernel gives no direct I/O alignment for this file system"),
        Some(stats) if stats.stx_dio_offset_align == 0 => {
            Some("the file system does not support direct I/O")
        }
        Some(stats) => {
            let needed = stats.stx_dio_offset_align.max(stats.stx_dio_mem_align) as usize;
            (needed > block_size()).then_some("direct I/O here needs more than page alignment")
        }
    }
}

pub(crate) fn set_direct(file: &File, direct: bool) -> io::Result<()> {
    let mut flags = fs::fcntl_getfl(file)?;
    flags.set(OFlags::DIRECT, direct);
    Ok(fs::fcntl_setfl(file, flags)?)
}

pub(crate) fn is_direct(flags: OFlags) -> bool {
    flags.contains(OFlags::DIRECT)
}

/// Allocates `range` and grows the file over it, so that writes there do not extend the file.
pub(crate) fn preallocate(file: &File, range: Range<u64>) -> io::Result<()> {
    let len = range.end - range.start;
    Ok(retry_on_intr(|| fs::fallocate(file, FallocateFlags::empty(), range.start, len))?)
}

/// Starts writing out cached data. An empty range means everything from its start.
pub(crate) fn start_write_back(file: &File, range: Range<u64>) -> io::Result<()> {
    sync_file_range(file, range, libc::SYNC_FILE_RANGE_WRITE)
}

/// Waits until cached data is written out, then drops it. An empty range is as above.
///
/// The kernel reports a failed write-back once, so an error here is one that a later `fsync` will
/// not repeat: it must fail the file.
pub(crate) fn evict(file: &File, range: Range<u64>) -> io::Result<()> {
    let wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE
        | libc::SYNC_FILE_RANGE_WRITE
        | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    sync_file_range(file, range.clone(), wait)?;
    drop_clean_pages(file, range);
    Ok(())
}

pub(crate) fn drop_clean_pages(file: &File, range: Range<u64>) {
    let len = NonZeroU64::new(range.end - range.start);
    let _ = fs::fadvise(file, range.start, len, Advice::DontNeed);
}

/// Not rustix's, which also reads the vDSO, and so crashes under valgrind, which unmaps that.
pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointer. It cannot fail for this name.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Whether `syncfs` is as good as a sync of each file. Before Linux 5.8 it reported no failed
/// write, and before 5.17 no failure of the file system's own part.
pub(crate) fn can_sync_file_system(file: &File) -> bool {
    version_of(&rustix::system::uname().release().to_string_lossy()) >= Some((5, 17))
        && fs::fstatfs(file).is_ok_and(|stats| matches!(stats.f_type as u32, BTRFS | EXT4 | XFS))
}

fn version_of(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

pub(crate) fn sync_file_system(file: &File) -> io::Result<()> {
    fs::syncfs(file)?;
    // ext4 without a journal writes its last metadata after it has flushed the device.
    file.sync_all()
}

fn sync_file_range(file: &File, range: Range<u64>, flags: libc::c_uint) -> io::Result<()> {
    let (start, len) = (range.start as _, (range.end - range.start) as _);
    // SAFETY: the call takes no pointer, and `file` keeps the descriptor open.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, flags) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        // Sandboxes lack the call, or some of its flags. Only the size of the cache depends on it.
        Some(libc::ENOSYS | libc::EPERM | libc::EINVAL | libc::EOPNOTSUPP) => Ok(()),
        _ => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        assert_eq!(version_of("5.4.0-216-generic"), Some((5, 4)));
        assert_eq!(version_of("6.12-rc1"), Some((6, 12)));
        assert_eq!(version_of("unknown"), None);
    }

    #[test]
    fn remote_and_user_space_file_systems_are_buffered() {
        assert!(unsuited(libc::NFS_SUPER_MAGIC as u32).unwrap().contains("NFS"));
        assert!(unsuited(libc::FUSE_SUPER_MAGIC as u32).unwrap().contains("FUSE"));
        for signature in [b"\xffSMB", b"\xfeSMB"] {
            assert!(unsuited(u32::from_be_bytes(*signature)).unwrap().contains("CIFS"));
        }
        assert_eq!(unsuited(libc::EXT4_SUPER_MAGIC as u32), None);
    }
}
