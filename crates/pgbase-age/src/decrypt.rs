//! The reader that decrypts.

use std::io::{self, BufRead, BufReader, Chain, Cursor, ErrorKind, Read, Seek, SeekFrom};

use age::stream::StreamReader;
use age::{DecryptError, Decryptor};
use pgbase_core::{Error, Result};

use crate::layout::{CHUNK, plain_size};
use crate::{AgeError, Identity};

const MAGIC: &[u8] = b"age-encryption.org/v1\n";
const ARMOR: &[u8] = b"-----BEGIN AGE ENCRYPTED FILE-----";
/// How much of a file [`looks_encrypted`] needs.
pub(crate) const SNIFF_LENGTH: u64 = ARMOR.len() as u64;

/// The age crate sets no limit, and parses the header anew after each line.
const HEADER_LIMIT: u64 = 128 << 10;
const HEADER_LINE_LIMIT: usize = 4096;

pub(crate) fn looks_encrypted(start: &[u8]) -> bool {
    start.starts_with(MAGIC) || start.starts_with(ARMOR)
}

/// Gives out only what is authentic, and reaches the end only if the file is whole.
pub(crate) struct Decrypt<R> {
    /// Gone after a failure, which a later read must not take for the end.
    stream: Option<StreamReader<Rejoined<R>>>,
    name: String,
    header_length: u64,
    offset: u64,
}

impl<R: Read> Decrypt<R> {
    pub fn new(identities: &[Identity], input: R, name: &str) -> Result<Self> {
        let name = name.to_owned();
        let mut input = BufReader::new(Input(input));
        let header = read_header(&mut input, &name)?;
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
        let header_length = header.len() as u64;
        let file =
            Decryptor::new_buffered(Rejoined(Cursor::new(header).chain(input))).map_err(explain)?;
        if file.is_scrypt() {
            let reason = "it was encrypted with a passphrase, which is not supported";
            return Err(AgeError::Unsupported { name, reason }.into());
        }
        if identities.is_empty() {
            return Err(AgeError::NoIdentity { name }.into());
        }
        let stream = file.decrypt(identities.iter().map(Identity::key)).map_err(explain)?;
        Ok(Self { stream: Some(stream), name, header_length, offset: 0 })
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

fn read_header(input: &mut impl BufRead, name: &str) -> Result<Vec<u8>> {
    let unsupported = |reason| Err(AgeError::Unsupported { name: name.into(), reason }.into());
    let (mut input, mut header) = (input.take(HEADER_LIMIT), Vec::new());
    for _ in 0..HEADER_LINE_LIMIT {
        let line = header.len();
        let read = input.read_until(b'\n', &mut header);
        let read = read.map_err(|cause| Error::io("read the input", cause))?;
        if header.starts_with(ARMOR) {
            return unsupported("it is ASCII-armored; only binary age files are supported");
        } else if !header.starts_with(MAGIC) && !MAGIC.starts_with(&header) {
            let reason = "it is not an age file, or its start is altered";
            return Err(Error::Damaged(AgeError::Unsupported { name: name.into(), reason }.into()));
        } else if header[line..].starts_with(b"--- ") && header.ends_with(b"\n") {
            return Ok(header);
        } else if read == 0 {
            break;
        }
    }
    Err(AgeError::DamagedHeader { name: name.into() }.into())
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
    pub fn new(identities: &[Identity], mut input: R, name: &str) -> Result<Self> {
        let length = input.seek(SeekFrom::End(0)).and_then(|end| input.rewind().map(|()| end));
        let length = length.map_err(|cause| Error::file("seek in", name, cause))?;
        let decrypt = Decrypt::new(identities, input, name)?;
        Ok(Self { size: plain_size(length.saturating_sub(decrypt.header_length)), decrypt })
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
