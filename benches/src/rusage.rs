//! The kernel's account of what child processes used.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;

/// CPU seconds (user and system) of all descendants that were waited for, and the peak resident
/// bytes of the largest.
pub fn of_children() -> io::Result<(f64, f64)> {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is valid for a write of one `rusage`.
    if unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the struct holds only integers, which were zeroed and then filled in.
    let usage = unsafe { usage.assume_init() };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let unit = if cfg!(target_vendor = "apple") { 1.0 } else { 1024.0 };
    Ok((seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_maxrss as f64 * unit))
}
