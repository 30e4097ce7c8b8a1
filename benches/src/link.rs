//! A loopback proxy that stands for a network: it limits rates, delays, and counts bytes.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

const PIECE: usize = 256 << 10;
/// How many pieces one direction holds on their way, which is far more than any case has in flight.
const PIECES_IN_FLIGHT: usize = 1024;
/// The idle time that a rate makes up for, so that oversleeping does not lower it.
const CREDIT: Duration = Duration::from_millis(10);
/// What the start-up packet of a replication connection holds.
const REPLICATION: &[u8] = b"\0replication\0";

/// Rates are in bytes a second, and apply to what the server sends.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub connection_rate: Option<u64>,
    pub total_rate: Option<u64>,
    pub round_trip: Duration,
}

/// Forwards a port until it is dropped. Connections end with their clients.
pub struct Link {
    pub port: u16,
    state: Arc<State>,
}

struct State {
    shape: Shape,
    total: Pacer,
    bytes: AtomicU64,
    is_closed: AtomicBool,
}

impl Link {
    pub fn start(server_port: u16, shape: Shape) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (port, total) = (listener.local_addr()?.port(), Pacer::new(shape.total_rate));
        let state = Arc::new(State { shape, total, bytes: 0.into(), is_closed: false.into() });
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !shared.is_closed.load(SeqCst))
            {
                let state = Arc::clone(&shared);
                // A failure closes the connection, which the client then reports.
                thread::spawn(move || state.serve(&client, server_port));
            }
        });
        Ok(Self { port, state })
    }

    /// The bytes of both directions since the last call, apart from replication connections.
    pub fn take_bytes(&self) -> u64 {
        self.state.bytes.swap(0, SeqCst)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.state.is_closed.store(true, SeqCst);
        let _wakes_the_listener = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
    }
}

impl State {
    fn serve(&self, client: &TcpStream, server_port: u16) -> io::Result<()> {
        let server = &TcpStream::connect((Ipv4Addr::LOCALHOST, server_port))?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        let (is_replication, own) =
            (AtomicBool::new(false), Pacer::new(self.shape.connection_rate));
        let count = |bytes: &[u8]| {
            if !is_replication.load(SeqCst) {
                self.bytes.fetch_add(bytes.len() as u64, SeqCst);
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                // A request for TLS may come before the start-up packet.
                let mut first_packets = 0..2;
                self.relay(client, server, |bytes| {
                    if first_packets.next().is_some()
                        && bytes.windows(REPLICATION.len()).any(|it| it == REPLICATION)
                    {
                        is_replication.store(true, SeqCst);
                    }
                    count(bytes);
                });
            });
            self.relay(server, client, |bytes| {
                own.wait(bytes.len());
                self.total.wait(bytes.len());
                count(bytes);
            });
        });
        Ok(())
    }

    /// Copies one direction to its end, and calls `passing` before each piece goes on.
    fn relay(&self, mut from: &TcpStream, mut to: &TcpStream, mut passing: impl FnMut(&[u8])) {
        let (delay, mut buffer) = (self.shape.round_trip / 2, vec![0; PIECE]);
        let (sender, delayed) = mpsc::sync_channel::<(Instant, Vec<u8>)>(PIECES_IN_FLIGHT);
        thread::scope(|scope| {
            scope.spawn(move || {
                let _ends_with_either_side = delayed.into_iter().try_for_each(|(due, bytes)| {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    to.write_all(&bytes)
                });
            });
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                let bytes = &buffer[..length];
                passing(bytes);
                let is_sent = if delay.is_zero() {
                    { to }.write_all(bytes).is_ok()
                } else {
                    sender.send((Instant::now() + delay, bytes.into())).is_ok()
                };
                if !is_sent {
                    break;
                }
            }
            drop(sender);
        });
        let _already_closed = to.shutdown(Shutdown::Write);
    }
}

/// Holds those who share it to a rate.
struct Pacer {
    rate: Option<u64>,
    /// When all bytes so far will have crossed.
    free_at: Mutex<Instant>,
}

impl Pacer {
    fn new(rate: Option<u64>) -> Self {
        Self { rate, free_at: Mutex::new(Instant::now()) }
    }

    fn wait(&self, bytes: usize) {
        let (Some(rate), now) = (self.rate, Instant::now()) else { return };
        let mut free_at = self.free_at.lock().unwrap();
        let due =
            (*free_at).max(now - CREDIT) + Duration::from_secs_f64(bytes as f64 / rate as f64);
        *free_at = due;
        drop(free_at);
        thread::sleep(due.saturating_duration_since(now));
    }
}
