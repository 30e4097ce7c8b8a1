//! A server that says what a test tells it to, for faults that a real one will not produce.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::listener::Listener;
use crate::process::HANG_TIMEOUT;

/// Runs a script on each connection to a loopback port. A panic in the script fails the test
/// when the server is dropped.
#[derive(Debug)]
pub struct ScriptedServer(Listener);

impl ScriptedServer {
    /// Starts listening. A connection is closed when its script returns.
    pub fn start(script: impl Fn(&mut Session<'_>) + Send + Sync + 'static) -> Self {
        Self(Listener::start(move |number, stream| {
            stream.set_read_timeout(Some(HANG_TIMEOUT)).expect("a read timeout");
            script(&mut Session { stream, number });
        }))
    }

    /// Its port, on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.0.port
    }

    /// A keyword connection string for it.
    pub fn conninfo(&self) -> String {
        self.0.conninfo()
    }
}

/// The server's end of one connection. Sending to a client that has left does nothing.
#[derive(Debug)]
pub struct Session<'a> {
    stream: &'a TcpStream,
    number: usize,
}

impl Session<'_> {
    /// Which connection this is, counted from 0.
    pub fn number(&self) -> usize {
        self.number
    }

    /// Declines encryption, and returns the parameters of the startup packet.
    #[track_caller]
    pub fn read_startup(&mut self) -> Vec<(String, String)> {
        loop {
            let packet = self.read_body().expect("the client left before its startup packet");
            // Requests for TLS and for GSSAPI.
            if matches!(packet[..], [0x04, 0xd2, 0x16, 0x2f | 0x30]) {
                self.send_raw(b"N");
                continue;
            }
            let text = String::from_utf8_lossy(&packet[4..]);
            let words: Vec<_> = text.split_terminator('\0').collect();
            return words.chunks_exact(2).map(|pair| (pair[0].into(), pair[1].into())).collect();
        }
    }

    /// Lets the client in without a password, as a server of this version, such as `18.1`.
    #[track_caller]
    pub fn accept(&mut self, server_version: &str) {
        self.read_startup();
        self.send(b'R', &[0; 4]);
        self.send(b'S', format!("server_version\0{server_version}\0").as_bytes());
        self.send(b'S', b"integer_datetimes\0on\0");
        self.send(b'K', &[0; 8]);
        self.ready();
    }

    /// The next message's type and body, or `None` once the client has left.
    pub fn read_message(&mut self) -> Option<(u8, Vec<u8>)> {
        let mut tag = [0];
        self.stream.read_exact(&mut tag).ok()?;
        Some((tag[0], self.read_body()?))
    }

    /// The next simple query, or `None` once the client has left. Panics at other messages.
    #[track_caller]
    pub fn read_query(&mut self) -> Option<String> {
        match self.read_message()? {
            (b'Q', text) => Some(String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned()),
            (b'X', _) => None,
            (tag, _) => panic!("expected a query, got a message of type {:?}", char::from(tag)),
        }
    }

    /// Waits until the client leaves, ignoring what it sends.
    pub fn wait_for_close(&mut self) {
        while self.read_message().is_some() {}
    }

    fn read_body(&mut self) -> Option<Vec<u8>> {
        let mut length = [0; 4];
        self.stream.read_exact(&mut length).ok()?;
        let length = u32::from_be_bytes(length).checked_sub(4).expect("a length of 4 or more");
        let mut body = Vec::new();
        self.stream.take(length.into()).read_to_end(&mut body).ok()?;
        (body.len() == length as usize).then_some(body)
    }

    /// Sends bytes as they are.
    pub fn send_raw(&mut self, bytes: &[u8]) {
        let _ = self.stream.write_all(bytes);
    }

    /// Sends one message: `d` is CopyData, `c` CopyDone.
    pub fn send(&mut self, tag: u8, body: &[u8]) {
        let length = u32::try_from(body.len() + 4).expect("a message under 4 GiB");
        self.send_raw(&[&[tag], &length.to_be_bytes()[..], body].concat());
    }

    /// Sends a result set of text columns, and its CommandComplete.
    pub fn rows(&mut self, columns: &[&str], rows: &[&[Option<&str>]]) {
        let mut description = (columns.len() as u16).to_be_bytes().to_vec();
        for column in columns {
            description.extend(column.bytes().chain([0]));
            // No table or column, type `text`, variable length, no modifier, text format.
            description.extend([0, 0, 0, 0, 0, 0, 0, 0, 0, 25, 255, 255, 255, 255, 255, 255, 0, 0]);
        }
        self.send(b'T', &description);
        for row in rows {
            let mut body = (row.len() as u16).to_be_bytes().to_vec();
            for value in *row {
                body.extend(value.map_or(-1, |text| text.len() as i32).to_be_bytes());
                body.extend(value.unwrap_or_default().bytes());
            }
            self.send(b'D', &body);
        }
        self.complete("SELECT");
    }

    /// Sends CopyOutResponse.
    pub fn copy_out(&mut self) {
        self.send(b'H', &[0; 3]);
    }

    /// Sends CopyBothResponse.
    pub fn copy_both(&mut self) {
        self.send(b'W', &[0; 3]);
    }

    /// Sends CommandComplete.
    pub fn complete(&mut self, command: &str) {
        self.send(b'C', format!("{command}\0").as_bytes());
    }

    /// Sends ReadyForQuery.
    pub fn ready(&mut self) {
        self.send(b'Z', b"I");
    }

    /// Sends an error with this SQLSTATE.
    pub fn error(&mut self, code: &str, message: &str) {
        self.send(b'E', format!("SERROR\0VERROR\0C{code}\0M{message}\0\0").as_bytes());
    }

    /// Sends a notice.
    pub fn notice(&mut self, message: &str) {
        self.send(b'N', format!("SNOTICE\0VNOTICE\0C00000\0M{message}\0\0").as_bytes());
    }
}
