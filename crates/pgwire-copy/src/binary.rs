//! The rows of a `COPY ... TO STDOUT (FORMAT binary)`.

use crate::{Error, Result};

const SIGNATURE: &[u8; 11] = b"PGCOPY\n\xff\r\n\0";
/// The signature, the flags and the length of the extension.
const HEADER: usize = 19;

/// A step through the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Item<'a> {
    /// A row begins.
    Row {
        /// How many values follow.
        values: u16,
    },
    /// A value begins.
    Value {
        /// How many bytes follow; `None` for NULL.
        length: Option<usize>,
    },
    /// As much of the value as has arrived, and never nothing.
    Bytes(&'a [u8]),
    /// There are no more rows.
    End,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    #[default]
    Header,
    Extension,
    BetweenValues,
    InValue,
    Ended,
}

/// Turns the CopyData of one binary copy into [`Item`]s, however it is split. It copies no value and
/// allocates nothing.
///
/// ```
/// use pgwire_copy::binary::{Decoder, Item};
///
/// let mut input = &b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\x02hi\xff\xff"[..];
/// let (mut decoder, mut items) = (Decoder::new(), Vec::new());
/// while let Some(item) = decoder.decode(&mut input)? {
///     items.push(item);
/// }
/// decoder.finish()?;
/// assert_eq!(items, [Item::Row { values: 1 }, Item::Value { length: Some(2) }, Item::Bytes(b"hi"), Item::End]);
/// # Ok::<(), pgwire_copy::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Decoder {
    state: State,
    /// The start of a header, a count or a length whose rest has not arrived.
    partial: [u8; HEADER],
    partial_length: usize,
    bytes_left: usize,
    values_left: u16,
}

impl Decoder {
    /// A decoder at the start of a copy.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes the next item off the front of `input`. `None` means that `input` is used up.
    ///
    /// Fails on what is not the binary format, and on bytes after its end.
    #[inline]
    pub fn decode<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Item<'a>>> {
        while !input.is_empty() {
            match self.state {
                State::Header => self.read_header(input)?,
                State::Extension => _ = self.take_bytes(input),
                State::InValue => return Ok(Some(Item::Bytes(self.take_bytes(input)))),
                State::BetweenValues if self.values_left == 0 => return self.read_count(input),
                State::BetweenValues => return self.read_length(input),
                State::Ended => return Err(malformed("there is data after the last row")),
            }
        }
        Ok(None)
    }

    /// Fails unless [`Item::End`] has come. Call it at the copy's CopyDone.
    pub fn finish(&self) -> Result<()> {
        match self.state {
            State::Ended => Ok(()),
            _ => Err(malformed("the rows are cut short")),
        }
    }

    fn read_header(&mut self, input: &mut &[u8]) -> Result<()> {
        let Some(header) = self.gather::<HEADER>(input) else { return Ok(()) };
        let [signature @ .., flags_high, flags_low, _, _, a, b, c, d] = header;
        if signature != *SIGNATURE {
            return Err(malformed("its signature is wrong"));
        }
        // The upper half of the flags is for changes that a reader must understand.
        if [flags_high, flags_low] != [0, 0] {
            return Err(malformed("it has an unknown flag"));
        }
        self.expect_bytes(i32::from_be_bytes([a, b, c, d]), State::Extension)
    }

    fn read_count(&mut self, input: &mut &[u8]) -> Result<Option<Item<'static>>> {
        match self.gather(input).map(i16::from_be_bytes) {
            None => Ok(None),
            Some(-1) => {
                self.state = State::Ended;
                Ok(Some(Item::End))
            }
            Some(count) => {
                let values = count.try_into().map_err(|_| malformed("a count is negative"))?;
                self.values_left = values;
                Ok(Some(Item::Row { values }))
            }
        }
    }

    fn read_length(&mut self, input: &mut &[u8]) -> Result<Option<Item<'static>>> {
        let Some(length) = self.gather(input).map(i32::from_be_bytes) else { return Ok(None) };
        self.values_left -= 1;
        if length == -1 {
            return Ok(Some(Item::Value { length: None }));
        }
        self.expect_bytes(length, State::InValue)?;
        Ok(Some(Item::Value { length: Some(self.bytes_left) }))
    }

    fn expect_bytes(&mut self, length: i32, state: State) -> Result<()> {
        self.bytes_left = length.try_into().map_err(|_| malformed("a length is negative"))?;
        self.state = if length == 0 { State::BetweenValues } else { state };
        Ok(())
    }

    #[inline]
    fn take_bytes<'a>(&mut self, input: &mut &'a [u8]) -> &'a [u8] {
        let bytes;
        (bytes, *input) = input.split_at(self.bytes_left.min(input.len()));
        self.bytes_left -= bytes.len();
        if self.bytes_left == 0 {
            self.state = State::BetweenValues;
        }
        bytes
    }

    /// The next `N` bytes, once they have all come.
    fn gather<const N: usize>(&mut self, input: &mut &[u8]) -> Option<[u8; N]> {
        let bytes;
        (bytes, *input) = input.split_at((N - self.partial_length).min(input.len()));
        self.partial[self.partial_length..][..bytes.len()].copy_from_slice(bytes);
        self.partial_length = (self.partial_length + bytes.len()) % N;
        self.partial.first_chunk().copied().filter(|_| self.partial_length == 0)
    }
}

fn malformed(reason: &'static str) -> Error {
    Error::malformed("binary COPY", reason)
}
