//! Holds a backup as it opens a chosen file of its source, whether the server reads or the command.
//!
//! A stalled connection cannot do that: socket buffers take the whole of a small backup, and a local
//! one sends nothing. With fanotify the kernel asks this process before it lets a file be opened.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use libc::fanotify_event_metadata as Event;
use pgbase_testkit::{skip, wait_until};

use super::server::Server;
use crate::program::Running;

const PATIENCE_MILLISECONDS: i32 = 5;

/// Dropping it lets everything go on.
pub struct Hold {
    group: File,
    /// The inodes of the file to hold at, and of the control file, which a backup reads last.
    chosen: u64,
    last: u64,
}

pub enum Outcome<T> {
    /// The backup ended without opening the file.
    NeverHeld,
    Held(T),
    /// The backup had to be let go past its last file, so it has only a part of the work.
    Escaped,
}

#[derive(Default)]
struct State {
    is_held: AtomicBool,
    has_escaped: AtomicBool,
    is_over: AtomicBool,
}

impl Hold {
    /// Whether this process may hold others, or else [`skip`]s.
    pub fn is_possible() -> bool {
        new_group().inspect_err(|why| skip(format_args!("fanotify needs root: {why}"))).is_ok()
    }

    /// From now on, opening a relation's file in `source` waits for [`during`](Self::during).
    pub fn new(source: &Server, chosen: &Path) -> Self {
        let (global, group) = (source.cluster.data_dir().join("global"), new_group().unwrap());
        let [chosen, last] =
            [chosen, &global.join("pg_control")].map(|file| file.metadata().unwrap().ino());
        for directory in source.database_directories().into_iter().chain([global]) {
            let path = CString::new(directory.as_os_str().as_bytes()).unwrap();
            let (add, mask) = (libc::FAN_MARK_ADD, libc::FAN_OPEN_PERM | libc::FAN_EVENT_ON_CHILD);
            // SAFETY: the path is a C string that outlives the call.
            let status = unsafe {
                libc::fanotify_mark(group.as_raw_fd(), add, mask, libc::AT_FDCWD, path.as_ptr())
            };
            assert_eq!(status, 0, "{directory:?}: {}", io::Error::last_os_error());
        }
        Self { group, chosen, last }
    }

    /// Runs `work` while `backup` is held.
    pub fn during<T>(self, backup: &mut Running, work: impl FnOnce() -> T) -> Outcome<T> {
        let (pid, state) = (backup.child.id(), State::default());
        thread::scope(|scope| {
            let _ends_the_thread = SetOnDrop(&state.is_over);
            scope.spawn(|| self.answer(pid, &state));
            wait_until("the backup is held", || state.is_held.load(SeqCst) || backup.has_exited());
            if !state.is_held.load(SeqCst) {
                return Outcome::NeverHeld;
            }
            let result = work();
            if state.has_escaped.load(SeqCst) { Outcome::Escaped } else { Outcome::Held(result) }
        })
    }

    /// Lets everyone open files, but for the backup once it has come to the chosen one.
    fn answer(self, backup: u32, state: &State) {
        let (mut held, mut readers) = (Vec::new(), HashSet::new());
        while !state.is_over.load(SeqCst) {
            if let Some((file, pid)) = self.next_request() {
                let is_due = state.is_held.load(SeqCst) || inode(&file) == self.chosen;
                if is_due && (pid == backup || sends_a_backup(pid)) {
                    held.push((file, pid));
                    state.is_held.store(true, SeqCst);
                    continue;
                }
                if reads_for_a_backup(pid) {
                    readers.insert(pid);
                    if is_due {
                        pause(backup, &readers);
                        state.is_held.store(true, SeqCst);
                    }
                }
                self.allow(&file);
            }
            // DROP DATABASE and a shutdown wait for each of the server's processes to take a signal.
            // The one that is held can only do so on its way to the next file.
            for (file, _) in held.extract_if(.., |(_, pid)| is_signalled(*pid)) {
                state.has_escaped.fetch_or(inode(&file) == self.last, SeqCst);
                self.allow(&file);
            }
        }
        if state.is_held.load(SeqCst) && !readers.is_empty() {
            signal(backup, libc::SIGCONT);
        }
    }

    fn allow(&self, request: &File) {
        let answer = [request.as_raw_fd().to_ne_bytes(), libc::FAN_ALLOW.to_ne_bytes()].concat();
        // This fails only if the process that asked has died.
        let _ = (&self.group).write(&answer);
    }

    /// A file that a process is waiting to open, if one comes soon.
    fn next_request(&self) -> Option<(File, u32)> {
        let mut poll =
            libc::pollfd { fd: self.group.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the call gets one `pollfd`, as it is told.
        unsafe { libc::poll(&raw mut poll, 1, PATIENCE_MILLISECONDS) };
        let mut bytes = [0; size_of::<Event>()];
        (&self.group).read_exact(&mut bytes).ok()?;
        // SAFETY: an event is only integers, and its descriptor is new and has no other owner.
        unsafe {
            let event = bytes.as_ptr().cast::<Event>().read_unaligned();
            Some((File::from_raw_fd(event.fd), event.pid as u32))
        }
    }
}

fn new_group() -> io::Result<File> {
    let flags = libc::FAN_CLASS_CONTENT | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK;
    // SAFETY: the call takes no pointer.
    let descriptor =
        unsafe { libc::fanotify_init(flags, (libc::O_RDONLY | libc::O_CLOEXEC) as u32) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

/// A statement that is held would keep its snapshot, and the history's vacuums from their work. So
/// the command is stopped instead, and its statements are ended. It sends them again when it goes on.
fn pause(backup: u32, readers: &HashSet<u32>) {
    signal(backup, libc::SIGSTOP);
    for &reader in readers.iter().filter(|&&pid| reads_for_a_backup(pid)) {
        signal(reader, libc::SIGTERM);
    }
}

fn sends_a_backup(pid: u32) -> bool {
    title(pid).contains("sending backup")
}

/// The history's own sessions, which also copy, come by a Unix socket.
fn reads_for_a_backup(pid: u32) -> bool {
    let title = title(pid);
    title.contains(" 127.0.0.1(") && title.contains(") COPY")
}

fn title(pid: u32) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default()).into()
}

fn signal(pid: u32, signal: i32) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(pid as i32, signal) };
}

fn is_signalled(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let pending = status.lines().find_map(|line| line.strip_prefix("ShdPnd:\t")).unwrap_or("0");
    let pending = u64::from_str_radix(pending, 16).unwrap();
    [libc::SIGUSR1, libc::SIGQUIT].iter().any(|signal| pending >> (signal - 1) & 1 == 1)
}

fn inode(file: &File) -> u64 {
    file.metadata().unwrap().ino()
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
