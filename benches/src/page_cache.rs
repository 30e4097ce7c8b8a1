//! Asks the kernel how much of a file it holds in memory.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use rustix::mm::{self, MapFlags, ProtFlags};

/// The kernel answers truly only for a file that this user owns or could write.
pub fn resident_bytes(file: &File) -> io::Result<u64> {
    let length = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
    if length == 0 {
        return Ok(0);
    }
    let page = rustix::param::page_size();
    let mut states = vec![0_u8; length.div_ceil(page)];
    // SAFETY: the kernel chooses the address, and the mapping can be neither read nor written.
    let map = unsafe {
        mm::mmap(std::ptr::null_mut(), length, ProtFlags::empty(), MapFlags::SHARED, file, 0)?
    };
    // SAFETY: the range is mapped, and `states` has a byte for each of its pages.
    let status = unsafe { libc::mincore(map, length, states.as_mut_ptr()) };
    let answered = if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    // SAFETY: this is the mapping made above, and nothing refers to it.
    unsafe { mm::munmap(map, length)? };
    answered?;
    let resident = states.iter().filter(|&state| state & 1 != 0).count();
    Ok((resident * page).min(length) as u64)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use rustix::fs::{MemfdFlags, memfd_create};

    use super::resident_bytes;

    #[test]
    fn written_pages_count_and_holes_do_not() {
        let file = File::from(memfd_create("sparse", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(64 << 20).unwrap();
        assert_eq!(resident_bytes(&file).unwrap(), 0);
        // A whole huge page, in case the system uses them here.
        file.write_all_at(&vec![1; 2 << 20], 2 << 20).unwrap();
        assert_eq!(resident_bytes(&file).unwrap(), 2 << 20);
    }
}
