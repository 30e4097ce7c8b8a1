//! The handle through which files are opened and waited for.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use rustix::fs::OFlags;

use crate::error::Action;
use crate::file::{OpenFile, Reserve};
use crate::scheduler::Scheduler;
use crate::volume::Volume;
use crate::{
    Builder, EngineChoice, Error, PositionalWriter, Result, SMALL_FILE, Writer, lock, sys,
};

/// Buffers and I/O threads, shared by all the files of one operation. Clones are handles to the
/// same ring, and may be used from any thread.
///
/// The first failure to write, sync or close any file fails the ring for good: every later call on
/// it or its writers returns that error. A file whose writer was dropped fails it at the next
/// [`drain`](Self::drain).
///
/// Dropping the last handle (each writer holds one) blocks until closed files are finished and
/// the threads have ended. Only [`drain`](Self::drain) says whether those files succeeded.
#[derive(Clone)]
pub struct Ring(Arc<Shared>);

struct Shared {
    scheduler: Arc<Scheduler>,
    volumes: Mutex<Vec<Arc<Volume>>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.scheduler.stop();
    }
}

impl Ring {
    /// A ring with the default settings. Fails as [`Builder::build`] does.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// The default settings, to be changed.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn start(settings: Builder) -> Result<Self> {
        let scheduler = Arc::new(Scheduler::start(settings)?);
        Ok(Self(Arc::new(Shared { scheduler, volumes: Mutex::default() })))
    }

    /// Creates a file and passes it to [`writer`](Self::writer). Blocks as `open` does, and fails
    /// if the path exists. The file's mode is 0666 less the umask, and its name is not synced.
    pub fn create(&self, path: impl AsRef<Path>, size: Option<u64>) -> Result<Writer> {
        self.0.scheduler.check()?;
        let path = path.as_ref();
        let file = File::create_new(path).map_err(|e| Error::file(Action::Create, path, e))?;
        self.writer(file, path, size)
    }

    /// Writes an empty file from its start. `name` is used only in errors and reports.
    ///
    /// `size` is a hint for preallocation: the file ends up as long as what was written. The ring
    /// turns `O_DIRECT` on and off as it needs, which duplicates of the descriptor share.
    ///
    /// Blocks only to look at the file's metadata. Fails unless it is an empty regular file, open
    /// for writing and not for appending, or if a forced engine cannot be had on its file system.
    pub fn writer(
        &self,
        file: File,
        name: impl Into<PathBuf>,
        size: Option<u64>,
    ) -> Result<Writer> {
        let reserve = match size {
            Some(size) if size >= SMALL_FILE => Reserve::Once(size),
            _ => Reserve::InSteps,
        };
        let (file, length) = self.adopt(file, name.into(), reserve)?;
        if length > 0 {
            return Err(file.error(Action::Prepare, unfit("the file is not empty")));
        }
        if size.is_some_and(|size| size < SMALL_FILE) {
            file.join_batch();
        }
        Ok(Writer::new(self.clone(), file, size))
    }

    /// Writes into a file by position, leaving its other bytes alone. It is never shortened.
    ///
    /// With a `size`, a shorter file is first grown to it, and the new part preallocated: give one
    /// when filling a new file, since writes past the end run one at a time. This call blocks for
    /// that. Otherwise as [`writer`](Self::writer), except that the file need not be empty.
    pub fn positional(
        &self,
        file: File,
        name: impl Into<PathBuf>,
        size: Option<u64>,
    ) -> Result<PositionalWriter> {
        let (file, length) = self.adopt(file, name.into(), Reserve::Never)?;
        let size = size.unwrap_or(0).max(length);
        let large = size >= SMALL_FILE;
        // What others wrote before the batch's sync handle was opened needs a sync of its own.
        if !large && length == 0 {
            file.join_batch();
        }
        if size > length {
            file.with(Action::Resize, |descriptor| {
                let grown =
                    large && file.volume.preallocate && file.preallocate(descriptor, size)?;
                if grown { Ok(()) } else { descriptor.set_len(size) }
            })?;
        }
        Ok(PositionalWriter::new(self.clone(), file, large))
    }

    /// Blocks until every file that was closed, dropped or discarded has been seen to, then returns
    /// the ring's first error, if any. Files still open are not waited for.
    ///
    /// With [`Builder::sync_on_close`], success means that the closed files' contents are durable.
    pub fn drain(&self) -> Result<()> {
        self.0.scheduler.drain()
    }

    /// The engine for each file system written to, in order of first use. An automatic choice
    /// changes to buffered if the file system refuses what it seemed to offer.
    pub fn engines(&self) -> Vec<EngineChoice> {
        lock(&self.0.volumes).iter().map(|volume| volume.choice()).collect()
    }

    /// Takes over a descriptor, and gives the file's length.
    pub(crate) fn adopt(
        &self,
        file: File,
        name: PathBuf,
        reserve: Reserve,
    ) -> Result<(Arc<OpenFile>, u64)> {
        let scheduler = &self.0.scheduler;
        scheduler.check()?;
        let metadata =
            prepare(&file).map_err(|cause| Error::file(Action::Prepare, &name, cause))?;
        let device = metadata.dev();

        let mut volumes = lock(&self.0.volumes);
        let volume = match volumes.iter().find(|volume| volume.device == device) {
            Some(volume) => Arc::clone(volume),
            None => {
                let (settings, no_uring) = (&scheduler.settings, scheduler.no_uring());
                let volume = Arc::new(Volume::choose(&file, &name, device, settings, no_uring)?);
                volumes.push(Arc::clone(&volume));
                volume
            }
        };
        Ok((OpenFile::new(Arc::clone(scheduler), volume, file, name, reserve), metadata.len()))
    }
}

fn prepare(file: &File) -> io::Result<std::fs::Metadata> {
    let metadata = file.metadata()?;
    let flags = rustix::fs::fcntl_getfl(file)?;
    if !metadata.is_file() {
        return Err(unfit("it is not a regular file"));
    }
    if !flags.intersects(OFlags::WRONLY | OFlags::RDWR) {
        return Err(unfit("it is not open for writing"));
    }
    if flags.contains(OFlags::APPEND) {
        return Err(unfit("it is open for appending, which ignores positions"));
    }
    if sys::is_direct(flags) {
        sys::set_direct(file, false)?;
    }
    Ok(metadata)
}

pub(crate) fn unfit(why: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring")
            .field("settings", &self.0.scheduler.settings)
            .field("engines", &self.engines())
            .finish()
    }
}
