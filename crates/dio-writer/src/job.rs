//! One buffer on its way to a file.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::Resource;

use crate::Result;
use crate::error::Action;
use crate::file::OpenFile;
use crate::sys::{self, Buffer};

pub(crate) struct Job {
    pub file: Arc<OpenFile>,
    pub buffer: Buffer,
    pub len: usize,
    pub offset: u64,
    /// Aligned, and meant to go around the page cache.
    pub direct: bool,
    /// The file has proved large enough to preallocate.
    pub reserve: bool,
}

impl Job {
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.len as u64
    }

    /// Writes on this thread.
    pub fn run(self) {
        let result = if self.file.is_abandoned() { Ok(()) } else { self.write_from(0) };
        self.complete(result);
    }

    pub fn complete(self, result: Result<()>) {
        let _ = self.file.note(result);
        let range = self.range();
        self.file.scheduler.write_done(&self.file, range, self.buffer);
    }

    fn prepare(&self) -> Result<bool> {
        self.file.prepare(self.range().end, self.direct, self.reserve)
    }

    fn write_from(&self, done: usize) -> Result<()> {
        loop {
            let direct = self.prepare()?;
            let unit = if direct { sys::block_size() } else { 1 };
            let refused = self.file.with(Action::Write, |file| {
                let write = |from| file.write_at(&self.bytes()[from..], self.offset + from as u64);
                match write_fully(done..self.len, unit, write) {
                    // The kernel cuts the write at the limit, and then calls it misaligned.
                    Err(_) if self.range().end > sys::limit(Resource::Fsize) => {
                        Err(Errno::FBIG.into())
                    }
                    Err(error) if direct && self.falls_back_on(&error) => Ok(true),
                    result => result.map(|()| false),
                }
            })?;
            if !refused {
                return if direct { Ok(()) } else { self.file.write_behind(self.range()) };
            }
        }
    }

    fn falls_back_on(&self, error: &io::Error) -> bool {
        Errno::from_io_error(error) == Some(Errno::INVAL)
            && self.file.volume.fall_back("a direct write was refused", error)
    }
}

/// For io_uring, which does the usual write itself and leaves the rare cases to the code above.
#[cfg(all(target_os = "linux", not(pgbase_portable)))]
impl Job {
    /// The descriptor for a direct write, open until the job completes; `None` to `run` instead.
    pub fn prepare_for_kernel(&self) -> Result<Option<std::os::fd::RawFd>> {
        if self.file.is_abandoned() || !self.prepare()? {
            return Ok(None);
        }
        self.file.with(Action::Write, |file| Ok(Some(std::os::fd::AsRawFd::as_raw_fd(file))))
    }

    pub fn resume(self, written: io::Result<usize>) {
        let result = match written {
            Ok(written) if written == self.len => Ok(()),
            Ok(written) => self.write_from(written - written % sys::block_size()),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::INVAL | Errno::AGAIN | Errno::INTR | Errno::CANCELED) => {
                    self.write_from(0)
                }
                _ => Err(self.file.error(Action::Write, error)),
            },
        };
        self.complete(result);
    }

    /// Fails a job that the kernel may still be reading.
    pub fn abandon(self, cause: io::Error) {
        self.buffer.leak_mapping();
        let error = self.file.error(Action::Write, cause);
        // Even for a discarded file: no other may fill this buffer again.
        self.file.scheduler.fail(error.clone());
        self.complete(Err(error));
    }
}

/// Calls `write` with where to go on from, always a multiple of `unit`, until `left` is written.
fn write_fully(
    left: Range<usize>,
    unit: usize,
    mut write: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = left.start;
    let mut stalled = false;
    while done < left.end {
        match write(done) {
            Ok(written) if written >= unit => {
                done += written - written % unit;
                stalled = false;
            }
            // The next attempt usually says why.
            Ok(_) if !stalled => stalled = true,
            Ok(_) => return Err(io::Error::new(io::ErrorKind::WriteZero, "no progress was made")),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn script(results: Vec<io::Result<usize>>) -> (Vec<usize>, io::Result<()>) {
        let (mut results, mut offsets) = (results.into_iter(), Vec::new());
        let result = write_fully(0..16384, 4096, |from| {
            offsets.push(from);
            results.next().unwrap()
        });
        (offsets, result)
    }

    #[test]
    fn a_short_write_resumes_from_an_aligned_offset() {
        let (offsets, result) =
            script(vec![Ok(5000), Err(Errno::INTR.into()), Ok(512), Ok(8191), Ok(8192)]);
        assert_eq!(offsets, [0, 4096, 4096, 4096, 8192]);
        result.unwrap();
    }

    #[test]
    fn no_progress_is_an_error() {
        let (_, result) = script(vec![Ok(4096), Ok(512), Ok(0)]);
        assert_eq!(result.unwrap_err().kind(), io::ErrorKind::WriteZero);
    }

    /// A misaligned job draws a real `EINVAL`, as a file system that only claims direct I/O does.
    #[cfg(all(target_os = "linux", not(pgbase_portable)))]
    #[test]
    fn a_refused_direct_write_goes_buffered_unless_forced() {
        use crate::{Builder, Engine, Ring, file::Reserve};
        for forced in [false, true] {
            // The system's temporary directory may be tmpfs.
            let program = std::env::current_exe().unwrap();
            let dir = tempfile::tempdir_in(program.parent().unwrap()).unwrap();
            let path = dir.path().join("refused");
            let builder = Builder::default();
            let builder = if forced { builder.engine(Engine::Threads) } else { builder };
            let ring = Ring::start(builder).unwrap();
            let file = std::fs::File::create(&path).unwrap();
            let suited = sys::probe(&file).against_direct.is_none();
            if !suited {
                return pgbase_testkit::skip("the build directory has no direct I/O");
            }
            let (file, _) = ring.adopt(file, path.clone(), Reserve::Never).unwrap();
            let mut buffer = file.scheduler.buffer(&file).unwrap();
            buffer[..3].copy_from_slice(b"abc");
            let job =
                Job { file: file.clone(), buffer, len: 3, offset: 1, direct: true, reserve: false };
            file.scheduler.submit(job);
            let result = file.scheduler.wait_until_idle(&file);
            if forced {
                assert_eq!(result.unwrap_err().kind(), io::ErrorKind::InvalidInput);
            } else {
                result.unwrap();
                assert_eq!(std::fs::read(&path).unwrap(), b"\0abc");
                let choice = ring.engines()[0].to_string();
                assert!(choice.starts_with("buffered (a direct write was refused"), "{choice}");
            }
        }
    }
}
