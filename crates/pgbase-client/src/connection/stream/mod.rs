//! Streams that a caller supplies.

mod halves;
#[cfg(feature = "tokio")]
mod polled;

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::transport::{TICK, Transport, is_tick, with_ticks};

/// What a [connector](crate::Config::connector) returns. Each way to make one keeps the connection
/// cancellable. Sockets convert with `into`, and are as fast as those that the client opens.
pub struct ConnectorStream(io::Result<Box<dyn Transport>>);

impl ConnectorStream {
    /// The timeout to give a stream for [`with_timeouts`](Self::with_timeouts).
    pub const TIMEOUT: Duration = TICK;

    /// A stream whose calls fail with `WouldBlock` or `TimedOut`, and can be repeated, when they
    /// have waited for about [`TIMEOUT`](Self::TIMEOUT) or less: another TLS library's stream over
    /// a socket with timeouts, for one. A call that waits longer delays a cancellation as long.
    pub fn with_timeouts(stream: impl Read + Write + Send + 'static) -> Self {
        Self(Ok(Box::new(Timed(stream))))
    }

    /// Two halves that may block for ever, such as the pipes of `ssh -W`.
    ///
    /// Each gets a thread. When the connection is dropped, so is each half, as soon as its current
    /// call returns; dropping `writer` should make the other end hang up.
    pub fn from_halves(
        reader: impl Read + Send + 'static,
        writer: impl Write + Send + 'static,
    ) -> Self {
        Self(halves::Halves::start(reader, writer).map(|halves| Box::new(halves) as _))
    }

    /// An asynchronous stream. It is polled on the connection's thread, so the runtime that it
    /// belongs to must be running on another. A connector can make one with `Handle::block_on`.
    #[cfg(feature = "tokio")]
    pub fn from_tokio(
        stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + 'static,
    ) -> Self {
        Self(Ok(Box::new(polled::Polled::new(stream))))
    }

    pub(super) fn into_transport(self) -> io::Result<Box<dyn Transport>> {
        self.0
    }
}

impl From<TcpStream> for ConnectorStream {
    fn from(stream: TcpStream) -> Self {
        Self(stream.set_nodelay(true).and_then(|()| with_ticks(stream.into())))
    }
}

impl From<UnixStream> for ConnectorStream {
    fn from(stream: UnixStream) -> Self {
        Self(with_ticks(stream.into()))
    }
}

impl fmt::Debug for ConnectorStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectorStream").finish_non_exhaustive()
    }
}

struct Timed<S>(S);

/// Keeps a stream that does not wait at all from spinning.
fn paced<T>(call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    const LEAST_WAIT: Duration = Duration::from_millis(1);
    let start = Instant::now();
    let outcome = call();
    if outcome.as_ref().is_err_and(is_tick) {
        thread::sleep(LEAST_WAIT.saturating_sub(start.elapsed()));
    }
    outcome
}

impl<S: Read> Read for Timed<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        paced(|| self.0.read(buffer))
    }
}

impl<S: Write> Write for Timed<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        paced(|| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        paced(|| self.0.flush())
    }
}

impl<S: Read + Write + Send> Transport for Timed<S> {}
