use crate::event::{split_string, string_pair};
use crate::{Chunk, CopyResponse, Error, Event, Fields, Result};

/// The type byte and the length field.
const HEADER: usize = 5;

/// Turns received bytes into [`Event`]s. It does no I/O and owns no buffer.
///
/// ```
/// use pgwire_copy::{Chunk, Decoder, Event};
///
/// let mut decoder = Decoder::new();
/// // Two of this message's five bytes have arrived.
/// assert_eq!(decoder.decode(b"d\0\0\0\x09he")?, (7, Some(Event::Data(Chunk::new(b"he", true, false)))));
/// assert_eq!(decoder.decode(b"lloc\0")?, (3, Some(Event::Data(Chunk::new(b"llo", false, true)))));
/// assert_eq!(decoder.decode(b"c\0")?, (0, None));
/// assert_eq!(decoder.decode(b"c\0\0\0\x04")?, (5, Some(Event::Done)));
/// # Ok::<(), pgwire_copy::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Decoder {
    /// Bytes of the current CopyData message that have not been handed over yet.
    data_left: usize,
    limit: usize,
    from_frontend: bool,
}

impl Decoder {
    /// The default for [`Decoder::set_message_limit`]: 16 MiB.
    pub const DEFAULT_MESSAGE_LIMIT: usize = 16 << 20;

    /// A decoder for what a server sends.
    pub fn new() -> Self {
        Self { data_left: 0, limit: Self::DEFAULT_MESSAGE_LIMIT, from_frontend: false }
    }

    /// A decoder for what a client sends after its start-up packet.
    ///
    /// Type bytes mean other things in this direction, so it yields only [`Event::Data`], [`Event::Done`],
    /// [`Event::CopyFail`] and [`Event::Other`].
    pub fn frontend() -> Self {
        Self { from_frontend: true, ..Self::new() }
    }

    /// Sets the largest body allowed in a message other than CopyData. CopyData is never held whole, and has no limit.
    pub fn set_message_limit(&mut self, bytes: usize) {
        self.limit = bytes;
    }

    /// Whether a CopyData message has begun and not ended.
    pub fn is_mid_message(&self) -> bool {
        self.data_left > 0
    }

    /// Decodes the event at the front of `input`, and says how many bytes it took.
    ///
    /// `(0, None)` asks for more: call again with the same bytes and those that follow them.
    ///
    /// Fails on a malformed message, and on one over the limit as soon as its header is seen. A failure takes nothing.
    #[inline]
    pub fn decode<'a>(&mut self, input: &'a [u8]) -> Result<(usize, Option<Event<'a>>)> {
        if self.data_left > 0 {
            if input.is_empty() {
                return Ok((0, None));
            }
            let chunk = self.take_data(input, false);
            return Ok((chunk.bytes().len(), Some(Event::Data(chunk))));
        }
        let Some((tag, size)) = self.header(input)? else { return Ok((0, None)) };
        let body = &input[HEADER..];
        if body.len() < least_body(tag, size) {
            return Ok((0, None));
        }
        if tag == b'd' {
            self.data_left = size;
            let chunk = self.take_data(body, true);
            return Ok((HEADER + chunk.bytes().len(), Some(Event::Data(chunk))));
        }
        Ok((HEADER + size, Some(self.whole_message(tag, &body[..size])?)))
    }

    /// How long `input` must be, as far as it shows, before `decode` yields an event.
    #[inline]
    pub(crate) fn wanted(&self, input: &[u8]) -> Result<usize> {
        if self.data_left > 0 {
            return Ok(1);
        }
        Ok(HEADER + self.header(input)?.map_or(0, |(tag, size)| least_body(tag, size)))
    }

    /// The type byte and the size of the body.
    #[inline]
    fn header(&self, input: &[u8]) -> Result<Option<(u8, usize)>> {
        let Some(&[tag, length @ ..]) = input.first_chunk::<HEADER>() else { return Ok(None) };
        let length = i32::from_be_bytes(length);
        let Some(size) = usize::try_from(length).ok().and_then(|length| length.checked_sub(4))
        else {
            return Err(Error::InvalidLength { tag, length });
        };
        if tag != b'd' && size > self.limit {
            return Err(Error::TooLarge { tag, size, limit: self.limit });
        }
        Ok(Some((tag, size)))
    }

    #[inline]
    fn take_data<'a>(&mut self, input: &'a [u8], first: bool) -> Chunk<'a> {
        let taken = input.len().min(self.data_left);
        self.data_left -= taken;
        Chunk::new(&input[..taken], first, self.data_left == 0)
    }

    fn whole_message<'a>(&self, tag: u8, body: &'a [u8]) -> Result<Event<'a>> {
        Ok(match tag {
            b'c' if body.is_empty() => Event::Done,
            b'c' => return Err(Error::malformed("CopyDone", "it has a body")),
            b'f' if self.from_frontend => match split_string(body) {
                Some((reason, [])) => Event::CopyFail(reason),
                _ => {
                    return Err(Error::malformed(
                        "CopyFail",
                        "it does not hold exactly one terminated string",
                    ));
                }
            },
            _ if self.from_frontend => Event::Other { tag, body },
            b'H' => Event::CopyOut(CopyResponse::parse(body)?),
            b'G' => Event::CopyIn(CopyResponse::parse(body)?),
            b'W' => Event::CopyBoth(CopyResponse::parse(body)?),
            b'N' => Event::Notice(Fields::parse(body)?),
            b'E' => Event::Error(Fields::parse(body)?),
            b'S' => {
                let (name, value) = string_pair("ParameterStatus", body)?;
                Event::Parameter { name, value }
            }
            _ => Event::Other { tag, body },
        })
    }
}

impl Default for Decoder {
    fn default() -> Self {
        Self::new()
    }
}

/// How much of a body must be at hand for its first event.
#[inline]
fn least_body(tag: u8, size: usize) -> usize {
    if tag == b'd' { size.min(1) } else { size }
}
