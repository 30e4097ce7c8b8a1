//! The choice of methods, and the calls that copy.

use std::fmt;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::error::{Error, Refusal, Result};
use crate::kernel::Host;
use crate::pairs::Pairs;
use crate::transfer::{Transfer, examine_source};
use crate::{Method, Tally};

const CHEAPEST_FIRST: [Method; Method::COUNT] =
    [Method::HardLink, Method::Clone, Method::CopyFileRange, Method::ReadWrite];

/// Copies regular files and ranges of them.
///
/// Share one between threads, by reference or by `clone`: it remembers what each pair of file
/// systems cannot do, and keeps up to 1 MiB of buffer for each call that runs at once. Threads may
/// copy to separate ranges of one file.
///
/// Every call blocks, none syncs, and none can be cancelled: to stop sooner, copy in ranges. Files
/// must not be open for appending or for direct I/O. Their positions are not used. The source's moves while holes are looked for, and is put back,
/// which is reliable only if no other thread uses that file.
///
/// After a failure, the bytes that were to be replaced may hold anything.
#[derive(Clone)]
pub struct Copier {
    allowed: [bool; Method::COUNT],
    last_resort: Method,
    pub(crate) pairs: Arc<Pairs>,
    buffers: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Copier {
    /// Clones where it can, else uses `copy_file_range`, else reads and writes. Never links.
    pub fn automatic() -> Self {
        Self::among([Method::Clone, Method::CopyFileRange, Method::ReadWrite])
    }

    /// Uses this method, or fails with [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn only(method: Method) -> Self {
        Self::among([method])
    }

    /// Uses the cheapest of these methods that works, in whatever order they are given, or fails
    /// with [`Unsupported`](crate::ErrorKind::Unsupported). Given none, it reads and writes.
    pub fn among(methods: impl IntoIterator<Item = Method>) -> Self {
        let mut allowed = [false; Method::COUNT];
        for method in methods {
            allowed[method as usize] = true;
        }
        let dearest = CHEAPEST_FIRST.into_iter().rfind(|&method| allowed[method as usize]);
        let last_resort = dearest.unwrap_or(Method::ReadWrite);
        allowed[last_resort as usize] = true;
        Self { allowed, last_resort, pairs: Arc::default(), buffers: Arc::default() }
    }

    pub(crate) fn allows(&self, method: Method) -> bool {
        self.allowed[method as usize]
    }

    /// Creates `to` as a copy of `from`, with its permissions less the umask. Follows a symbolic
    /// link at `from`.
    ///
    /// Fails if `to` exists. After any other failure, `to` does not exist.
    pub fn copy_path(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<Tally> {
        let (from, to) = (from.as_ref(), to.as_ref());
        self.create_copy(from, to).map_err(|error| error.between(from, to))
    }

    /// Replaces the contents of `to` with those of `from`. Fails if they are the same file.
    ///
    /// The old contents are dropped first, also if no allowed method then works.
    pub fn copy_file(&self, from: &File, to: &File) -> Result<Tally> {
        Transfer::new(&Host, self, from, to)?.copy_file()
    }

    /// Copies `range` of `from` to `to_offset` in `to`, which grows as needed and never shrinks.
    ///
    /// Fails before changing anything if the source is too short, if the ranges overlap in one
    /// file, or if only cloning is allowed and part of the range is not aligned for it.
    pub fn copy_range(
        &self,
        from: &File,
        range: Range<u64>,
        to: &File,
        to_offset: u64,
    ) -> Result<Tally> {
        Transfer::new(&Host, self, from, to)?.copy_range(range, to_offset)
    }

    /// Clones as much of `range` as alignment allows, and returns that part of the source, so that
    /// the caller can move the rest its own way. `to_offset` is where `range.start` belongs.
    ///
    /// If nothing was cloned, the result is `range.start..range.start`. A file system that cannot
    /// clone is an error only if this copier has nothing to fall back on. Otherwise it fails as
    /// [`copy_range`](Self::copy_range) does.
    pub fn try_clone_range(
        &self,
        from: &File,
        range: Range<u64>,
        to: &File,
        to_offset: u64,
    ) -> Result<Range<u64>> {
        Transfer::new(&Host, self, from, to)?.try_clone_range(range, to_offset)
    }

    fn create_copy(&self, from: &Path, to: &Path) -> Result<Tally> {
        let source = open_source(from)?;
        let status = examine_source(&source)?;
        if self.allows(Method::HardLink) {
            match link(from, to)? {
                None => return Ok(Tally::of(Method::HardLink, status.len())),
                Some(refusal) if self.is_last_resort(Method::HardLink) => {
                    return Err(refusal.into_error(Method::HardLink));
                }
                Some(_) => {}
            }
        }
        let destination = (File::options().write(true).create_new(true))
            .mode(status.mode() & 0o777)
            .open(to)
            .map_err(Error::io("create the destination"))?;
        self.copy_file(&source, &destination).inspect_err(|_| drop(fs::remove_file(to)))
    }

    pub(crate) fn is_last_resort(&self, method: Method) -> bool {
        self.last_resort == method
    }

    pub(crate) fn with_buffer<T>(&self, size: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
        let idle = || self.buffers.lock().unwrap_or_else(PoisonError::into_inner);
        // On some CPUs the kernel copies several times as fast to a page boundary.
        const PAGE: usize = 4096;
        let reused = idle().pop().filter(|buffer| buffer.len() >= size + PAGE);
        let mut buffer = reused.unwrap_or_else(|| vec![0; size + PAGE]);
        let start = buffer.as_ptr().addr().wrapping_neg() % PAGE;
        let result = work(&mut buffer[start..][..size]);
        idle().push(buffer);
        result
    }
}

impl Default for Copier {
    fn default() -> Self {
        Self::automatic()
    }
}

impl fmt::Debug for Copier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let methods: Vec<_> = CHEAPEST_FIRST.into_iter().filter(|&m| self.allows(m)).collect();
        f.debug_struct("Copier").field("methods", &methods).finish_non_exhaustive()
    }
}

pub(crate) fn open_source(path: &Path) -> Result<File> {
    // Without NONBLOCK, opening a FIFO would wait for a writer before it could be refused.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let descriptor = rustix::fs::open(path, flags, Mode::empty());
    descriptor.map(File::from).map_err(Error::io("open the source"))
}

/// Makes a hard link, or returns why the file system will not.
pub(crate) fn link(from: &Path, to: &Path) -> Result<Option<Refusal>> {
    let linked = rustix::fs::linkat(CWD, from, CWD, to, AtFlags::SYMLINK_FOLLOW);
    linked.err().map(|errno| Refusal::from_errno(errno, "create the link")).transpose()
}
