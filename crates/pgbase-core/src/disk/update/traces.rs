//! What the kernel shows of a server whose processes are hidden, as in another container.

use std::fs;
use std::path::{Path, PathBuf};

use astreamer::{CancelToken, Result};
use rustix::fs::{FileType, OFlags};

use super::tree::Tree;
use crate::names;

/// Whether processes are attached to the System V segment that `line` of a lock file names. The
/// containers of a Kubernetes pod share these segments.
pub(super) fn has_live_memory(line: &[u8]) -> bool {
    let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
    is_attached(&String::from_utf8_lossy(line), &segments)
}

fn is_attached(line: &str, segments: &str) -> bool {
    // A key has 32 bits, which the server prints without a sign and the kernel with one.
    let numbers = |line: &str| -> Vec<u32> {
        line.split_whitespace().map_while(|it| Some(it.parse::<i128>().ok()? as u32)).collect()
    };
    let wanted = numbers(line);
    segments.lines().any(|segment| match numbers(segment)[..] {
        [key, id, _, _, _, _, attached, ..] => wanted == [key, id] && attached > 0,
        _ => false,
    })
}

/// A table's or a WAL file of the data directory `root` that another process has open.
pub(super) fn file_in_use(root: &Path, cancel: &CancelToken) -> Result<Option<PathBuf>> {
    for name in ["global", names::WAL_DIRECTORY, "base"] {
        let Ok(Some(tree)) = Tree::open(&root.join(name)) else { continue };
        let mut found = None;
        tree.walk(Path::new(""), cancel, |entry| {
            if found.is_some() {
                return Ok(false);
            }
            if let Ok(Some(file)) = tree.file(entry.path, OFlags::RDONLY)
                && is_open_elsewhere(file)
            {
                found = Some(tree.path().join(entry.path));
            }
            Ok(entry.kind == FileType::Directory && tree.is_plain_directory(entry.path))
        })?;
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

/// The kernel grants a write lease only on a file that nobody else has open. Version 4 of NFS
/// refuses it whenever another host might. The lease ends when `file` is closed.
#[cfg(all(target_os = "linux", not(pgbase_portable)))]
#[allow(unsafe_code)]
fn is_open_elsewhere(file: fs::File) -> bool {
    use std::os::fd::AsRawFd;

    const F_SETSIG: libc::c_int = 10;
    let fcntl = |command: libc::c_int, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and both commands take an integer and touch no memory.
        unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }
    };
    // Whoever opens the file during the lease has its holder signalled. SIGIO would end the process.
    fcntl(F_SETSIG, libc::SIGURG) == 0
        && fcntl(libc::F_SETLEASE, libc::F_WRLCK) != 0
        && std::io::Error::last_os_error().kind() == std::io::ErrorKind::WouldBlock
}

#[cfg(not(all(target_os = "linux", not(pgbase_portable))))]
fn is_open_elsewhere(_: fs::File) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_segment_counts_and_only_while_it_is_attached() {
        let segments = "key shmid perms size cpid lpid nattch uid\n\
                        -2 7 600 56 0 0 6 999\n\
                        1234 8 600 56 0 0 0 999\n";
        assert!(is_attached("18446744073709551614         7", segments));
        for line in ["1234 8", "1234 7", ""] {
            assert!(!is_attached(line, segments), "{line}");
        }
    }
}
