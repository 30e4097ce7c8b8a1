//! A server's side of one connection, kept in memory and sent again without copying.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::net::TcpStream;
use std::ops::Range;

use pgwire_copy::encode;
use rustix::fs::{MemfdFlags, memfd_create, sendfile};

const MESSAGE_SIZE: usize = 256 << 10;

const COPY_DATA: u8 = b'd';
const READY_FOR_QUERY: u8 = b'Z';
const TERMINATE: u8 = b'X';
/// Begins a CopyData message that holds part of an archive or of the manifest.
const CONTENTS: u8 = b'd';

pub struct Recording {
    memory: File,
    /// The reply to each of the client's messages, of which the first is the startup packet.
    replies: Vec<Range<u64>>,
}

impl Recording {
    /// Stands between a client and a server that trusts it, until the client says goodbye.
    pub fn make(mut client: &TcpStream, mut server: &TcpStream) -> io::Result<Self> {
        let memory = memfd_create("recording", MemfdFlags::CLOEXEC)?.into();
        let mut recording = Self { memory, replies: Vec::new() };
        let mut from_server = BufReader::with_capacity(MESSAGE_SIZE, server);
        let mut request = Vec::new();
        read_sized(&mut client, &mut request)?;
        loop {
            server.write_all(&request)?;
            let start = recording.bytes();
            copy_reply(&mut from_server, &mut recording.memory)?;
            let reply = start..recording.memory.stream_position()?;
            recording.send(client, reply.clone())?;
            recording.replies.push(reply);
            if read_message(&mut client, &mut request)? == TERMINATE {
                server.write_all(&request)?;
                return Ok(recording);
            }
        }
    }

    pub fn bytes(&self) -> u64 {
        self.replies.last().map_or(0, |reply| reply.end)
    }

    /// Answers a client that asks what the recorded one did.
    pub fn converse(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut request = Vec::new();
        read_sized(&mut client, &mut request)?;
        for reply in &self.replies {
            self.send(client, reply.clone())?;
            read_message(&mut client, &mut request)?;
        }
        Ok(())
    }

    /// Sends all the replies, unasked.
    pub fn send_all(&self, client: &TcpStream) -> io::Result<()> {
        self.send(client, 0..self.bytes())
    }

    fn send(&self, client: &TcpStream, Range { mut start, end }: Range<u64>) -> io::Result<()> {
        while start < end {
            let length = (end - start).min(1 << 30) as usize;
            rustix::io::retry_on_intr(|| sendfile(client, &self.memory, Some(&mut start), length))?;
        }
        Ok(())
    }
}

/// Copies messages up to ReadyForQuery, and packs a backup's contents into larger ones.
fn copy_reply(server: &mut impl Read, output: &mut impl Write) -> io::Result<()> {
    let (mut message, mut contents) = (Vec::new(), Vec::new());
    loop {
        let tag = read_message(server, &mut message)?;
        if let [COPY_DATA, _, _, _, _, CONTENTS, bytes @ ..] = &message[..] {
            contents.extend_from_slice(bytes);
            let whole = contents.len() - contents.len() % MESSAGE_SIZE;
            write_contents(output, &contents[..whole])?;
            contents.drain(..whole);
            continue;
        }
        write_contents(output, &contents)?;
        contents.clear();
        output.write_all(&message)?;
        if tag == READY_FOR_QUERY {
            return Ok(());
        }
    }
}

fn write_contents(output: &mut impl Write, contents: &[u8]) -> io::Result<()> {
    contents.chunks(MESSAGE_SIZE).try_for_each(|part| {
        let mut header = Vec::new();
        encode::data_header(&mut header, 1 + part.len()).map_err(io::Error::other)?;
        header.push(CONTENTS);
        output.write_all(&header)?;
        output.write_all(part)
    })
}

/// Replaces `message` with the next one, header and all, and returns its type.
fn read_message(input: &mut impl Read, message: &mut Vec<u8>) -> io::Result<u8> {
    message.clear();
    message.push(0);
    input.read_exact(message)?;
    read_sized(input, message)?;
    Ok(message[0])
}

/// Appends a length, which counts itself, and the bytes that it announces.
fn read_sized(input: &mut impl Read, message: &mut Vec<u8>) -> io::Result<()> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    message.extend(length);
    let start = message.len();
    message.resize(start + (u32::from_be_bytes(length) as usize).saturating_sub(4), 0);
    input.read_exact(&mut message[start..])
}

#[cfg(test)]
mod tests {
    use pgbase_testkit::noise;
    use pgwire_copy::encode;

    use super::{MESSAGE_SIZE, copy_reply};

    #[test]
    fn contents_are_repacked_and_other_messages_keep_their_place() {
        let archive = noise(1, 2 * MESSAGE_SIZE + 100);
        let reply = |size| {
            let mut wire = Vec::new();
            encode::data(&mut wire, b"nbase.tar\0\0");
            archive.chunks(size).for_each(|part| encode::data(&mut wire, &[b"d", part].concat()));
            encode::data(&mut wire, b"m");
            encode::data(&mut wire, b"d{}");
            encode::done(&mut wire);
            encode::message(&mut wire, b'Z', b"I").unwrap();
            wire
        };
        let mut repacked = Vec::new();
        copy_reply(&mut &reply(30_000)[..], &mut repacked).unwrap();
        assert!(repacked == reply(MESSAGE_SIZE));
    }
}
