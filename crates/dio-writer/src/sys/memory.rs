//! Aligned buffers, cut from anonymous mappings so that untouched ones cost nothing.

use std::ffi::c_void;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{io, ptr, slice};

use rustix::mm::{self, MapFlags, ProtFlags};

const HUGE_PAGE: usize = 2 << 20;

struct Mapping {
    start: *mut c_void,
    len: usize,
}

// SAFETY: the mapping is plain memory, and its bytes are reached only through `Buffer`s.
unsafe impl Send for Mapping {}
// SAFETY: as above; a shared `Mapping` gives no access of its own.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize) -> io::Result<Arc<Self>> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)? };
        // A fork would make the pages copy-on-write, and older kernels would then go on writing
        // files from the child's copy. See open(2) on `O_DIRECT`.
        #[cfg(all(target_os = "linux", not(pgbase_portable)))]
        // SAFETY: the range is the new mapping. A forked child has none of the ring's threads, so
        // it can have no use for it.
        let _ = unsafe { mm::madvise(start, len, mm::Advice::LinuxDontFork) };
        Ok(Arc::new(Self { start, len }))
    }

    /// Huge pages make a write one segment to pin and send instead of hundreds. Only a hint.
    fn prefer_huge_pages(&self, len: usize) {
        debug_assert!(len <= self.len);
        #[cfg(all(target_os = "linux", not(pgbase_portable)))]
        // SAFETY: the range begins this mapping, and the advice does not change any contents.
        let _ = unsafe { mm::madvise(self.start, len, mm::Advice::LinuxHugepage) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every `Buffer` holds the mapping, so none is left.
        let _ = unsafe { mm::munmap(self.start, self.len) };
    }
}

/// Sole access to a page-aligned part of a mapping. Moving it does not move the bytes.
pub(crate) struct Buffer {
    mapping: Arc<Mapping>,
    offset: usize,
    len: usize,
    is_spare: bool,
}

impl Buffer {
    /// A ring's buffers, each of `size` bytes. Those after the first are aligned if that is whole pages.
    pub fn ring(count: u16, size: usize) -> io::Result<Vec<Self>> {
        let total = size.checked_mul(count.into()).and_then(|total| total.checked_add(HUGE_PAGE));
        let mapping = Mapping::new(total.ok_or(io::ErrorKind::OutOfMemory)?)?;
        let first = mapping.start.addr().next_multiple_of(HUGE_PAGE) - mapping.start.addr();
        let used = size * usize::from(count);
        if used >= HUGE_PAGE {
            // A huge page that reached past the last buffer would cost memory that nothing uses.
            mapping.prefer_huge_pages(first + used);
        }
        let buffer = |slot| Self {
            mapping: Arc::clone(&mapping),
            offset: first + usize::from(slot) * size,
            len: size,
            is_spare: false,
        };
        Ok((0..count).map(buffer).collect())
    }

    /// A buffer outside the ring, freed when dropped.
    pub fn spare(len: usize) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::new(len)?, offset: 0, len, is_spare: true })
    }

    pub fn is_spare(&self) -> bool {
        self.is_spare
    }

    /// Keeps the memory mapped for good, for when the kernel may never let go of it.
    #[cfg(all(target_os = "linux", not(pgbase_portable)))]
    pub fn leak_mapping(&self) {
        std::mem::forget(Arc::clone(&self.mapping));
    }

    fn start(&self) -> *mut u8 {
        self.mapping.start.cast::<u8>().wrapping_add(self.offset)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in the live, zero-initialised mapping and overlaps no other buffer.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes other borrows of this range.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

#[cfg(all(test, target_os = "linux", not(pgbase_portable)))]
mod tests {
    use super::*;

    #[test]
    fn no_buffer_is_shared_with_a_forked_child() {
        let buffers = [Buffer::ring(1, 4096).unwrap().remove(0), Buffer::spare(4096).unwrap()];
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let range = |line: &str| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
        };
        for buffer in buffers {
            let is_ours = |line| range(line).is_some_and(|it| it.contains(&buffer.start().addr()));
            let mut ours = maps.lines().skip_while(|line| !is_ours(line));
            let flags = ours.find(|line| line.starts_with("VmFlags:")).unwrap();
            assert!(flags.split(' ').any(|flag| flag == "dc"), "{flags}");
        }
    }
}
