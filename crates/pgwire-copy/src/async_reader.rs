use tokio::io::{AsyncRead, AsyncReadExt};

use crate::buffer::{Buffer, DEFAULT_CAPACITY};
use crate::reader::methods_without_io;
use crate::{Decoder, Event, Result};

/// Reads [`Event`]s from tokio's [`AsyncRead`], and buffers as [`Reader`](crate::Reader) does.
///
/// Its futures are cancel-safe: dropping one, as `select!` does, loses no bytes.
#[derive(Debug)]
pub struct AsyncReader<R> {
    inner: R,
    buffer: Buffer,
}

impl<R> AsyncReader<R> {
    methods_without_io!();

    fn from_parts(inner: R, buffer: Buffer) -> Self {
        Self { inner, buffer }
    }
}

impl<R: AsyncRead + Unpin> AsyncReader<R> {
    /// The next event, after as many reads as it takes. Cancel-safe.
    ///
    /// Fails as [`fill`](Self::fill) and [`Decoder::decode`] do.
    pub async fn next_event(&mut self) -> Result<Event<'_>> {
        while !self.buffer.has_event()? {
            self.fill().await?;
        }
        self.buffer.promised_event()
    }

    /// Reads once into all the free room, and returns the number of bytes read. Cancel-safe.
    ///
    /// Call it when [`buffered_event`](Self::buffered_event) gives `None`. It returns 0, without reading, only if the
    /// buffer is full of events. The end of input is [`Error::Eof`](crate::Error::Eof), and a failed read
    /// [`Error::Io`](crate::Error::Io).
    pub async fn fill(&mut self) -> Result<usize> {
        let room = self.buffer.room()?;
        if room.is_empty() {
            return Ok(0);
        }
        let count = self.inner.read(room).await?;
        self.buffer.received(count)
    }
}
