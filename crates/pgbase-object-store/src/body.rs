//! The bytes of one part: in memory as far as a backup's limit allows, and from there on in a file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use object_store::PutPayload;
use pgbase_core::{Error, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::buffer::{BLOCK, Buffer, Pool};
use crate::checksum::{Checksum, Hasher, Sums};
use crate::{BucketError, MIB};

/// What the parts of one backup may take by default. It leaves room under 512 MiB for the buffers
/// of their connections.
pub(crate) const MEMORY_LIMIT: u64 = 448 * MIB;
/// How much of a file is read at a time, to be sent.
const CHUNK: u64 = 256 << 10;

/// The memory that the parts of one backup share, and the place for what does not fit there.
#[derive(Clone)]
pub(crate) struct Spool {
    /// One permit for each block.
    memory: Arc<Semaphore>,
    directory: PathBuf,
    checksum: Checksum,
}

impl Spool {
    pub fn new(memory_limit: u64, directory: PathBuf, checksum: Checksum) -> Self {
        let blocks = (memory_limit / BLOCK as u64).min(Semaphore::MAX_PERMITS as u64);
        Self { memory: Arc::new(Semaphore::new(blocks as usize)), directory, checksum }
    }

    fn failed(&self, cause: io::Error) -> Error {
        BucketError::Spool { directory: self.directory.clone(), cause }.into()
    }
}

/// A body that is being written.
pub(crate) struct BodyWriter {
    /// Without one, all stays in memory.
    spool: Option<Spool>,
    buffer: Buffer,
    memory: Option<OwnedSemaphorePermit>,
    overflow: Option<Overflow>,
}

struct Overflow {
    head: PutPayload,
    file: File,
    /// Of the head and the file together.
    length: u64,
    /// It sees the bytes before the disk does, so the service notices a fault of that too.
    hasher: Hasher,
}

impl BodyWriter {
    pub fn new(pool: &Arc<Pool>, spool: Option<Spool>) -> Self {
        Self { spool, buffer: Buffer::new(pool), memory: None, overflow: None }
    }

    pub fn len(&self) -> u64 {
        self.overflow.as_ref().map_or(self.buffer.len(), |overflow| overflow.length)
    }

    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        let length = self.len() + bytes.len() as u64;
        let Some(spool) = &self.spool else {
            self.buffer.push(bytes);
            return Ok(());
        };
        let overflow = match &mut self.overflow {
            Some(overflow) => overflow,
            None if reserve(&spool.memory, &mut self.memory, length) => {
                self.buffer.push(bytes);
                return Ok(());
            }
            vacant => {
                let file = pgbase_core::spool::create_in(&spool.directory);
                let file = file.map_err(|it| spool.failed(it))?;
                let (head, mut hasher) = (self.buffer.take_payload(), spool.checksum.start());
                head.iter().for_each(|block| hasher.update(block));
                vacant.insert(Overflow { head, file, length, hasher })
            }
        };
        overflow.length = length;
        overflow.hasher.update(bytes);
        overflow.file.write_all(bytes).map_err(|cause| spool.failed(cause))
    }

    /// Gives what was written, and starts anew.
    pub fn take(&mut self) -> Body {
        let (length, _memory) = (self.len(), self.memory.take());
        match self.overflow.take() {
            Some(Overflow { head, file, hasher, .. }) => {
                Body { head, tail: Some((Arc::new(file), hasher.finish())), length, _memory }
            }
            None => Body { head: self.buffer.take_payload(), tail: None, length, _memory },
        }
    }
}

/// Makes `held` enough for `length` bytes, if that much is free. Waiting for more could be for ever,
/// since what other objects hold goes only when their parts are full.
fn reserve(memory: &Arc<Semaphore>, held: &mut Option<OwnedSemaphorePermit>, length: u64) -> bool {
    let count = held.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
    let lacking = length.div_ceil(BLOCK as u64).saturating_sub(count as u64) as u32;
    if lacking == 0 {
        return true;
    }
    let Ok(more) = Arc::clone(memory).try_acquire_many_owned(lacking) else { return false };
    match held {
        Some(held) => held.merge(more),
        None => *held = Some(more),
    }
    true
}

/// What one request uploads. It can be sent any number of times.
#[derive(Default)]
pub(crate) struct Body {
    pub head: PutPayload,
    /// The bytes that follow the head, and the sums of both.
    tail: Option<(Arc<File>, Sums)>,
    length: u64,
    _memory: Option<OwnedSemaphorePermit>,
}

impl Body {
    pub fn len(&self) -> u64 {
        self.length
    }

    pub fn is_spooled(&self) -> bool {
        self.tail.is_some()
    }

    pub fn sums(&self, checksum: Checksum) -> Sums {
        if let Some((_, sums)) = &self.tail {
            return sums.clone();
        }
        let mut hasher = checksum.start();
        self.head.iter().for_each(|block| hasher.update(block));
        hasher.finish()
    }

    pub fn stream(&self) -> impl Stream<Item = io::Result<Bytes>> + Send + use<> {
        let end = self.length - self.head.content_length() as u64;
        let files = stream::iter(self.tail.as_ref().map(|(file, _)| Arc::clone(file)));
        let tail = files.flat_map(move |file| {
            let starts = stream::iter((0..end).step_by(CHUNK as usize));
            starts.then(move |start| read(Arc::clone(&file), start, CHUNK.min(end - start)))
        });
        stream::iter(self.head.clone()).map(Ok).chain(tail)
    }
}

async fn read(file: Arc<File>, start: u64, length: u64) -> io::Result<Bytes> {
    let mut bytes = vec![0; length as usize];
    let read = move || file.read_exact_at(&mut bytes, start).map(|()| bytes.into());
    tokio::task::spawn_blocking(read).await?
}
