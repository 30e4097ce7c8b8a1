//! Moves the rest of a chain to another thread.

use std::fs::File;
use std::marker::PhantomData;
use std::ops::Range;
use std::thread::{self, JoinHandle};
use std::{fmt, mem, panic};

use crossbeam_channel::{Receiver, Sender, TryRecvError, unbounded};

use crate::{ByteSink, CancelToken, Error, Flush, Member, MemberSink, Result};

/// What a call other than for data counts for in a buffer, which bounds the number of calls.
const CALL_WEIGHT: usize = 256;
const MAX_FILES_PER_BATCH: usize = 8;

enum Call {
    /// The next so many bytes of the batch.
    Data(usize),
    Flush(Flush),
    Begin(Member),
    DataFrom(File, Range<u64>),
    End,
}

#[derive(Default)]
struct Batch {
    calls: Vec<Call>,
    bytes: Vec<u8>,
    /// The bytes, plus an allowance for the calls.
    weight: usize,
    files: usize,
    /// The chain is to be finished after these calls.
    last: bool,
}

/// Runs the rest of a chain on a thread of its own, so that both parts work at once.
///
/// Calls are copied into a bounded pool of buffers, by default 4 of 256 KiB, and a buffer is handed
/// over when it is full. A call blocks while none is free, and `flush` and `finish` block until the
/// far side has done them. An error or a panic on the far side comes out of a later call here.
///
/// A file given to `data_from` is duplicated and read later, so it must not change until `finish`.
/// At most 8 are held open for each buffer.
///
/// Dropping this discards what is queued, and waits for the far side to end the call that it is in
/// and drop its chain. A stage there that can stall must therefore watch the cancel token too.
pub struct Offload<S: ?Sized> {
    filling: Batch,
    spare: Vec<Batch>,
    in_flight: usize,
    buffer_count: usize,
    buffer_size: usize,
    send: Option<Sender<Batch>>,
    returned: Receiver<Batch>,
    /// Set by the caller's token, and by a drop.
    stop: CancelToken,
    thread: Option<JoinHandle<Result<()>>>,
    next: PhantomData<fn(Box<S>)>,
}

impl Offload<dyn ByteSink> {
    /// Moves `next` to a new thread. Fails if that cannot be started.
    pub fn bytes(cancel: &CancelToken, next: Box<dyn ByteSink>) -> Result<Self> {
        Self::start(cancel, next, ByteSink::finish, |next, call, bytes| match call {
            Call::Data(_) => next.write(bytes),
            Call::Flush(how) => next.flush(how),
            _ => unreachable!("a byte stream has no members"),
        })
    }
}

impl Offload<dyn MemberSink> {
    /// Moves `next` to a new thread. Fails if that cannot be started.
    pub fn members(cancel: &CancelToken, next: Box<dyn MemberSink>) -> Result<Self> {
        Self::start(cancel, next, MemberSink::finish, |next, call, bytes| match call {
            Call::Begin(member) => next.begin(&member),
            Call::Data(_) => next.data(bytes),
            Call::DataFrom(file, range) => next.data_from(&file, range),
            Call::End => next.end(),
            Call::Flush(_) => unreachable!("members are not flushed"),
        })
    }
}

impl<S: Send + ?Sized + 'static> Offload<S> {
    /// Sets the pool to `count` buffers (at least 2) of `bytes_each` (at least 4096). Call it before
    /// the first write. Buffers are allocated as they are needed.
    pub fn buffers(mut self, count: usize, bytes_each: usize) -> Self {
        (self.buffer_count, self.buffer_size) = (count.max(2), bytes_each.max(4096));
        self
    }

    fn start(
        cancel: &CancelToken,
        mut next: Box<S>,
        finish: fn(Box<S>) -> Result<()>,
        apply: fn(&mut S, Call, &[u8]) -> Result<()>,
    ) -> Result<Self> {
        let (send, batches) = unbounded::<Batch>();
        let (give_back, returned) = unbounded();
        let stop = cancel.child();
        let far_stop = stop.clone();
        let far_side = move || {
            for mut batch in batches {
                let mut bytes = &batch.bytes[..];
                for call in batch.calls.drain(..) {
                    far_stop.check()?;
                    let length = if let Call::Data(length) = call { length } else { 0 };
                    let (data, rest) = bytes.split_at(length);
                    bytes = rest;
                    apply(&mut next, call, data)?;
                }
                if batch.last {
                    far_stop.check()?;
                    return finish(next);
                }
                batch.bytes.clear();
                let _ = give_back.send(Batch { weight: 0, files: 0, ..batch });
            }
            Err(Error::Cancelled)
        };
        let thread = thread::Builder::new().name("offload".into()).spawn(far_side);
        Ok(Self {
            filling: Batch::default(),
            spare: Vec::new(),
            in_flight: 0,
            buffer_count: 4,
            buffer_size: 256 << 10,
            send: Some(send),
            returned,
            stop,
            thread: Some(thread.map_err(|error| Error::io("start a thread", error))?),
            next: PhantomData,
        })
    }

    fn push_data(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let batch = &mut self.filling;
            let room = self.buffer_size.saturating_sub(batch.weight);
            let (piece, rest) = bytes.split_at(room.min(bytes.len()));
            bytes = rest;
            batch.bytes.reserve_exact(room);
            batch.bytes.extend_from_slice(piece);
            batch.weight += piece.len();
            match batch.calls.last_mut() {
                Some(Call::Data(length)) => *length += piece.len(),
                _ => batch.calls.push(Call::Data(piece.len())),
            }
            self.send_if_full()?;
        }
        Ok(())
    }

    fn push(&mut self, call: Call, extra_weight: usize) -> Result<()> {
        self.filling.calls.push(call);
        self.filling.weight += CALL_WEIGHT + extra_weight;
        self.send_if_full()
    }

    fn send_if_full(&mut self) -> Result<()> {
        if self.filling.weight >= self.buffer_size || self.filling.files >= MAX_FILES_PER_BATCH {
            self.send_and_wait(self.buffer_count - 1)?;
        }
        Ok(())
    }

    fn send(&mut self) {
        // If the far side is gone, joining it tells why.
        if let Some(send) = &self.send {
            let _ = send.send(mem::take(&mut self.filling));
            self.in_flight += 1;
        }
    }

    /// Hands over the current batch, and waits until the far side has at most `allowed` left.
    fn send_and_wait(&mut self, allowed: usize) -> Result<()> {
        self.stop.check()?;
        self.send();
        loop {
            let batch = match self.returned.try_recv() {
                Ok(batch) => Some(batch),
                Err(TryRecvError::Empty) if self.in_flight <= allowed => break,
                Err(_) => self.stop.receive(&self.returned)?,
            };
            let Some(batch) = batch else { return self.join() };
            self.spare.push(batch);
            self.in_flight -= 1;
        }
        self.filling = self.spare.pop().unwrap_or_default();
        Ok(())
    }

    fn join(&mut self) -> Result<()> {
        match self.thread.take() {
            Some(thread) => thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic)),
            None => Err(Error::AlreadyFailed),
        }
    }

    /// Waits even when cancelled, so that the result tells whether the chain was finished.
    fn finish_far_side(&mut self) -> Result<()> {
        self.filling.last = true;
        self.send();
        self.join()
    }
}

impl<S: ?Sized> Drop for Offload<S> {
    fn drop(&mut self) {
        self.stop.cancel();
        self.send = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl<S: ?Sized> fmt::Debug for Offload<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Offload")
            .field("buffer_count", &self.buffer_count)
            .field("buffer_size", &self.buffer_size)
            .finish_non_exhaustive()
    }
}

impl ByteSink for Offload<dyn ByteSink> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.push_data(bytes)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.filling.calls.push(Call::Flush(how));
        self.send_and_wait(0)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.finish_far_side()
    }
}

impl MemberSink for Offload<dyn MemberSink> {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let names = [member.path(), member.link_target(), member.user(), member.group()];
        self.push(Call::Begin(member.clone()), names.iter().map(|name| name.len()).sum())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.push_data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        let file = file.try_clone().map_err(|error| Error::io("keep a source file open", error))?;
        // A long range is a batch's worth of work, and should start now.
        let work = range.end.saturating_sub(range.start).min(self.buffer_size as u64);
        self.filling.files += 1;
        self.push(Call::DataFrom(file, range), work as usize)
    }

    fn end(&mut self) -> Result<()> {
        self.push(Call::End, 0)
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.finish_far_side()
    }
}
