//! A loopback TCP proxy that damages what a server sends.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use crate::listener::Listener;
use crate::wait_until;

#[derive(Clone, Copy, Debug)]
enum Action {
    Cut,
    Stall,
    Flip(u8),
}

/// One thing that a [`Proxy`] does to the bytes that go from the server to the client.
///
/// It strikes once on each connection that it applies to: by default on all, at their first byte.
#[derive(Clone, Debug)]
#[must_use]
pub struct Fault {
    action: Action,
    connections: RangeInclusive<usize>,
    marker: Vec<u8>,
    offset: u64,
}

impl Fault {
    /// Closes the connection in place of the chosen byte.
    pub fn cut() -> Self {
        Self::new(Action::Cut)
    }

    /// Holds back the chosen byte and all after it, until [`Proxy::resume`].
    pub fn stall() -> Self {
        Self::new(Action::Stall)
    }

    /// Flips the lowest bit of the chosen byte.
    pub fn flip_bit() -> Self {
        Self::flip(1)
    }

    /// Flips the bits of the chosen byte that are set in `mask`.
    pub fn flip(mask: u8) -> Self {
        Self::new(Action::Flip(mask))
    }

    fn new(action: Action) -> Self {
        Self { action, connections: 0..=usize::MAX, marker: Vec::new(), offset: 0 }
    }

    /// Strikes only the connection of this number, counted from 0.
    pub fn on_connection(self, number: usize) -> Self {
        self.on_connections(number..=number)
    }

    /// Strikes only the connections of these numbers.
    pub fn on_connections(self, connections: RangeInclusive<usize>) -> Self {
        Self { connections, ..self }
    }

    /// Chooses the byte at this offset.
    pub fn at(mut self, offset: u64) -> Self {
        self.offset = offset;
        self
    }

    /// Counts the offset from the end of the first occurrence of these bytes.
    pub fn after(mut self, marker: impl AsRef<[u8]>) -> Self {
        self.marker = marker.as_ref().to_vec();
        self
    }
}

/// Finds a fault's byte in a stream that comes in pieces.
struct ByteFinder<'a> {
    /// Empty once it has been seen.
    marker: &'a [u8],
    window: Vec<u8>,
    remaining: u64,
}

impl ByteFinder<'_> {
    fn find(&mut self, piece: &[u8]) -> Option<usize> {
        let mut start = 0;
        if !self.marker.is_empty() {
            self.window.drain(..self.window.len().saturating_sub(self.marker.len() - 1));
            let carried = self.window.len();
            self.window.extend_from_slice(piece);
            let found = memchr::memmem::find(&self.window, self.marker)?;
            start = found + self.marker.len() - carried;
            self.marker = &[];
        }
        let available = (piece.len() - start) as u64;
        if self.remaining < available {
            return Some(start + self.remaining as usize);
        }
        self.remaining -= available;
        None
    }
}

#[derive(Debug, Default)]
struct State {
    strikes: AtomicUsize,
    resumed: AtomicBool,
}

/// Forwards a loopback port to another, with one [`Fault`]. Chain proxies for more.
#[derive(Debug)]
pub struct Proxy {
    listener: Listener,
    state: Arc<State>,
}

impl Proxy {
    /// Starts a proxy in front of a server's loopback port.
    pub fn start(server_port: u16, fault: Fault) -> Self {
        let state = Arc::new(State::default());
        let shared = Arc::clone(&state);
        let listener = Listener::start(move |number, client| {
            let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)) else { return };
            let _ = server.set_nodelay(true);
            let fault = fault.connections.contains(&number).then_some(&fault);
            let close = || [client, &server].map(|stream| stream.shutdown(Shutdown::Both).is_ok());
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let _ = io::copy(&mut { client }, &mut &server);
                    close();
                });
                let _ = relay(&server, client, fault, &shared);
                close();
            });
        });
        Self { listener, state }
    }

    /// The port for clients, on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.listener.port
    }

    /// A keyword connection string for the superuser, through the proxy.
    pub fn conninfo(&self) -> String {
        self.listener.conninfo()
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.listener.accepted()
    }

    /// How many times the fault has struck. A test should check that it has.
    pub fn strikes(&self) -> usize {
        self.state.strikes.load(SeqCst)
    }

    /// Waits until the fault has struck.
    #[track_caller]
    pub fn wait_for_strike(&self) {
        wait_until("the proxy's fault strikes", || self.strikes() > 0);
    }

    /// Ends every stall, now and to come.
    pub fn resume(&self) {
        self.state.resumed.store(true, SeqCst);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.resume();
    }
}

fn relay(
    mut server: &TcpStream,
    mut client: &TcpStream,
    fault: Option<&Fault>,
    state: &State,
) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    if let Some(fault) = fault {
        let mut finder =
            ByteFinder { marker: &fault.marker, window: Vec::new(), remaining: fault.offset };
        let rest = loop {
            let length = server.read(&mut buffer)?;
            if length == 0 {
                return Ok(());
            }
            let found = finder.find(&buffer[..length]);
            client.write_all(&buffer[..found.unwrap_or(length)])?;
            if let Some(index) = found {
                break &mut buffer[index..length];
            }
        };
        state.strikes.fetch_add(1, SeqCst);
        match fault.action {
            Action::Cut => return Ok(()),
            Action::Flip(mask) => rest[0] ^= mask,
            Action::Stall => {
                while !state.resumed.load(SeqCst) {
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
        }
        client.write_all(rest)?;
    }
    io::copy(&mut server, &mut client).map(drop)
}

#[cfg(test)]
mod tests {
    use super::ByteFinder;

    #[test]
    fn the_same_byte_is_found_however_the_stream_is_split() {
        let stream = b"a mar, a marker, then X and a marker";
        for size in 1..=stream.len() {
            let mut finder = ByteFinder { marker: b"marker", window: Vec::new(), remaining: 7 };
            let found =
                stream.chunks(size).find_map(|piece| finder.find(piece).map(|at| piece[at]));
            assert_eq!(found, Some(b'X'), "in pieces of {size}");
        }
    }
}
