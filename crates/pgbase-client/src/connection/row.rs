//! One row of a result.

use std::str::FromStr;

use pgbase_core::Result;

use crate::ClientError;

/// One row of a result, with its values in text form.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Row(Vec<Option<Vec<u8>>>);

impl Row {
    pub(super) fn parse(body: &[u8]) -> Result<Self> {
        Self::split(body).ok_or_else(|| ClientError::protocol("malformed row"))
    }

    fn split(body: &[u8]) -> Option<Self> {
        let (count, mut rest) = body.split_first_chunk()?;
        let mut values = Vec::new();
        for _ in 0..u16::from_be_bytes(*count) {
            let length;
            (length, rest) = rest.split_first_chunk()?;
            values.push(match i32::from_be_bytes(*length) {
                -1 => None,
                length => Some(rest.split_off(..usize::try_from(length).ok()?)?.to_vec()),
            });
        }
        rest.is_empty().then_some(Self(values))
    }

    /// The bytes that it takes, which for short values are many more than came from the server.
    pub(super) fn memory(&self) -> usize {
        let values: usize = self.0.iter().flatten().map(Vec::len).sum();
        size_of::<Self>() + size_of_val(&self.0[..]) + values
    }

    /// The value in `column`, counted from zero; `None` if it is NULL or there is no such column.
    pub fn bytes(&self, column: usize) -> Option<&[u8]> {
        self.0.get(column)?.as_deref()
    }

    /// Parses the value in `column`; `None` if it is NULL. Fails if it is not a `T`.
    pub fn optional<T: FromStr>(&self, column: usize) -> Result<Option<T>> {
        let Some(bytes) = self.bytes(column) else { return Ok(None) };
        match str::from_utf8(bytes).ok().and_then(|text| text.parse().ok()) {
            None => Err(ClientError::protocol(format_args!(
                "unexpected value \"{}\"",
                bytes.escape_ascii()
            ))),
            value => Ok(value),
        }
    }

    /// Parses the value in `column`. Fails if it is NULL or not a `T`.
    pub fn get<T: FromStr>(&self, column: usize) -> Result<T> {
        self.optional(column)?
            .ok_or_else(|| ClientError::protocol(format_args!("column {column} has no value")))
    }
}
