//! The start of an age file, and the key that it holds.

use std::io::{BufRead, Read};
use std::sync::OnceLock;

use age::DecryptError;
use age::secrecy::ExposeSecret;
use age_core::format::{FileKey, Stanza};
use pgbase_core::{Error, Result};

use crate::layout::NONCE;
use crate::{AgeError, Identity};

const MAGIC: &[u8] = b"age-encryption.org/v1\n";
const ARMOR: &[u8] = b"-----BEGIN AGE ENCRYPTED FILE-----";
/// How much of a file [`looks_encrypted`] needs.
pub(crate) const SNIFF_LENGTH: u64 = ARMOR.len() as u64;

/// The age crate sets no limit, and parses the header anew after each line.
pub(crate) const HEADER_LIMIT: u64 = 128 << 10;
const HEADER_LINE_LIMIT: usize = 4096;

pub(crate) fn looks_encrypted(start: &[u8]) -> bool {
    start.starts_with(MAGIC) || start.starts_with(ARMOR)
}

/// All that comes before a file's first chunk.
pub(crate) struct Header {
    pub bytes: Vec<u8>,
    /// Kept once it is unwrapped, since that takes public-key operations.
    file_key: OnceLock<FileKey>,
}

impl Header {
    pub fn read(input: &mut impl BufRead, name: &str) -> Result<Self> {
        let unsupported = |reason| AgeError::Unsupported { name: name.into(), reason };
        let unreadable = |cause| Error::io("read the input", cause);
        let (mut input, mut bytes) = (input.take(HEADER_LIMIT), Vec::new());
        for _ in 0..HEADER_LINE_LIMIT {
            let line = bytes.len();
            let read = input.read_until(b'\n', &mut bytes).map_err(unreadable)?;
            if bytes.starts_with(ARMOR) {
                let reason = "it is ASCII-armored; only binary age files are supported";
                return Err(unsupported(reason).into());
            } else if !bytes.starts_with(MAGIC) && !MAGIC.starts_with(&bytes) {
                let reason = "it is not an age file, or its start is altered";
                return Err(Error::Damaged(unsupported(reason).into()));
            } else if bytes[line..].starts_with(b"--- ") && bytes.ends_with(b"\n") {
                input.set_limit(NONCE);
                input.read_to_end(&mut bytes).map_err(unreadable)?;
                return Ok(Self { bytes, file_key: OnceLock::new() });
            } else if read == 0 {
                break;
            }
        }
        Err(AgeError::DamagedHeader { name: name.into() }.into())
    }

    pub fn len(&self) -> u64 {
        self.bytes.len() as u64
    }
}

/// Gives the age crate a header's key, and asks the identities for it only the first time.
pub(crate) struct Unwrapper<'a>(pub &'a Header, pub &'a [Identity]);

impl age::Identity for Unwrapper<'_> {
    fn unwrap_stanza(&self, stanza: &Stanza) -> Option<Result<FileKey, DecryptError>> {
        self.unwrap_stanzas(std::slice::from_ref(stanza))
    }

    fn unwrap_stanzas(&self, stanzas: &[Stanza]) -> Option<Result<FileKey, DecryptError>> {
        let Self(header, identities) = self;
        let key = match header.file_key.get() {
            Some(key) => key,
            None => match identities.iter().find_map(|it| it.key().unwrap_stanzas(stanzas))? {
                Ok(key) => header.file_key.get_or_init(|| key),
                Err(error) => return Some(Err(error)),
            },
        };
        Some(Ok(FileKey::init_with_mut(|copy| copy.copy_from_slice(key.expose_secret()))))
    }
}
