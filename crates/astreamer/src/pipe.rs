//! Turns a pushed stream into one that another thread pulls.

use std::io::{self, BufRead, Read};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, mem};

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::{ByteSink, CancelToken, Error, Flush, Result};

const CAPACITY: usize = 256 << 10;

/// A pipe in memory, of at most 512 KiB, for a parser that pulls its input on another thread.
///
/// Each end blocks for the other, until `cancel` is set.
pub fn pipe(cancel: &CancelToken) -> (PipeSink, PipeReader) {
    let (cancel, wake_sink, wake_reader) = (cancel.clone(), bounded(1), bounded(1));
    let shared = Arc::new(Shared { state: Mutex::default(), wake_sink, wake_reader, cancel });
    (PipeSink(Arc::clone(&shared)), PipeReader { shared, buffer: Vec::new(), position: 0 })
}

/// Holds at most one call to look at the state again, so that none is lost and no sender waits.
type Wakeup = (Sender<()>, Receiver<()>);

struct Shared {
    state: Mutex<State>,
    wake_sink: Wakeup,
    wake_reader: Wakeup,
    cancel: CancelToken,
}

#[derive(Default)]
struct State {
    /// The reader swaps this for its own empty buffer.
    bytes: Vec<u8>,
    finished: bool,
    sink_gone: bool,
    reader_gone: bool,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }

    fn wait_until(
        &self,
        wakeup: &Wakeup,
        ready: impl Fn(&State) -> bool,
    ) -> Result<MutexGuard<'_, State>> {
        loop {
            self.cancel.check()?;
            let state = self.lock();
            if ready(&state) {
                return Ok(state);
            }
            drop(state);
            self.cancel.receive(&wakeup.1)?;
        }
    }
}

/// The writing end of a [`pipe`]. Once the reader is dropped, calls give [`Error::ReaderGone`].
///
/// Bytes can be read as soon as they are written. Neither `flush` nor `finish` waits for that, and
/// a pipe makes nothing durable: ask the reading thread how it fared.
pub struct PipeSink(Arc<Shared>);

impl PipeSink {
    fn when(&self, ready: impl Fn(&State) -> bool) -> Result<MutexGuard<'_, State>> {
        let state =
            self.0.wait_until(&self.0.wake_sink, |state| state.reader_gone || ready(state))?;
        if state.reader_gone { Err(Error::ReaderGone) } else { Ok(state) }
    }
}

impl ByteSink for PipeSink {
    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let mut state = self.when(|state| state.bytes.len() < CAPACITY)?;
            let room = CAPACITY - state.bytes.len();
            let (piece, rest) = bytes.split_at(room.min(bytes.len()));
            state.bytes.reserve_exact(room);
            state.bytes.extend_from_slice(piece);
            bytes = rest;
            drop(state);
            // The reader waits only on an empty buffer.
            if room == CAPACITY {
                let _ = self.0.wake_reader.0.try_send(());
            }
        }
        Ok(())
    }

    fn flush(&mut self, _: Flush) -> Result<()> {
        self.when(|_| true).map(drop)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.when(|_| true)?.finished = true;
        Ok(())
    }
}

impl Drop for PipeSink {
    fn drop(&mut self) {
        self.0.lock().sink_gone = true;
        let _ = self.0.wake_reader.0.try_send(());
    }
}

impl fmt::Debug for PipeSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PipeSink").finish_non_exhaustive()
    }
}

/// The reading end of a [`pipe`].
///
/// It reaches the end of the file only if the sink was finished. If that was dropped instead, what
/// it wrote is followed by [`Error::Aborted`], which [`Error::io`] unwraps.
pub struct PipeReader {
    shared: Arc<Shared>,
    buffer: Vec<u8>,
    position: usize,
}

impl BufRead for PipeReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.position == self.buffer.len() {
            let mut state = self.shared.wait_until(&self.shared.wake_reader, |state| {
                !state.bytes.is_empty() || state.sink_gone
            })?;
            if state.bytes.is_empty() && !state.finished {
                return Err(Error::Aborted.into());
            }
            self.buffer.clear();
            self.position = 0;
            mem::swap(&mut self.buffer, &mut state.bytes);
            drop(state);
            // The sink waits only on a full buffer.
            if self.buffer.len() == CAPACITY {
                let _ = self.shared.wake_sink.0.try_send(());
            }
        }
        Ok(&self.buffer[self.position..])
    }

    fn consume(&mut self, amount: usize) {
        self.position += amount.min(self.buffer.len() - self.position);
    }
}

impl Read for PipeReader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if into.is_empty() {
            return Ok(0);
        }
        let read = self.fill_buf()?.read(into)?;
        self.consume(read);
        Ok(read)
    }
}

impl Drop for PipeReader {
    fn drop(&mut self) {
        self.shared.lock().reader_gone = true;
        let _ = self.shared.wake_sink.0.try_send(());
    }
}

impl fmt::Debug for PipeReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PipeReader").finish_non_exhaustive()
    }
}
