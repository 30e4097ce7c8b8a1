//! An asynchronous stream, polled by a thread that blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::connection::transport::{TICK, Transport};

pub(super) struct Polled<S> {
    stream: Pin<Box<S>>,
    waker: Waker,
    woken: Receiver<()>,
}

struct ChannelWaker(SyncSender<()>);

impl Wake for ChannelWaker {
    fn wake(self: Arc<Self>) {
        // A full channel already holds a wake-up.
        let _ = self.0.try_send(());
    }
}

impl<S> Polled<S> {
    pub fn new(stream: S) -> Self {
        let (sender, woken) = mpsc::sync_channel(1);
        Self { stream: Box::pin(stream), waker: Arc::new(ChannelWaker(sender)).into(), woken }
    }

    fn for_a_tick<T>(
        &mut self,
        mut poll: impl FnMut(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> io::Result<T> {
        let (mut context, start) = (Context::from_waker(&self.waker), Instant::now());
        loop {
            if let Poll::Ready(outcome) = poll(self.stream.as_mut(), &mut context) {
                return outcome;
            }
            let left = TICK.checked_sub(start.elapsed()).ok_or(ErrorKind::WouldBlock)?;
            self.woken.recv_timeout(left).map_err(|_| ErrorKind::WouldBlock)?;
        }
    }
}

impl<S: AsyncRead> Read for Polled<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut buffer = ReadBuf::new(buffer);
        self.for_a_tick(|stream, context| stream.poll_read(context, &mut buffer))?;
        Ok(buffer.filled().len())
    }
}

impl<S: AsyncWrite> Write for Polled<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.for_a_tick(|stream, context| stream.poll_write(context, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.for_a_tick(AsyncWrite::poll_flush)
    }
}

impl<S: AsyncRead + AsyncWrite + Send> Transport for Polled<S> {
    fn close(&mut self) {
        let _ = self.for_a_tick(AsyncWrite::poll_shutdown);
    }
}
