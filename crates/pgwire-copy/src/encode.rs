//! Appends whole messages to a buffer.
//!
//! Nothing here does I/O, and a function that fails has written nothing. As with any use of [`BufMut`], a buffer
//! that cannot grow must have room.

use bytes::BufMut;

use crate::{Error, Format, Result};

/// The largest body that a server accepts.
const MAX_BODY: usize = (1 << 30) - 6;

/// The most payload that goes in one message, leaving room for the header of a message inside it.
pub(crate) const MAX_PAYLOAD: usize = MAX_BODY - 32;

/// CopyData. A payload of about 1 GiB or more, which no one message can hold, is spread over several.
pub fn data(buf: &mut impl BufMut, bytes: &[u8]) {
    for part in parts(bytes) {
        header(buf, b'd', part.len());
        buf.put_slice(part);
    }
}

/// The header alone of a CopyData message, so that its `size` bytes of payload can be sent from where they lie.
///
/// Fails if one message cannot hold that many.
pub fn data_header(buf: &mut impl BufMut, size: usize) -> Result<()> {
    checked_header(buf, b'd', size)
}

/// CopyDone.
pub fn done(buf: &mut impl BufMut) {
    header(buf, b'c', 0);
}

/// CopyFail. So that giving up cannot itself fail, `reason` is cut at its first NUL and at 8 KiB.
pub fn fail(buf: &mut impl BufMut, reason: &str) {
    // A server drops the connection if a CopyFail is over 10,000 bytes long.
    let end = reason.floor_char_boundary(reason.find('\0').unwrap_or(reason.len()).min(8 << 10));
    header(buf, b'f', end + 1);
    string(buf, &reason.as_bytes()[..end]);
}

/// CopyOutResponse, with every column in `format`.
pub fn copy_out(buf: &mut impl BufMut, format: Format, columns: u16) {
    response(buf, b'H', format, columns);
}

/// CopyInResponse, with every column in `format`.
pub fn copy_in(buf: &mut impl BufMut, format: Format, columns: u16) {
    response(buf, b'G', format, columns);
}

/// CopyBothResponse, with every column in `format`.
pub fn copy_both(buf: &mut impl BufMut, format: Format, columns: u16) {
    response(buf, b'W', format, columns);
}

/// NoticeResponse, from type bytes and values: `S` and `V` for severity, `C` for SQLSTATE, `M` for the message.
///
/// Fails if a field holds a NUL, or the whole is too large for a message.
pub fn notice(buf: &mut impl BufMut, fields: &[(u8, &[u8])]) -> Result<()> {
    report(buf, b'N', fields)
}

/// ErrorResponse. Takes the same fields as [`notice`], and fails in the same ways.
pub fn error(buf: &mut impl BufMut, fields: &[(u8, &[u8])]) -> Result<()> {
    report(buf, b'E', fields)
}

/// ParameterStatus. Fails if a string holds a NUL, or the whole is too large for a message.
pub fn parameter(buf: &mut impl BufMut, name: &[u8], value: &[u8]) -> Result<()> {
    let size = string_size("ParameterStatus", name)? + string_size("ParameterStatus", value)?;
    checked_header(buf, b'S', size)?;
    string(buf, name);
    string(buf, value);
    Ok(())
}

/// Any message, from its type byte and body. Fails if the body is too large for a message.
pub fn message(buf: &mut impl BufMut, tag: u8, body: &[u8]) -> Result<()> {
    checked_header(buf, tag, body.len())?;
    buf.put_slice(body);
    Ok(())
}

fn response(buf: &mut impl BufMut, tag: u8, format: Format, columns: u16) {
    let code = u8::from(format == Format::Binary);
    header(buf, tag, 3 + 2 * usize::from(columns));
    buf.put_u8(code);
    buf.put_u16(columns);
    for _ in 0..columns {
        buf.put_u16(code.into());
    }
}

fn report(buf: &mut impl BufMut, tag: u8, fields: &[(u8, &[u8])]) -> Result<()> {
    let mut size = 1usize;
    for &(kind, value) in fields {
        if kind == 0 {
            return Err(Error::malformed("error or notice", "a field's type is NUL"));
        }
        size = size.saturating_add(1 + string_size("error or notice", value)?);
    }
    checked_header(buf, tag, size)?;
    for &(kind, value) in fields {
        buf.put_u8(kind);
        string(buf, value);
    }
    buf.put_u8(0);
    Ok(())
}

/// Cuts a payload into what single messages can hold. An empty payload is one empty part.
pub(crate) fn parts(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.chunks(MAX_PAYLOAD).chain(bytes.is_empty().then_some(bytes))
}

/// `size` is at most `MAX_BODY`.
pub(crate) fn header(buf: &mut impl BufMut, tag: u8, size: usize) {
    buf.put_u8(tag);
    buf.put_u32(size as u32 + 4);
}

fn checked_header(buf: &mut impl BufMut, tag: u8, size: usize) -> Result<()> {
    if size > MAX_BODY {
        return Err(Error::TooLarge { tag, size, limit: MAX_BODY });
    }
    header(buf, tag, size);
    Ok(())
}

/// The size of `value` with its terminator.
pub(crate) fn string_size(message: &'static str, value: &[u8]) -> Result<usize> {
    if value.contains(&0) {
        return Err(Error::malformed(message, "a string holds a NUL"));
    }
    Ok(value.len() + 1)
}

pub(crate) fn string(buf: &mut impl BufMut, value: &[u8]) {
    buf.put_slice(value);
    buf.put_u8(0);
}
