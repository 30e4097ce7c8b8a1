//! The system calls that matter to storage, and which file each one is about.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use libc::{c_long, seccomp_notif};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    /// Of a new file, directory or link.
    Create,
    Write,
    Truncate,
    Allocate,
    /// Of a mode or an owner.
    Permit,
    WriteBack,
    Sync,
    SyncFs,
    /// Of a file that is open for writing.
    Close,
    Rename,
    Remove,
    Open,
    Inspect,
    List,
    Read,
    StartThread,
    StartUring,
}

/// Where a call has its file.
#[derive(Clone, Copy)]
enum Subject {
    /// A descriptor in this argument.
    Descriptor(usize),
    /// A path in this argument.
    Name(usize),
    /// A directory's descriptor in this argument, and a path in the next.
    NameAt(usize),
    Nowhere,
}

use Call::*;
use Subject::*;

/// Those that change what a disk holds, or what it would hold after a power cut.
pub const CHANGES: &[Call] =
    &[Create, Write, Truncate, Allocate, Permit, WriteBack, Sync, SyncFs, Close, Rename, Remove];
pub const LOOKS: &[Call] = &[Open, Inspect, List, Read];

const SYSTEM_CALLS: &[(c_long, Call, Subject)] = &[
    (libc::SYS_openat, Open, NameAt(0)),
    (libc::SYS_mkdirat, Create, NameAt(0)),
    (libc::SYS_symlinkat, Create, NameAt(1)),
    (libc::SYS_linkat, Create, NameAt(2)),
    (libc::SYS_write, Write, Descriptor(0)),
    (libc::SYS_pwrite64, Write, Descriptor(0)),
    (libc::SYS_copy_file_range, Write, Descriptor(2)),
    (libc::SYS_ftruncate, Truncate, Descriptor(0)),
    (libc::SYS_fallocate, Allocate, Descriptor(0)),
    (libc::SYS_fchmod, Permit, Descriptor(0)),
    (libc::SYS_fchmodat, Permit, NameAt(0)),
    (libc::SYS_fchownat, Permit, NameAt(0)),
    (libc::SYS_sync_file_range, WriteBack, Descriptor(0)),
    (libc::SYS_fsync, Sync, Descriptor(0)),
    (libc::SYS_fdatasync, Sync, Descriptor(0)),
    (libc::SYS_syncfs, SyncFs, Descriptor(0)),
    (libc::SYS_close, Close, Descriptor(0)),
    (libc::SYS_renameat2, Rename, NameAt(0)),
    (libc::SYS_unlinkat, Remove, NameAt(0)),
    (libc::SYS_statx, Inspect, NameAt(0)),
    (libc::SYS_fstat, Inspect, Descriptor(0)),
    (libc::SYS_newfstatat, Inspect, NameAt(0)),
    (libc::SYS_getdents64, List, Descriptor(0)),
    (libc::SYS_read, Read, Descriptor(0)),
    (libc::SYS_pread64, Read, Descriptor(0)),
    (libc::SYS_preadv2, Read, Descriptor(0)),
    (libc::SYS_clone3, StartThread, Nowhere),
    (libc::SYS_io_uring_setup, StartUring, Nowhere),
    #[cfg(any(target_arch = "aarch64", target_arch = "x86_64"))]
    (libc::SYS_renameat, Rename, NameAt(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, Open, Name(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rename, Rename, Name(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mkdir, Create, Name(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_symlink, Create, Name(1)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_chmod, Permit, Name(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_lchown, Permit, Name(0)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_unlink, Remove, Name(0)),
];

/// The numbers of the system calls that may turn out to be one of `calls`.
pub fn numbers(calls: &[Call]) -> Vec<c_long> {
    let is_wanted = |call| calls.contains(&call) || (call == Open && calls.contains(&Create));
    SYSTEM_CALLS.iter().filter(|row| is_wanted(row.1)).map(|row| row.0).collect()
}

/// A call that a thread is about to make.
#[derive(Clone, Debug)]
pub struct Step {
    pub call: Call,
    /// With the links on the way to it followed. Empty if the call has no file.
    pub path: PathBuf,
    /// The new name, for a rename.
    pub to: PathBuf,
}

/// A thread that is held in a system call.
pub struct Held<'a>(pub &'a seccomp_notif);

impl Held<'_> {
    /// What the thread is doing, unless that would have no effect or it has died.
    pub fn step(&self) -> Option<Step> {
        let arguments = self.0.data.args;
        let &(_, call, subject) =
            SYSTEM_CALLS.iter().find(|row| row.0 == c_long::from(self.0.data.nr))?;
        let path = self.path(subject)?;
        let exists = || path.symlink_metadata().is_ok();
        let flags = if matches!(subject, Name(_)) { arguments[1] } else { arguments[2] };
        let call = match call {
            Open if flags & libc::O_CREAT as u64 != 0 => Create,
            Create if exists() => return None,
            Remove if !exists() => return None,
            // The link has the descriptor's access as its mode.
            Close if self.descriptor(0).symlink_metadata().ok()?.mode() & 0o200 == 0 => {
                return None;
            }
            call => call,
        };
        let to = match (call, subject) {
            (Rename, Name(_)) => self.path(Name(1))?,
            (Rename, _) => self.path(NameAt(2))?,
            _ => PathBuf::new(),
        };
        Some(Step { call, path, to })
    }

    pub fn process(&self) -> Pid {
        let status = fs::read_to_string(self.in_proc("status")).unwrap();
        let id = status.lines().find_map(|line| line.strip_prefix("Tgid:")).unwrap();
        Pid::from_raw(id.trim().parse().unwrap()).unwrap()
    }

    /// Makes the first half of a write for the thread, and gives its length. Direct I/O needs whole
    /// pages, at an aligned address.
    pub fn write_half(&self) -> Option<usize> {
        const PAGE: usize = 4096;
        let [descriptor, address, length, offset, ..] = self.0.data.args;
        let (number, half) = (c_long::from(self.0.data.nr), length as usize / 2);
        let half = if half >= PAGE { half - half % PAGE } else { half };
        if half == 0 || length == PAGE as u64 || number == libc::SYS_copy_file_range {
            return None;
        }
        let mut room = vec![0; half + PAGE];
        let start = room.as_ptr().align_offset(PAGE);
        let bytes = &mut room[start..][..half];
        File::open(self.in_proc("mem")).unwrap().read_exact_at(bytes, address).unwrap();
        let process = pidfd_open(self.process(), PidfdFlags::empty()).unwrap();
        let file = pidfd_getfd(process, descriptor as i32, PidfdGetfdFlags::empty()).unwrap();
        match number {
            libc::SYS_write => rustix::io::write(file, bytes).ok(),
            _ => rustix::io::pwrite(file, bytes, offset).ok(),
        }
    }

    fn in_proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0.pid).into()
    }

    fn descriptor(&self, argument: usize) -> PathBuf {
        match self.0.data.args[argument] as i32 {
            libc::AT_FDCWD => self.in_proc("cwd"),
            descriptor => self.in_proc(&format!("fd/{descriptor}")),
        }
    }

    fn text(&self, argument: usize) -> Option<PathBuf> {
        let mut bytes = [0; 512];
        File::open(self.in_proc("mem"))
            .ok()?
            .read_at(&mut bytes, self.0.data.args[argument])
            .ok()?;
        Some(OsStr::from_bytes(bytes.split(|byte| *byte == 0).next()?).into())
    }

    fn path(&self, subject: Subject) -> Option<PathBuf> {
        let path = match subject {
            Nowhere => return Some(PathBuf::new()),
            Descriptor(argument) => return self.descriptor(argument).read_link().ok(),
            Name(argument) => self.text(argument)?,
            NameAt(argument) => self.path(Descriptor(argument))?.join(self.text(argument + 1)?),
        };
        let resolve =
            |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
        Some(resolve(&path).unwrap_or(path))
    }
}
