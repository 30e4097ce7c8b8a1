//! The messages inside the CopyData of `BASE_BACKUP`, on PostgreSQL 15 and later.
//!
//! Older servers run one copy for each archive, and its CopyData is the bare archive: it needs no decoder.

use bytes::BufMut;

use crate::event::string_pair;
use crate::{Chunk, Error, Result, encode};

/// The most bytes that an archive's name and path may take together, terminators included.
pub const MAX_ARCHIVE_HEADER: usize = 8 << 10;

/// One step of a base backup. An archive ends at the next archive, at the manifest or at the end of the copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Message<'a> {
    /// An archive begins.
    Archive {
        /// Its file name, such as `base.tar`. It is the server's word: check it before using it as a path.
        name: &'a [u8],
        /// The tablespace's directory on the server. Empty for the data directory.
        path: &'a [u8],
    },
    /// Bytes of the current archive, or of the manifest. A decoded one is never empty.
    Data(&'a [u8]),
    /// The manifest begins.
    Manifest,
    /// How many bytes of all archives the server has produced so far, before compression.
    Progress(u64),
}

impl Message<'_> {
    /// Appends the message, in its CopyData frame.
    ///
    /// Only `Archive` can fail: if a string holds a NUL, or the two are over [`MAX_ARCHIVE_HEADER`].
    pub fn encode(&self, buf: &mut impl BufMut) -> Result<()> {
        match *self {
            Self::Archive { name, path } => {
                let size = encode::string_size("new archive", name)?
                    + encode::string_size("new archive", path)?;
                check_size(b'n', size)?;
                begin(buf, b'n', size);
                encode::string(buf, name);
                encode::string(buf, path);
            }
            Self::Data(bytes) => {
                for part in encode::parts(bytes) {
                    begin(buf, b'd', part.len());
                    buf.put_slice(part);
                }
            }
            Self::Manifest => begin(buf, b'm', 0),
            Self::Progress(bytes) => {
                begin(buf, b'p', 8);
                buf.put_u64(bytes);
            }
        }
        Ok(())
    }
}

fn begin(buf: &mut impl BufMut, tag: u8, size: usize) {
    encode::header(buf, b'd', 1 + size);
    buf.put_u8(tag);
}

fn check_size(tag: u8, size: usize) -> Result<()> {
    if size > MAX_ARCHIVE_HEADER {
        return Err(Error::TooLarge { tag, size, limit: MAX_ARCHIVE_HEADER });
    }
    Ok(())
}

/// Turns the [`Chunk`]s of a base backup into [`Message`]s, however they are split. It does no I/O.
#[derive(Clone, Debug, Default)]
pub struct Decoder {
    /// The type of the message under way, once its first byte has come.
    tag: Option<u8>,
    /// The parts so far of a split message that is not data.
    held: Vec<u8>,
}

impl Decoder {
    /// A decoder at the start of a copy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next chunk. Data is lent on at once; any other message comes out with its last chunk.
    ///
    /// Fails on an empty, unknown or malformed message, or one over [`MAX_ARCHIVE_HEADER`].
    #[inline]
    pub fn decode<'a>(&'a mut self, chunk: Chunk<'a>) -> Result<Option<Message<'a>>> {
        if chunk.is_first() {
            self.tag = None;
            self.held.clear();
        }
        let (tag, mut body) = match (self.tag, chunk.bytes()) {
            (Some(tag), body) => (tag, body),
            (None, [tag, body @ ..]) => (*tag, body),
            (None, []) if chunk.is_last() => {
                return Err(Error::malformed("base backup", "it is empty"));
            }
            (None, []) => return Ok(None),
        };
        self.tag = Some(tag);
        match tag {
            b'd' => return Ok((!body.is_empty()).then_some(Message::Data(body))),
            b'n' | b'm' | b'p' => check_size(tag, self.held.len() + body.len())?,
            _ => return Err(Error::UnknownType { stream: "base backup", tag }),
        }
        if !(chunk.is_last() && self.held.is_empty()) {
            self.held.extend_from_slice(body);
            body = &self.held;
        }
        chunk.is_last().then(|| whole_message(tag, body)).transpose()
    }
}

fn whole_message(tag: u8, body: &[u8]) -> Result<Message<'_>> {
    match tag {
        b'n' => {
            string_pair("new archive", body).map(|(name, path)| Message::Archive { name, path })
        }
        b'm' if body.is_empty() => Ok(Message::Manifest),
        b'm' => Err(Error::malformed("manifest start", "it has a body")),
        _ => match body.try_into() {
            Ok(bytes) => Ok(Message::Progress(u64::from_be_bytes(bytes))),
            Err(_) => {
                Err(Error::malformed("progress", "it does not hold exactly one 64-bit number"))
            }
        },
    }
}
