//! Finding holes, and making them.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

use crate::error::{Error, Refusal, Result};
use crate::kernel::Kernel;

/// Finds a file's data, and puts the file's position back when dropped.
pub(crate) struct Extents<'a, K> {
    kernel: &'a K,
    file: &'a File,
    position: u64,
}

impl<'a, K: Kernel> Extents<'a, K> {
    pub fn new(kernel: &'a K, mut file: &'a File) -> Result<Self> {
        let position = file.stream_position().map_err(Error::io("seek in the source"))?;
        Ok(Self { kernel, file, position })
    }

    /// The first run of data within `range`, or `None` if it is all hole or past the end.
    pub fn first_data(&self, range: Range<u64>) -> Result<Option<Range<u64>>> {
        let found = self.kernel.seek_data(self.file, range.start).and_then(|start| {
            if start >= range.end {
                return Err(Errno::NXIO);
            }
            Ok(start..self.kernel.seek_hole(self.file, start)?.min(range.end))
        });
        match found {
            Ok(data) if data.start >= range.start && !data.is_empty() => Ok(Some(data)),
            Err(Errno::NXIO) => Ok(None),
            // Without a usable answer, taking everything for data is always right.
            Ok(_) => Ok(Some(range)),
            Err(errno) => Refusal::from_errno(errno, "seek in the source").map(|_| Some(range)),
        }
    }
}

impl<K> Drop for Extents<'_, K> {
    fn drop(&mut self) {
        let _ = self.file.seek(SeekFrom::Start(self.position));
    }
}

/// Makes a range that lies within the file read as zeros, as a hole if the file system can.
pub(crate) fn erase(kernel: &impl Kernel, file: &File, range: Range<u64>) -> Result<()> {
    static ZEROS: [u8; 1 << 16] = [0; _];

    if range.is_empty() {
        return Ok(());
    }
    let Err(errno) = kernel.punch_hole(file, range.start, range.end - range.start) else {
        return Ok(());
    };
    Refusal::from_errno(errno, "make a hole in the destination")?;
    range.clone().step_by(ZEROS.len()).try_for_each(|offset| {
        let length = (range.end - offset).min(ZEROS.len() as u64) as usize;
        file.write_all_at(&ZEROS[..length], offset).map_err(Error::io("write the destination"))
    })
}

/// Makes the file reach to the end of `hole`. Setting the length instead could cut off what
/// another thread has just written further on.
pub(crate) fn extend(kernel: &impl Kernel, file: &File, hole: Range<u64>) -> Result<()> {
    file.write_all_at(&[0], hole.end - 1).map_err(Error::io("extend the destination"))?;
    // This only gives back the block just written; the contents are right either way.
    let _ = kernel.punch_hole(file, hole.start, hole.end - hole.start);
    Ok(())
}
