//! Makes a system call fail, as a container's profile does, for this thread and those it starts.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_int, c_long, sock_filter};

const NUMBER: u32 = 0;
const SECOND_ARGUMENT: u32 = if cfg!(target_endian = "little") { 24 } else { 28 };
const FOURTH_ARGUMENT: u32 = SECOND_ARGUMENT + 16;

pub fn refuse(call: c_long, errno: c_int) {
    install(&[(NUMBER, call as u32)], errno);
}

pub fn refuse_fcntl(command: c_int, errno: c_int) {
    install(&[(NUMBER, libc::SYS_fcntl as u32), (SECOND_ARGUMENT, command as u32)], errno);
}

pub fn refuse_statx_mask(mask: u32, errno: c_int) {
    install(&[(NUMBER, libc::SYS_statx as u32), (FOURTH_ARGUMENT, mask)], errno);
}

/// Makes passing the file size limit an error instead of the end of the process.
pub fn ignore_size_signal() {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Refuses calls in which the word at each offset of `seccomp_data` has the given value.
fn install(conditions: &[(u32, u32)], errno: c_int) {
    let op = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = Vec::new();
    for (index, &(offset, value)) in conditions.iter().enumerate() {
        let to_allow = 2 * (conditions.len() - index) as u8 - 1;
        filter.push(op(BPF_LD | BPF_W | BPF_ABS, offset, 0));
        filter.push(op(BPF_JMP | BPF_JEQ | BPF_K, value, to_allow));
    }
    filter.push(op(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32, 0));
    filter.push(op(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };

    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel copies the program, which outlives the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}
