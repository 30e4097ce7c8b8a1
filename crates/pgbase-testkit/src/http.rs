//! Reads HTTP/1.1 messages, for connections that carry one exchange each.

use std::io::{self, BufRead, Read};

/// The first line and the headers of a message.
#[derive(Clone, Debug)]
struct Head {
    first_line: String,
    headers: Vec<(String, String)>,
}

impl Head {
    fn read(input: &mut impl BufRead) -> Option<Self> {
        let mut lines = input.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let first_line = lines.next()?;
        let header = |line: String| {
            line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().into()))
        };
        Some(Self { first_line, headers: lines.filter_map(header).collect() })
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0 == name).map(|header| header.1.as_str())
    }

    fn length(&self) -> Option<u64> {
        self.header("content-length").map(|length| length.parse().expect("a length"))
    }

    /// Its text, which tells the receiver not to use the connection again.
    fn closing(&self) -> String {
        let kept = self.headers.iter().filter(|header| header.0 != "connection");
        let headers: String = kept.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!("{}\r\n{headers}connection: close\r\n\r\n", self.first_line)
    }
}

/// The head of a request.
#[derive(Clone, Debug)]
pub struct HttpRequest {
    /// Such as `PUT`.
    pub method: String,
    /// The path and the query.
    pub target: String,
    head: Head,
}

impl HttpRequest {
    /// The value of a header, by its name in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.header(name)
    }

    /// Whether it has this method, and `text` in its target.
    pub fn is(&self, method: &str, text: &str) -> bool {
        self.method == method && self.target.contains(text)
    }

    /// The length of its body.
    pub fn length(&self) -> u64 {
        self.head.length().unwrap_or(0)
    }

    pub(crate) fn read(client: &mut impl BufRead) -> Option<Self> {
        let head = Head::read(client)?;
        let mut words = head.first_line.split(' ');
        Some(Self { method: words.next()?.into(), target: words.next()?.into(), head })
    }

    /// The text to send to the server.
    pub(crate) fn head(&self) -> String {
        self.head.closing()
    }
}

/// Reads the reply to `request`, as the bytes to send to the client.
///
/// It stops where the message ends: SeaweedFS at times keeps a connection for two minutes after it
/// was asked to close it.
pub(crate) fn read_reply(server: &mut impl BufRead, request: &HttpRequest) -> io::Result<Vec<u8>> {
    let head = Head::read(server).ok_or(io::ErrorKind::UnexpectedEof)?;
    let mut reply = head.closing().into_bytes();
    let status = head.first_line.split(' ').nth(1);
    if request.method == "HEAD" || matches!(status, Some("204" | "304")) {
        return Ok(reply);
    }
    if head.header("transfer-encoding") == Some("chunked") {
        while read_chunk(server, &mut reply)? > 0 {}
    } else {
        server.take(head.length().unwrap_or(u64::MAX)).read_to_end(&mut reply)?;
    }
    Ok(reply)
}

/// Appends one chunk with its framing, and returns the size of its data.
fn read_chunk(server: &mut impl BufRead, reply: &mut Vec<u8>) -> io::Result<u64> {
    let mut line = String::new();
    server.read_line(&mut line)?;
    let size = u64::from_str_radix(line.trim(), 16).map_err(io::Error::other)?;
    reply.extend(line.as_bytes());
    server.take(size + "\r\n".len() as u64).read_to_end(reply)?;
    Ok(size)
}
