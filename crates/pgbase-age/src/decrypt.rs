//! The reader that decrypts.

use std::io::{self, BufRead, BufReader, Chain, Cursor, ErrorKind, Read};

use age::stream::StreamReader;
use age::{DecryptError, Decryptor};
use pgbase_core::{Error, Result};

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

/// The header, which was read apart to limit it, and the rest of the file.
type Rejoined = Chain<Cursor<Vec<u8>>, BufReader<Input>>;

/// Gives out only what is authentic, and reaches the end only if the file is whole.
pub(crate) struct Decrypt {
    /// Gone after a failure, which a later read must not take for the end.
    stream: Option<StreamReader<Rejoined>>,
    name: String,
    offset: u64,
}

impl Decrypt {
    pub fn new(identities: &[Identity], input: Box<dyn Read + Send>, name: &str) -> Result<Self> {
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
        let file = Decryptor::new_buffered(Cursor::new(header).chain(input)).map_err(explain)?;
        if file.is_scrypt() {
            let reason = "it was encrypted with a passphrase, which is not supported";
            return Err(AgeError::Unsupported { name, reason }.into());
        }
        if identities.is_empty() {
            return Err(AgeError::NoIdentity { name }.into());
        }
        let stream = file.decrypt(identities.iter().map(Identity::key)).map_err(explain)?;
        Ok(Self { stream: Some(stream), name, offset: 0 })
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

impl Read for Decrypt {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let outcome = self.stream.as_mut().ok_or(Error::AlreadyFailed)?.read(buffer);
        let read = outcome.map_err(|cause| {
            self.stream = None;
            let (name, offset) = (self.name.clone(), self.offset);
            cause.downcast().unwrap_or_else(|_| Error::from(AgeError::Damaged { name, offset }))
        })?;
        self.offset += read as u64;
        Ok(read)
    }
}

/// Puts the input's errors into an [`Error`], so that they are not taken for damage.
struct Input(Box<dyn Read + Send>);

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|cause| match cause.kind() {
            ErrorKind::Interrupted => cause,
            _ => Error::io("read the encrypted input", cause).into(),
        })
    }
}
