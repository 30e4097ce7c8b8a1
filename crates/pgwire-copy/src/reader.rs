use std::io::{ErrorKind, Read};
use std::time::Duration;

use crate::buffer::{Buffer, DEFAULT_CAPACITY};
use crate::{Decoder, Error, Event, Result};

/// What the two readers have in common.
macro_rules! methods_without_io {
    () => {
        /// Reads what a server sends, through a buffer of 256 KiB.
        pub fn new(inner: R) -> Self {
            Self::with_capacity(DEFAULT_CAPACITY, inner)
        }

        /// Reads what a server sends, through a buffer of `capacity` bytes.
        pub fn with_capacity(capacity: usize, inner: R) -> Self {
            Self::with_decoder(capacity, Decoder::new(), inner)
        }

        /// Reads with the given decoder, such as [`Decoder::frontend`], through a buffer of `capacity` bytes.
        pub fn with_decoder(capacity: usize, decoder: Decoder, inner: R) -> Self {
            Self::from_parts(inner, Buffer::new(capacity, decoder))
        }

        /// See [`Decoder::set_message_limit`].
        pub fn set_message_limit(&mut self, bytes: usize) {
            self.buffer.decoder.set_message_limit(bytes);
        }

        /// The underlying stream.
        pub fn get_ref(&self) -> &R {
            &self.inner
        }

        /// The underlying stream, for writing to it or setting its options. Reading from it breaks the framing.
        pub fn get_mut(&mut self) -> &mut R {
            &mut self.inner
        }

        /// Gives the stream back. Whatever [`buffered`](Self::buffered) shows is lost.
        pub fn into_inner(self) -> R {
            self.inner
        }

        /// Bytes that have been read and not yet decoded.
        pub fn buffered(&self) -> &[u8] {
            self.buffer.pending()
        }

        /// The next event if it has already been read. Does no I/O, and fails as [`Decoder::decode`] does.
        #[inline]
        pub fn buffered_event(&mut self) -> Result<Option<Event<'_>>> {
            self.buffer.event()
        }
    };
}
#[cfg(feature = "tokio")]
pub(crate) use methods_without_io;

/// Reads [`Event`]s from a blocking or non-blocking [`Read`].
///
/// It has its own buffer, so give it the bare socket. The buffer grows only for a message other than CopyData that
/// does not fit, as that message's bytes arrive and never past the message limit.
///
/// A failed read loses nothing: after a timeout ([`Error::is_timeout`]), call again.
#[derive(Debug)]
pub struct Reader<R> {
    inner: R,
    buffer: Buffer,
    pause: Duration,
    /// The last read got little, so the sender is the slower side.
    is_ahead: bool,
}

impl<R> Reader<R> {
    methods_without_io!();

    fn from_parts(inner: R, buffer: Buffer) -> Self {
        Self { inner, buffer, pause: Duration::ZERO, is_ahead: false }
    }

    /// After a read that fills less than half of the buffer, sleeps this long before the next. Zero by default.
    ///
    /// A server sends 8 KiB at a time, and waking for each costs a client more than all else. In a bulk copy over TCP,
    /// a millisecond saves most of that, and delays a message by no more than itself. A Unix socket holds only about
    /// 200 KiB, so give it a tenth of that time.
    pub fn set_pause(&mut self, pause: Duration) {
        self.pause = pause;
    }
}

impl<R: Read> Reader<R> {
    /// The next event. Blocks for as many reads as it takes.
    ///
    /// Fails as [`fill`](Self::fill) and [`Decoder::decode`] do.
    #[inline]
    pub fn next_event(&mut self) -> Result<Event<'_>> {
        while !self.buffer.has_event()? {
            self.fill()?;
        }
        self.buffer.promised_event()
    }

    /// Blocks for one read into all the free room, and returns the number of bytes read.
    ///
    /// Call it when [`buffered_event`](Self::buffered_event) gives `None`. It returns 0, without reading, only if the
    /// buffer is full of events. The end of input is [`Error::Eof`], and a failed read [`Error::Io`]; a read that a
    /// signal interrupts is repeated.
    pub fn fill(&mut self) -> Result<usize> {
        let room = self.buffer.room()?;
        if room.is_empty() {
            return Ok(0);
        }
        if std::mem::take(&mut self.is_ahead) {
            std::thread::sleep(self.pause);
        }
        loop {
            match self.inner.read(room) {
                Ok(count) => {
                    self.is_ahead = !self.pause.is_zero() && count < room.len() / 2;
                    return self.buffer.received(count);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::Io(error)),
            }
        }
    }
}
