//! The reader that decrypts.

use std::io::{self, BufRead, BufReader, Chain, Cursor, ErrorKind, Read, Seek, SeekFrom};
use std::sync::Arc;

use age::stream::StreamReader;
use age::{DecryptError, Decryptor};
use pgbase_core::{Error, Result};

use crate::header::{Header, Unwrapper};
use crate::layout::{CHUNK, plain_size};
use crate::{AgeError, Identity};

/// Gives out only what is authentic, and reaches the end only if the file is whole.
pub(crate) struct Decrypt<R> {
    /// Gone after a failure, which a later read must not take for the end.
    stream: Option<StreamReader<Rejoined<R>>>,
    name: String,
    header: Arc<Header>,
    offset: u64,
}

impl<R: Read> Decrypt<R> {
    pub fn new(identities: &[Identity], input: R, name: &str) -> Result<Self> {
        let mut input = BufReader::new(Input(input));
        Self::after(Arc::new(Header::read(&mut input, name)?), identities, input, name)
    }

    /// `input` stands at the end of `header`.
    fn after(
        header: Arc<Header>,
        identities: &[Identity],
        input: BufReader<Input<R>>,
        name: &str,
    ) -> Result<Self> {
        let name = name.to_owned();
        let explain = |error| {
            let name = name.clone();
            match error {
                DecryptError::NoMatchingKeys => AgeError::WrongKey { name }.into(),
                DecryptError::Io(cause) => {
                    cause.downcast().unwrap_or_else(|_| AgeError::DamagedHeader { name }.into())
                }
                _ => Error::from(AgeError::DamagedHeader { name }),
            }
        };
        let whole = Rejoined(Cursor::new(header.bytes.clone()).chain(input));
        let file = Decryptor::new_buffered(whole).map_err(explain)?;
        if file.is_scrypt() {
            let reason = "it was encrypted with a passphrase, which is not supported";
            return Err(AgeError::Unsupported { name, reason }.into());
        }
        if identities.is_empty() {
            return Err(AgeError::NoIdentity { name }.into());
        }
        let key: &dyn age::Identity = &Unwrapper(&header, identities);
        let stream = file.decrypt([key].into_iter()).map_err(explain)?;
        Ok(Self { stream: Some(stream), name, header, offset: 0 })
    }

    /// Makes one call on the stream. An error that is not the input's own means damage.
    fn call<T>(
        &mut self,
        call: impl FnOnce(&mut StreamReader<Rejoined<R>>) -> io::Result<T>,
    ) -> Result<T> {
        call(self.stream.as_mut().ok_or(Error::AlreadyFailed)?).map_err(|cause| {
            self.stream = None;
            let (name, offset) = (self.name.clone(), self.offset);
            cause.downcast().unwrap_or_else(|_| Error::from(AgeError::Damaged { name, offset }))
        })
    }
}

impl<R: Read> Read for Decrypt<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.call(|stream| stream.read(buffer))?;
        self.offset += read as u64;
        Ok(read)
    }
}

/// A [`Decrypt`] that seeks, and decrypts only the chunks that it comes to.
pub(crate) struct Seekable<R> {
    decrypt: Decrypt<R>,
    size: u64,
}

impl<R: Read + Seek> Seekable<R> {
    /// The file's start is not read if its `header` is known.
    pub fn new(
        identities: &[Identity],
        header: Option<Arc<Header>>,
        mut input: R,
        name: &str,
    ) -> Result<Self> {
        let mut seek = |to| input.seek(to).map_err(|cause| Error::file("seek in", name, cause));
        let length = seek(SeekFrom::End(0))?;
        seek(SeekFrom::Start(header.as_ref().map_or(0, |header| header.len())))?;
        let decrypt = match header {
            Some(header) => Decrypt::after(header, identities, BufReader::new(Input(input)), name)?,
            None => Decrypt::new(identities, input, name)?,
        };
        Ok(Self { size: plain_size(length.saturating_sub(decrypt.header.len())), decrypt })
    }

    pub fn header(&self) -> Arc<Header> {
        Arc::clone(&self.decrypt.header)
    }

    /// The plain size that the file's length implies. Coming to the end authenticates it.
    pub fn size(&self) -> u64 {
        self.size
    }
}

impl<R: Read> Read for Seekable<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decrypt.read(buffer)
    }
}

impl<R: Read + Seek> Seek for Seekable<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.decrypt.offset.checked_add_signed(offset),
            SeekFrom::End(offset) => self.size.checked_add_signed(offset),
        };
        let position = position.ok_or(ErrorKind::InvalidInput)?;
        // The age crate takes a position past the end for a sign that the file is cut.
        let inside = position.min(self.size);
        self.decrypt.offset = inside - inside % CHUNK;
        if inside.is_multiple_of(CHUNK) && (1..self.size).contains(&inside) {
            // Sent straight to a chunk's start, the age crate would fetch the file's last chunk too.
            self.decrypt.call(|stream| stream.seek(SeekFrom::Start(inside + 1)))?;
        }
        self.decrypt.call(|stream| stream.seek(SeekFrom::Start(inside)))?;
        self.decrypt.offset = position;
        Ok(position)
    }
}

/// The header, which was read apart to limit it, and the rest of the file.
struct Rejoined<R>(Chain<Cursor<Vec<u8>>, BufReader<Input<R>>>);

impl<R: Read> Read for Rejoined<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R: Read> BufRead for Rejoined<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.0.consume(amount);
    }
}

/// The stream seeks only among the chunks, and so only once the header is used up.
impl<R: Seek> Seek for Rejoined<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.get_mut().1.seek(to)
    }

    /// The default would throw the buffer away, and so cost a request.
    fn stream_position(&mut self) -> io::Result<u64> {
        self.0.get_mut().1.stream_position()
    }
}

/// Puts the input's errors into an [`Error`], so that they are not taken for damage.
struct Input<R>(R);

impl<R: Read> Read for Input<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|cause| match cause.kind() {
            ErrorKind::Interrupted => cause,
            _ => Error::io("read the encrypted input", cause).into(),
        })
    }
}

impl<R: Seek> Seek for Input<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to).map_err(|cause| Error::io("seek in the encrypted input", cause).into())
    }
}
