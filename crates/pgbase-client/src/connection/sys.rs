//! What neither socket2 nor the standard library offers.

#![allow(unsafe_code, reason = "socket options and the user database")]

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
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

/// The user that runs the other end of a Unix socket.
pub(super) fn peer_user_name(socket: impl AsFd) -> io::Result<Vec<u8>> {
    let user = peer_user(socket)?;
    let (mut entry, mut strings) = (MaybeUninit::uninit(), vec![0; 64 << 10]);
    let mut found = std::ptr::null_mut();
    // SAFETY: every pointer is to live storage of the type and length that the call expects.
    let status = unsafe {
        libc::getpwuid_r(user, entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found)
    };
    if status != 0 {
        return Err(io::Error::from_raw_os_error(status));
    }
    if found.is_null() {
        return Err(io::Error::other(format!("requirepeer: the server's user {user} has no name")));
    }
    // SAFETY: on success `found` points to `entry`, whose name is a C string inside `strings`.
    Ok(unsafe { CStr::from_ptr((*found).pw_name) }.to_bytes().into())
}

#[cfg(target_os = "linux")]
fn peer_user(socket: impl AsFd) -> io::Result<libc::uid_t> {
    let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
    let (descriptor, mut length) = (socket.as_fd().as_raw_fd(), size_of_val(&peer) as _);
    let pointer = (&raw mut peer).cast();
    // SAFETY: the descriptor is borrowed for the call, and the pointer and length describe `peer`.
    let status = unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED, pointer, &mut length)
    };
    if status == 0 { Ok(peer.uid) } else { Err(io::Error::last_os_error()) }
}

#[cfg(not(target_os = "linux"))]
fn peer_user(socket: impl AsFd) -> io::Result<libc::uid_t> {
    let (mut user, mut group) = (!0, !0);
    // SAFETY: the descriptor is borrowed for the call, and both pointers are to live integers.
    let status = unsafe { libc::getpeereid(socket.as_fd().as_raw_fd(), &mut user, &mut group) };
    if status == 0 { Ok(user) } else { Err(io::Error::last_os_error()) }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::connection::transport::with_ticks;

    /// Linux keeps a blocked signal pending for its thread, even if the program ignores it.
    fn raises_sigpipe(call: impl FnOnce() + Send + 'static) -> bool {
        let watch = || {
            let mut set = MaybeUninit::zeroed();
            // SAFETY: `set` is live and empty, and only this thread's mask changes.
            unsafe {
                libc::sigaddset(set.as_mut_ptr(), libc::SIGPIPE);
                libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
            }
            call();
            // SAFETY: `set` is live and initialised.
            unsafe {
                libc::sigpending(set.as_mut_ptr());
                libc::sigismember(set.as_ptr(), libc::SIGPIPE) == 1
            }
        };
        std::thread::spawn(watch).join().unwrap()
    }

    #[test]
    fn writing_to_a_lost_connection_raises_no_signal() {
        let lost = || socket2::Socket::from(UnixStream::pair().unwrap().0);
        assert!(raises_sigpipe(move || drop(lost().send(b"x").unwrap_err())));
        let mut transport = with_ticks(lost()).unwrap();
        assert!(!raises_sigpipe(move || drop(transport.write(b"x").unwrap_err())));
    }
}
