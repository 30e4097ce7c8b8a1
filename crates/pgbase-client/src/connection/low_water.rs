//! `SO_RCVLOWAT`, which neither socket2 nor rustix offers.

#![allow(unsafe_code, reason = "one setsockopt call")]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

/// Makes reads wait until `bytes` have arrived, or until their timeout.
pub(super) fn set_receive_low_water(socket: impl AsFd, bytes: usize) -> io::Result<()> {
    let value = libc::c_int::try_from(bytes).unwrap_or(libc::c_int::MAX);
    let (descriptor, length) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    let pointer = (&raw const value).cast();
    // SAFETY: the descriptor is borrowed for the call, and the pointer and length describe one live int.
    let status = unsafe {
        libc::setsockopt(descriptor, libc::SOL_SOCKET, libc::SO_RCVLOWAT, pointer, length)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
