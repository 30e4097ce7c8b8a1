//! The memory that frames are decoded into.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use dio_writer::DirectBuffer;
use pgbase_core::{Error, Result};

use crate::lock;

/// Buffers of this size and more are used again, since new ones cost page faults.
const BUFFER_STEP: usize = 256 << 10;
const SPARE_BYTES: usize = 24 << 20;

#[derive(Default)]
pub(super) struct Buffers {
    /// Those that are not in use, the last one returned last.
    spare: Mutex<Vec<DirectBuffer>>,
    lent_bytes: AtomicUsize,
}

enum Memory {
    Small(Vec<u8>),
    /// The heap would keep freed frames for each of the fetching threads, beyond every bound here.
    Large(DirectBuffer),
}

pub(crate) struct Buffer {
    memory: Memory,
    len: usize,
    home: Arc<Buffers>,
}

impl Buffers {
    /// A buffer of `len` bytes, which may hold anything.
    pub fn take(self: &Arc<Self>, len: usize) -> Result<Buffer> {
        let memory = if len < BUFFER_STEP {
            Memory::Small(vec![0; len])
        } else {
            Memory::Large(self.take_large(len.next_multiple_of(BUFFER_STEP))?)
        };
        self.lent_bytes.fetch_add(len, Relaxed);
        Ok(Buffer { memory, len, home: Arc::clone(self) })
    }

    fn take_large(&self, size: usize) -> Result<DirectBuffer> {
        let mut spare = lock(&self.spare);
        if let Some(position) = spare.iter().rposition(|it| it.len() == size) {
            return Ok(spare.remove(position));
        }
        drop(spare);
        DirectBuffer::new(size).map_err(|cause| Error::io("allocate a frame's buffer", cause))
    }

    pub fn lent_bytes(&self) -> usize {
        self.lent_bytes.load(Relaxed)
    }
}

impl Buffer {
    pub fn bytes(&self) -> &[u8] {
        match &self.memory {
            Memory::Small(bytes) => bytes,
            Memory::Large(bytes) => &bytes[..self.len],
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Small(bytes) => bytes,
            Memory::Large(bytes) => &mut bytes[..self.len],
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.home.lent_bytes.fetch_sub(self.len, Relaxed);
        let memory = std::mem::replace(&mut self.memory, Memory::Small(Vec::new()));
        if let Memory::Large(large) = memory {
            let mut spare = lock(&self.home.spare);
            spare.push(large);
            while spare.iter().map(|it| it.len()).sum::<usize>() > SPARE_BYTES {
                spare.remove(0);
            }
        }
    }
}
