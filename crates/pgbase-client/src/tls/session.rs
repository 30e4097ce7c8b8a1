//! Records in and out. One read of the socket brings many, which are decrypted where they lie.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;

use rustls::client::UnbufferedClientConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus};

use crate::connection::Transport;

/// More than a bulk transfer gathers for one read, and than rustls takes as a handshake message.
const INCOMING: usize = 544 << 10;
/// A read returns once it has this much, so that its caller finds the bytes in the CPU's cache.
const BATCH: usize = 64 << 10;
/// Room for the framing of a [`BATCH`], and for a key update or an alert ahead of it.
const OVERHEAD: usize = 1 << 10;

pub(super) struct Session {
    transport: Box<dyn Transport>,
    connection: UnbufferedClientConnection,
    incoming: Box<[u8]>,
    /// The part of `incoming` that rustls has yet to finish with.
    unread: Range<usize>,
    /// Plaintext that no reader had room for: never more than `incoming` held.
    spill: io::Cursor<Vec<u8>>,
    outgoing: Vec<u8>,
    peer_closed: bool,
    /// Nothing is read or written after a record was refused.
    failure: Option<String>,
}

enum Operation<'a> {
    Read(&'a mut [u8]),
    Write(&'a [u8]),
    Close,
}

impl Session {
    pub fn new(transport: Box<dyn Transport>, connection: UnbufferedClientConnection) -> Self {
        Self {
            transport,
            connection,
            incoming: vec![0; INCOMING].into(),
            unread: 0..0,
            spill: io::Cursor::default(),
            outgoing: Vec::new(),
            peer_closed: false,
            failure: None,
        }
    }

    pub fn state(&self) -> &rustls::CommonState {
        &self.connection
    }

    /// Takes one step. Call it again for as long as it ticks.
    pub fn shake_hands(&mut self) -> io::Result<()> {
        self.advance(Operation::Write(&[]))?;
        self.flush()?;
        if !self.connection.is_handshaking() {
            return Ok(());
        }
        if self.peer_closed || self.receive()? == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the server hung up"));
        }
        Err(ErrorKind::WouldBlock.into())
    }

    fn receive(&mut self) -> io::Result<usize> {
        self.incoming.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        if self.unread.end == INCOMING {
            return Err(io::Error::new(ErrorKind::InvalidData, "a TLS message is too large"));
        }
        let count = self.transport.read(&mut self.incoming[self.unread.end..])?;
        self.unread.end += count;
        Ok(count)
    }

    /// Works through what has arrived, without reading. Returns how much was read or written.
    fn advance(&mut self, operation: Operation<'_>) -> io::Result<usize> {
        let outcome = match &self.failure {
            Some(reason) => Err(reason.clone()),
            None => self.process(operation).inspect_err(|_| self.send_alert()),
        };
        outcome.map_err(|reason| {
            io::Error::new(ErrorKind::InvalidData, self.failure.insert(reason).clone())
        })
    }

    /// Tells the server why we give up, if that can be done at once, so that its log says so.
    fn send_alert(&mut self) {
        while self.connection.wants_write()
            && let Ok(ConnectionState::EncodeTlsData(data)) =
                self.connection.process_tls_records(&mut []).state
        {
            let _ = enqueue(&mut self.outgoing, data);
        }
        let _ = self.flush();
    }

    fn process(&mut self, mut operation: Operation<'_>) -> Result<usize, String> {
        let mut count = 0;
        loop {
            let UnbufferedStatus { discard, state } =
                self.connection.process_tls_records(&mut self.incoming[self.unread.clone()]);
            self.unread.start += discard;
            match state.map_err(describe)? {
                ConnectionState::ReadTraffic(mut traffic) => {
                    let room = if let Operation::Read(room) = &mut operation {
                        &mut **room
                    } else {
                        &mut []
                    };
                    while let Some(record) = traffic.next_record() {
                        let record = record.map_err(describe)?;
                        self.unread.start += record.discard;
                        let mut payload = record.payload;
                        count += payload.read(&mut room[count..]).unwrap_or(0);
                        self.spill.get_mut().extend_from_slice(payload);
                    }
                    if count > 0 && count >= room.len().min(BATCH) {
                        return Ok(count);
                    }
                }
                ConnectionState::EncodeTlsData(data) => enqueue(&mut self.outgoing, data)?,
                // Queued is as good as sent, since the queue keeps its order.
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::PeerClosed => self.peer_closed = true,
                ConnectionState::WriteTraffic(mut traffic) => {
                    let queue = &mut self.outgoing;
                    match operation {
                        Operation::Read(_) | Operation::Write([]) => {}
                        Operation::Write(bytes) => {
                            count = bytes.len();
                            append(queue, count + OVERHEAD, |room| traffic.encrypt(bytes, room))?;
                        }
                        Operation::Close => {
                            append(queue, OVERHEAD, |room| traffic.queue_close_notify(room))?;
                        }
                    }
                    return Ok(count);
                }
                _ => return Ok(count),
            }
        }
    }
}

fn enqueue<T>(queue: &mut Vec<u8>, mut data: EncodeTlsData<'_, T>) -> Result<(), String> {
    match data.encode(&mut []) {
        Err(EncodeError::InsufficientSize(needed)) => {
            append(queue, needed.required_size, |room| data.encode(room))
        }
        _ => Ok(()),
    }
}

fn append<E: ToString>(
    queue: &mut Vec<u8>,
    room: usize,
    fill: impl FnOnce(&mut [u8]) -> Result<usize, E>,
) -> Result<(), String> {
    let start = queue.len();
    queue.resize(start + room, 0);
    let outcome = fill(&mut queue[start..]);
    queue.truncate(start + outcome.as_ref().map_or(0, |length| *length));
    outcome.map(drop).map_err(|cause| cause.to_string())
}

fn describe(error: rustls::Error) -> String {
    match error {
        // The verifier's own words.
        rustls::Error::General(reason) => reason,
        rustls::Error::AlertReceived(alert) => format!("the server sent the TLS alert {alert:?}"),
        rustls::Error::DecryptError => "a TLS record was damaged on its way".into(),
        error => error.to_string(),
    }
}

impl Read for Session {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.spill.read(buffer)?;
        if self.spill.position() == self.spill.get_ref().len() as u64 {
            self.spill.get_mut().clear();
            self.spill.set_position(0);
        }
        if count > 0 || buffer.is_empty() {
            return Ok(count);
        }
        let count = self.advance(Operation::Read(buffer))?;
        // PostgreSQL's own framing shows a stream that was cut short.
        if count > 0 || self.peer_closed || self.receive()? == 0 {
            return Ok(count);
        }
        match self.advance(Operation::Read(buffer))? {
            0 if !self.peer_closed => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }
}

impl Write for Session {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        self.advance(Operation::Write(&bytes[..bytes.len().min(BATCH)]))
    }

    fn flush(&mut self) -> io::Result<()> {
        while !self.outgoing.is_empty() {
            match self.transport.write(&self.outgoing)? {
                0 => return Err(ErrorKind::WriteZero.into()),
                written => drop(self.outgoing.drain(..written)),
            }
        }
        self.transport.flush()
    }
}

impl Transport for Session {
    fn gather(&mut self, bytes: usize) -> io::Result<()> {
        self.transport.gather(bytes)
    }

    fn close(&mut self) {
        let _ = self.advance(Operation::Close).and_then(|_| self.flush());
        self.transport.close();
    }
}
