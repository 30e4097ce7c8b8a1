//! Gives a whole member to a sink in one call.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use crate::{Error, Member, MemberSink, ReadBuffer, Result};

/// Sends `member` with `contents`, from `begin` to `end`. Blocks as the sink does.
///
/// Fails with [`Error::WrongSize`], before sending anything, unless `contents` has the member's size.
pub fn send_bytes(sink: &mut dyn MemberSink, member: &Member, contents: &[u8]) -> Result<()> {
    let (expected, actual) = (member.size(), contents.len() as u64);
    if actual != expected {
        return Err(Error::WrongSize { path: member.as_path().to_owned(), expected, actual });
    }
    sink.begin(member)?;
    if !contents.is_empty() {
        sink.data(contents)?;
    }
    sink.end()
}

/// Sends `member` with exactly [`Member::size`] bytes from the start of `file`, which may be changing.
///
/// A file that grew is cut, and one that shrank is padded with zeros. Returns how many of the bytes
/// came from the file. Blocks, and fails if the sink or a read does.
///
/// This reads the file. For one that cannot shrink, [`MemberSink::data_from`] lets the sink clone it.
pub fn send_file(sink: &mut dyn MemberSink, member: &Member, file: &File) -> Result<u64> {
    const PIECE: u64 = 256 << 10;
    let size = member.size();
    let piece_at = |offset: u64| (size - offset).min(PIECE) as usize;
    let mut buffer = ReadBuffer::new(piece_at(0));
    sink.begin(member)?;
    let mut read = 0;
    while read < size {
        match file.read_at(&mut buffer[..piece_at(read)], read) {
            Ok(0) => {
                buffer.fill(0);
                break;
            }
            Ok(length) => {
                sink.data(&buffer[..length])?;
                read += length as u64;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(Error::file("read", member.as_path(), error)),
        }
    }
    for offset in (read..size).step_by(PIECE as usize) {
        sink.data(&buffer[..piece_at(offset)])?;
    }
    sink.end()?;
    Ok(read)
}
