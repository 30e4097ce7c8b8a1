//! What the kernel can be asked and told about the page cache. Elsewhere than on Linux, nothing.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;

#[derive(Clone, Copy)]
pub(super) enum Hint {
    Sequential,
    Random,
    /// Start reading, and do not wait.
    WillNeed,
    /// Drop what is cached and clean.
    DontNeed,
}

pub(super) use imp::{advise, read_uncached, uncached_ranges};

#[cfg(all(target_os = "linux", not(pgbase_portable)))]
#[allow(unsafe_code)]
mod imp {
    use std::num::NonZeroU64;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::MetadataExt;
    use std::ptr::null_mut;

    use rustix::fs::Advice;
    use rustix::io::ReadWriteFlags;

    use super::*;

    /// An empty range stands for the whole file.
    pub fn advise(file: &File, range: Range<u64>, hint: Hint) {
        let advice = match hint {
            Hint::Sequential => Advice::Sequential,
            Hint::Random => Advice::Random,
            Hint::WillNeed => Advice::WillNeed,
            Hint::DontNeed => Advice::DontNeed,
        };
        let length = NonZeroU64::new(range.end - range.start);
        let _only_a_hint = rustix::fs::fadvise(file, range.start, length, advice);
    }

    /// Reads, and has the kernel drop the pages that it had to fetch. Needs Linux 6.14.
    pub fn read_uncached(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        const RWF_DONTCACHE: ReadWriteFlags = ReadWriteFlags::from_bits_retain(0x80);
        Ok(rustix::io::preadv2(file, &mut [io::IoSliceMut::new(buffer)], offset, RWF_DONTCACHE)?)
    }

    /// The parts of a file that are not in the page cache, ascending and in whole pages; `None` if
    /// the kernel will not say.
    pub fn uncached_ranges(file: &File, status: &Metadata) -> Option<Vec<Range<u64>>> {
        const WINDOW: u64 = 256 << 20;
        // Anyone else is told that everything is cached.
        let user = rustix::process::geteuid();
        if !user.is_root() && user.as_raw() != status.uid() {
            return None;
        }
        // SAFETY: it only reads a constant.
        let page = u64::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok()?;
        let mut ranges = Vec::<Range<u64>>::new();
        for offset in (0..status.len()).step_by(WINDOW as usize) {
            let states = residency(file, offset, (status.len() - offset).min(WINDOW), page)?;
            let mut at = offset;
            for run in states.chunk_by(|a, b| a & 1 == b & 1) {
                let end = at + run.len() as u64 * page;
                match ranges.last_mut() {
                    _ if run[0] & 1 == 1 => {}
                    Some(last) if last.end == at => last.end = end,
                    _ => ranges.push(at..end),
                }
                at = end;
            }
        }
        Some(ranges)
    }

    /// A byte for each page, whose lowest bit says whether it is cached.
    fn residency(file: &File, offset: u64, length: u64, page: u64) -> Option<Vec<u8>> {
        let mut states = vec![0; length.div_ceil(page) as usize];
        let (offset, length, fd) = (offset.try_into().ok()?, length as usize, file.as_raw_fd());
        // SAFETY: the mapping is new and allows no access, so it aliases nothing and a truncation of
        // the file cannot fault. `states` has the byte for each of its pages that `mincore` writes.
        let outcome = unsafe {
            let map = libc::mmap(null_mut(), length, libc::PROT_NONE, libc::MAP_SHARED, fd, offset);
            if map == libc::MAP_FAILED {
                return None;
            }
            let outcome = libc::mincore(map, length, states.as_mut_ptr());
            libc::munmap(map, length);
            outcome
        };
        (outcome == 0).then_some(states)
    }
}

#[cfg(any(not(target_os = "linux"), pgbase_portable))]
mod imp {
    use super::*;

    pub fn advise(_: &File, _: Range<u64>, _: Hint) {}

    pub fn read_uncached(_: &File, _: &mut [u8], _: u64) -> io::Result<usize> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn uncached_ranges(_: &File, _: &Metadata) -> Option<Vec<Range<u64>>> {
        None
    }
}
