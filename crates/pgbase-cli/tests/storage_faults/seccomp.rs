//! Holds a child process at chosen system calls, and lets the test answer in the kernel's place.
//!
//! strace counts calls for each thread, so it cannot fail just one call of a program with many.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};
use libc::{seccomp_notif, seccomp_notif_resp};

const POLL_TIMEOUT_MILLISECONDS: i32 = 5;

pub struct Listener(OwnedFd);

impl Listener {
    /// From now on, the calling thread and its children wait for an answer to each of `calls`.
    pub fn install(calls: &[c_long]) -> io::Result<Self> {
        let op = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
        let mut filter = vec![op(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
        for &call in calls {
            filter.push(op(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1));
            filter.push(op(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0));
        }
        filter.push(op(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // With the second flag, no signal but a fatal one undoes a call that is being answered.
        let flags =
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        // SAFETY: the first call takes no pointer, and the kernel copies the program in the second.
        let descriptor = unsafe {
            libc::syscall(
                libc::SYS_prctl,
                libc::PR_SET_NO_NEW_PRIVS,
                1_usize,
                0_usize,
                0_usize,
                0_usize,
            );
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                flags,
                &raw const program,
            )
        };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }))
    }

    /// The next call that is held, if one comes soon.
    pub fn next(&self) -> Option<seccomp_notif> {
        let mut poll = libc::pollfd { fd: self.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: all zeros are a valid notification, and each call gets the type that it writes.
        unsafe {
            let mut call: seccomp_notif = std::mem::zeroed();
            libc::poll(&raw mut poll, 1, POLL_TIMEOUT_MILLISECONDS);
            let is_received = poll.revents & libc::POLLIN != 0
                && libc::ioctl(poll.fd, request::<seccomp_notif>(0), &raw mut call) == 0;
            is_received.then_some(call)
        }
    }

    /// Ends a call with a value or an error number, or with `None` has the kernel make it.
    pub fn answer(&self, call: &seccomp_notif, result: Option<Result<usize, i32>>) {
        let (val, error, flags) = match result {
            None => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Some(Ok(value)) => (value as i64, 0, 0),
            Some(Err(errno)) => (0, -errno, 0),
        };
        let mut answer = seccomp_notif_resp { id: call.id, val, error, flags };
        // SAFETY: the call gets the type that it reads. It fails only if the caller has died.
        unsafe {
            libc::ioctl(self.0.as_raw_fd(), request::<seccomp_notif_resp>(1), &raw mut answer)
        };
    }
}

/// The listener's `ioctl` of this number, from seccomp_unotify(2).
fn request<T>(number: u8) -> libc::Ioctl {
    rustix::ioctl::opcode::read_write::<T>(b'!', number) as libc::Ioctl
}
