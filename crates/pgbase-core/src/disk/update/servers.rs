//! Finds the servers that run on this host, so that no directory of theirs is changed.

use std::collections::HashSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use astreamer::{CancelToken, Result};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::traces;
use super::tree::Tree;
use crate::disk::{entries, inode, lies_in};
use crate::names::as_path;
use crate::{TargetError, names};

/// The contents of a `postmaster.pid`.
#[derive(Clone, Copy)]
struct LockFile<'a>(&'a [u8]);

impl<'a> LockFile<'a> {
    fn lines(self) -> impl Iterator<Item = &'a [u8]> {
        self.0.split(|&byte| byte == b'\n')
    }

    /// A server in single-user mode writes its number with a minus.
    fn process(self) -> Option<u32> {
        Some(str::from_utf8(self.lines().next()?).ok()?.trim().parse::<i32>().ok()?.unsigned_abs())
    }

    fn data_directory(self) -> Option<&'a Path> {
        self.lines().nth(1).map(as_path)
    }

    fn has_live_memory(self) -> bool {
        self.lines().nth(6).is_some_and(traces::has_live_memory)
    }

    /// Goes by the process, the directory and the start time, since later lines change.
    fn is_of_same_server(self, other: Self) -> bool {
        self.process().is_some() && self.lines().take(3).eq(other.lines().take(3))
    }
}

struct Server {
    process: u32,
    /// The data directory, and the WAL's and the tablespaces', by paths that lead there from here.
    directories: Vec<PathBuf>,
}

impl Server {
    /// `root` leads to the directory that the server calls `/`, which differs in a container.
    fn new(process: u32, data_directory: &Path, root: &Path) -> Self {
        let follow = |link: PathBuf| match link.read_link() {
            Ok(target) => target.strip_prefix("/").map_or(link, |target| root.join(target)),
            Err(_) => link,
        };
        // A tablespace's location may hold other things beside the server's own directory.
        let tablespaces = entries(&data_directory.join(names::TABLESPACE_DIRECTORY))
            .flat_map(|link| entries(&follow(link.path())))
            .filter(|entry| entry.file_name().as_bytes().starts_with(b"PG_"));
        let own = [data_directory.into(), follow(data_directory.join(names::WAL_DIRECTORY))];
        Self {
            process,
            directories: own.into_iter().chain(tablespaces.map(|it| it.path())).collect(),
        }
    }
}

/// The servers that can be seen from here at one moment.
pub(super) struct Servers<'a> {
    running: Vec<Server>,
    source: Option<LockFile<'a>>,
    cancel: &'a CancelToken,
}

impl<'a> Servers<'a> {
    /// `source` is the lock file of the server that is backed up, if that is known.
    pub fn find(source: Option<&'a [u8]>, cancel: &'a CancelToken) -> Self {
        let source = source.map(LockFile);
        let mut running = by_working_directory();
        running.extend(source.and_then(at_home));
        Self { running, source, cancel }
    }

    /// Fails if `path`, which need not exist, is a server's directory, lies in one or holds one.
    pub fn refuse_overlap(&self, path: &Path) -> Result<()> {
        for server in &self.running {
            for directory in &server.directories {
                if lies_in(path, directory)? || lies_in(directory, path)? {
                    let (path, process) = (path.into(), server.process);
                    return Err(TargetError::UsedByServer { path, process }.into());
                }
            }
        }
        Ok(())
    }

    /// Fails if the lock file in `tree` is a live server's. That also finds the server of another
    /// user or in another container, and a source on another host.
    pub fn refuse_lock_file(&self, tree: &Tree) -> Result<()> {
        let Some(contents) = tree.read(names::LOCK_FILE)? else { return Ok(()) };
        let (found, path) = (LockFile(&contents), tree.path().to_owned());
        let Some(process) = found.process().filter(|it| !self.runs_elsewhere(*it, &path)) else {
            return Ok(());
        };
        if self.source.is_some_and(|source| source.is_of_same_server(found)) {
            return Err(TargetError::IsSource { path }.into());
        }
        // These come first, since another container's number may mean any process here, or none.
        if found.has_live_memory() {
            let sign = "its shared memory is in use".into();
            return Err(TargetError::HiddenServer { path, sign }.into());
        }
        if let Some(file) = traces::file_in_use(&path, self.cancel)? {
            let sign = format!("{file:?} is in use");
            return Err(TargetError::HiddenServer { path, sign }.into());
        }
        if is_alive(process) {
            return Err(TargetError::LiveLockFile { path, process }.into());
        }
        Ok(())
    }

    /// Whether `process` is a server in another directory than `path`, which then holds a copy of its
    /// lock file. Only the same device proves it: on another, `path` may be a second view of that one.
    fn runs_elsewhere(&self, process: u32, path: &Path) -> bool {
        let server = self.running.iter().find(|server| server.process == process);
        let home = server.and_then(|server| inode(server.directories.first()?));
        home.zip(inode(path)).is_some_and(|(home, here)| home.0 == here.0 && home.1 != here.1)
    }
}

/// The source, if its data directory is on this host under the path that it gives.
fn at_home(source: LockFile<'_>) -> Option<Server> {
    let home = source.data_directory()?;
    let found = Tree::open(home).ok()??.read(names::LOCK_FILE).ok()??;
    let server = Server::new(source.process()?, home, Path::new("/"));
    source.is_of_same_server(LockFile(&found)).then_some(server)
}

/// Every process of a server works in its data directory. So this finds the backends that outlived
/// their postmaster too, and a server whose lock file was removed. Without `/proc` it finds none.
fn by_working_directory() -> Vec<Server> {
    let numbers =
        entries(Path::new("/proc")).filter_map(|it| it.file_name().to_str()?.parse().ok());
    let mut seen = HashSet::new();
    let mut servers = Vec::new();
    for process in numbers {
        let about = PathBuf::from(format!("/proc/{process}"));
        let (name, home) = (fs::read(about.join("comm")).unwrap_or_default(), about.join("cwd"));
        if matches!(&name[..], b"postgres\n" | b"postmaster\n")
            && home.join(names::VERSION_FILE).exists()
            && seen.insert(inode(&home))
        {
            // A backend may end at any moment, and its paths in `/proc` with it.
            let postmaster = postmaster_of(&home).unwrap_or(process);
            let about = PathBuf::from(format!("/proc/{postmaster}"));
            servers.push(Server::new(postmaster, &about.join("cwd"), &about.join("root")));
        }
    }
    servers
}

fn postmaster_of(home: &Path) -> Option<u32> {
    let contents = Tree::open(home).ok()??.read(names::LOCK_FILE).ok()??;
    let process = LockFile(&contents).process()?;
    (inode(Path::new(&format!("/proc/{process}/cwd")))? == inode(home)?).then_some(process)
}

fn is_alive(process: u32) -> bool {
    let Some(pid) = i32::try_from(process).ok().and_then(Pid::from_raw) else { return false };
    // After a restart of the host or the container, this very process may have the old number.
    if process == std::process::id() || test_kill_process(pid) == Err(Errno::SRCH) {
        return false;
    }
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    !status.contains("\nState:\tZ")
}
