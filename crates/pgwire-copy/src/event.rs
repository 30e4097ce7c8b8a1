use crate::{Error, Fields, Result};

/// A message, or a part of a CopyData message, borrowed from the receive buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// CopyOutResponse: the server is about to send data.
    CopyOut(CopyResponse<'a>),
    /// CopyInResponse: the server waits for data.
    CopyIn(CopyResponse<'a>),
    /// CopyBothResponse: data is about to flow both ways.
    CopyBoth(CopyResponse<'a>),
    /// As much of a CopyData message as has arrived.
    Data(Chunk<'a>),
    /// CopyDone: the peer has no more data. The command can still fail.
    Done,
    /// CopyFail: the client gives up, for this reason. Only [`Decoder::frontend`](crate::Decoder::frontend) yields it.
    CopyFail(&'a [u8]),
    /// NoticeResponse. It can come at any time, and the copy goes on.
    Notice(Fields<'a>),
    /// ErrorResponse. It can come at any time, and ends the copy without a CopyDone.
    Error(Fields<'a>),
    /// ParameterStatus. It can come at any time.
    Parameter {
        /// The setting's name.
        name: &'a [u8],
        /// Its new value.
        value: &'a [u8],
    },
    /// Any other message, whole. Later versions will not move such a message to a variant of its
    /// own unless the caller asks, so it is safe to match on the tag.
    Other {
        /// The type byte.
        tag: u8,
        /// What follows the length field.
        body: &'a [u8],
    },
}

/// A part of one CopyData message. It is empty only if the whole message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk<'a> {
    bytes: &'a [u8],
    first: bool,
    last: bool,
}

impl<'a> Chunk<'a> {
    /// A part that begins its message if `first`, and ends it if `last`.
    #[inline]
    pub fn new(bytes: &'a [u8], first: bool, last: bool) -> Self {
        Self { bytes, first, last }
    }

    /// A whole message in one part.
    pub fn whole(bytes: &'a [u8]) -> Self {
        Self::new(bytes, true, true)
    }

    /// The payload.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Whether this part begins its message.
    #[inline]
    pub fn is_first(&self) -> bool {
        self.first
    }

    /// Whether this part ends its message.
    #[inline]
    pub fn is_last(&self) -> bool {
        self.last
    }
}

/// How rows are written in a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Text or CSV. Replication streams announce this too.
    Text,
    /// PostgreSQL's binary COPY format.
    Binary,
}

/// What the server announces when a copy begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyResponse<'a> {
    format: Format,
    columns: &'a [[u8; 2]],
}

impl<'a> CopyResponse<'a> {
    pub(crate) fn parse(body: &'a [u8]) -> Result<Self> {
        let malformed = |reason| Error::malformed("copy response", reason);
        let [format, high, low, codes @ ..] = body else {
            return Err(malformed("it is too short"));
        };
        if codes.len() != 2 * usize::from(u16::from_be_bytes([*high, *low])) {
            return Err(malformed("its length does not match its number of columns"));
        }
        let columns = codes.as_chunks().0;
        if *format > 1 || columns.iter().any(|code| u16::from_be_bytes(*code) > 1) {
            return Err(malformed("a format is neither text nor binary"));
        }
        Ok(Self { format: format_of(*format), columns })
    }

    /// The format of the copy as a whole.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The format of each column.
    pub fn columns(&self) -> impl ExactSizeIterator<Item = Format> + use<'a> {
        self.columns.iter().map(|code| format_of(code[1]))
    }
}

fn format_of(code: u8) -> Format {
    if code == 0 { Format::Text } else { Format::Binary }
}

/// Splits off a NUL-terminated string, and returns it and what follows the NUL.
pub(crate) fn split_string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = bytes.iter().position(|&byte| byte == 0)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

/// Reads a body that consists of exactly two NUL-terminated strings.
pub(crate) fn string_pair<'a>(
    message: &'static str,
    body: &'a [u8],
) -> Result<(&'a [u8], &'a [u8])> {
    split_string(body)
        .and_then(|(first, rest)| match split_string(rest)? {
            (second, []) => Some((first, second)),
            _ => None,
        })
        .ok_or_else(|| Error::malformed(message, "it does not hold exactly two terminated strings"))
}
