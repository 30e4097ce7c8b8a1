//! Readers of one range of an object, and of any place in it.

use std::fmt;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use astreamer::{CancelToken, Error, ErrorKind, Result};

use crate::Storage;

/// What is asked for after a jump. It holds one chunk of an encrypted object.
const FIRST_WINDOW: u64 = 128 << 10;
/// Reading this many bytes in vain costs less than a new request.
const SHORT_JUMP: u64 = 256 << 10;

/// A reader that can seek, and move between threads.
pub trait ReadSeek: Read + Seek + Send {}

impl<T: Read + Seek + Send> ReadSeek for T {}

/// The bytes of one range of an object. It fails, and does not just end, if they stop early.
pub struct RangeReader {
    reader: Box<dyn Read + Send>,
    unread: Range<u64>,
    object_size: u64,
}

impl RangeReader {
    /// Takes `range` from `reader`, which stands at the range's start. What lies beyond
    /// `object_size` is left out.
    pub fn new(reader: impl Read + Send + 'static, range: Range<u64>, object_size: u64) -> Self {
        let start = range.start.min(object_size);
        Self {
            reader: Box::new(reader),
            unread: start..range.end.clamp(start, object_size),
            object_size,
        }
    }

    /// Takes `range` from a reader of the whole object, such as a file.
    pub fn seek_in(mut object: impl ReadSeek + 'static, range: Range<u64>) -> Result<Self> {
        let failed = |cause| Error::io("seek in an object", cause);
        let size = object.seek(SeekFrom::End(0)).map_err(failed)?;
        object.seek(SeekFrom::Start(range.start.min(size))).map_err(failed)?;
        Ok(Self::new(object, range, size))
    }

    /// The size of the whole object.
    pub fn object_size(&self) -> u64 {
        self.object_size
    }
}

impl Read for RangeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.object_size;
        let wrong_size = |side| {
            let message = format!("the object is {side} than its size of {size} bytes");
            io::Error::from(Error::new(ErrorKind::Corrupt, message))
        };
        let wanted = (self.unread.end - self.unread.start).min(buffer.len() as u64) as usize;
        if wanted == 0 {
            // A reader that decrypts finds out only at its end whether the object was cut.
            if self.unread.start == size && self.reader.read(&mut [0])? > 0 {
                return Err(wrong_size("longer"));
            }
            return Ok(0);
        }
        let count = self.reader.read(&mut buffer[..wanted])?;
        if count == 0 {
            return Err(wrong_size("shorter"));
        }
        self.unread.start += count as u64;
        Ok(count)
    }
}

/// Reads an object like a file. It asks for little after a jump, and for more and more while it is
/// read in order. Seeking makes no request.
pub struct SeekableObject {
    storage: Arc<dyn Storage>,
    name: String,
    cancel: CancelToken,
    current: RangeReader,
    position: u64,
    /// How many bytes a request asks for.
    window: u64,
}

impl SeekableObject {
    /// Fails as [`Storage::read`] does.
    pub fn open(storage: Arc<dyn Storage>, name: &str, cancel: &CancelToken) -> Result<Self> {
        Self::open_at(storage, name, 0..FIRST_WINDOW, cancel)
    }

    /// Asks for all of `range` at once, and stands at its start. For a caller that knows what it
    /// will read.
    pub fn open_at(
        storage: Arc<dyn Storage>,
        name: &str,
        range: Range<u64>,
        cancel: &CancelToken,
    ) -> Result<Self> {
        let (position, current) = (range.start, storage.read(name, range, cancel)?);
        let (name, cancel) = (name.into(), cancel.clone());
        Ok(Self { storage, name, cancel, current, position, window: FIRST_WINDOW })
    }

    /// Makes `current` stand at the position, or at the object's end if that comes first.
    fn catch_up(&mut self) -> io::Result<()> {
        let (size, unread) = (self.current.object_size, self.current.unread.clone());
        let position = self.position.min(size);
        let short_jump = position.checked_sub(unread.start).filter(|gap| *gap <= SHORT_JUMP);
        match short_jump {
            Some(0) if position < unread.end || unread.end == size => return Ok(()),
            Some(gap) if position < unread.end => {
                return io::copy(&mut self.current.by_ref().take(gap), &mut io::sink()).map(drop);
            }
            Some(_) => self.window = self.window.saturating_mul(4),
            None => self.window = FIRST_WINDOW,
        }
        let range = position..position.saturating_add(self.window);
        let next = self.storage.read(&self.name, range, &self.cancel)?;
        if next.object_size != size {
            let (location, name) = (self.storage.location(), &self.name);
            let message = format!("{location}/{name} changed while it was being read");
            return Err(Error::new(ErrorKind::Transient, message).into());
        }
        self.current = next;
        Ok(())
    }
}

impl Read for SeekableObject {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.catch_up()?;
        let count = self.current.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for SeekableObject {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.current.object_size.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

impl fmt::Debug for RangeReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RangeReader").field("unread", &self.unread).finish_non_exhaustive()
    }
}

impl fmt::Debug for SeekableObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SeekableObject").field("name", &self.name).finish_non_exhaustive()
    }
}
