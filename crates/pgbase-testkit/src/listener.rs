//! A loopback listener that serves each connection on a thread.

use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

#[derive(Debug, Default)]
struct State {
    closing: AtomicBool,
    accepted: AtomicUsize,
}

/// Dropping it closes every connection, waits for their threads, and passes on their panics.
#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) port: u16,
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
}

impl Listener {
    /// `serve` gets each connection with its number, counted from 0.
    pub(crate) fn start(serve: impl Fn(usize, &TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a loopback port");
        let port = listener.local_addr().expect("a loopback port").port();
        let state = Arc::new(State::default());
        let shared = Arc::clone(&state);
        let thread = thread::spawn(move || {
            thread::scope(|scope| {
                let mut streams = Vec::new();
                for stream in listener.incoming().flatten() {
                    if shared.closing.load(SeqCst) {
                        break;
                    }
                    let _ = stream.set_nodelay(true);
                    // The socket closes as soon as its thread ends, by a panic too.
                    let stream = Arc::new(stream);
                    streams.push(Arc::downgrade(&stream));
                    let (serve, number) = (&serve, shared.accepted.fetch_add(1, SeqCst));
                    scope.spawn(move || serve(number, &stream));
                }
                for stream in streams.iter().filter_map(std::sync::Weak::upgrade) {
                    let _ = stream.shutdown(Shutdown::Both);
                }
            });
        });
        Self { port, state, thread: Some(thread) }
    }

    pub(crate) fn accepted(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    pub(crate) fn conninfo(&self) -> String {
        format!("host=127.0.0.1 port={} user=postgres", self.port)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.state.closing.store(true, SeqCst);
        // Wakes the thread from `accept`.
        let _ = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port));
        let failed = self.thread.take().is_some_and(|thread| thread.join().is_err());
        assert!(!failed || thread::panicking(), "the test's server panicked");
    }
}
