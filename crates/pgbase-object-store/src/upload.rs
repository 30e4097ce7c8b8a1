//! One object on its way up.

use std::io::ErrorKind;
use std::sync::{Arc, Mutex};

use astreamer::{ByteSink, Flush};
use object_store::MultipartId;
use object_store::multipart::PartId;
use pgbase_core::{Error, Result};
use tokio::sync::Semaphore;

use crate::buffer::Buffer;
use crate::client::Client;
use crate::parts::Parts;
use crate::runtime::Job;
use crate::{BucketError, lock};

/// Limits the parts that all objects of a run have in flight. It is fair, so WAL gets its turn.
#[derive(Clone)]
pub(crate) struct Slots {
    free: Arc<Semaphore>,
    count: u32,
    /// A part that has grown past this takes several slots.
    bytes_each: u64,
}

impl Slots {
    pub fn new(count: u32, bytes_each: u64) -> Self {
        Self { free: Arc::new(Semaphore::new(count as usize)), count, bytes_each }
    }
}

type PartJob = Job<(usize, PartId)>;

/// What the run knows of an upload, to complete or abort it.
pub(crate) struct Pending {
    pub name: String,
    pub id: MultipartId,
    /// The parts in order and their total size, once all are up.
    pub sent: Mutex<Option<(Vec<PartId>, u64)>>,
    /// The parts that were in flight when the sink was dropped.
    pub strays: Mutex<Vec<PartJob>>,
}

/// Cuts a stream into parts and sends them. The object does not exist until the run completes it.
pub(crate) struct Upload {
    client: Client,
    pending: Arc<Pending>,
    slots: Slots,
    parts: Parts,
    capacity: u64,
    filling: Buffer,
    bytes: u64,
    in_flight: Vec<PartJob>,
    done: Vec<(usize, PartId)>,
}

impl Upload {
    pub fn new(client: Client, pending: Arc<Pending>, slots: Slots, parts: Parts) -> Self {
        Self {
            filling: Buffer::new(&client.runtime.pool),
            client,
            pending,
            slots,
            parts,
            capacity: parts.capacity(),
            bytes: 0,
            in_flight: Vec::new(),
            done: Vec::new(),
        }
    }

    fn next_index(&self) -> usize {
        self.in_flight.len() + self.done.len()
    }

    /// Blocks until there is a slot for the part.
    fn send(&mut self) -> Result<()> {
        let Slots { free, count, bytes_each } = self.slots.clone();
        let wanted = (self.filling.len() / bytes_each).clamp(1, count.into()) as u32;
        let acquire = async move { free.acquire_many_owned(wanted).await.map_err(Error::other) };
        let slot = self.client.runtime.spawn(acquire).wait(self.client.context.cancel_token())?;
        self.collect()?;

        let (index, payload) = (self.next_index(), self.filling.take_payload());
        let pending = Arc::clone(&self.pending);
        self.in_flight.push(self.client.spawn(|client| async move {
            let _slot = slot;
            Ok((index, client.put_part(&pending.name, &pending.id, index, payload).await?))
        }));
        Ok(())
    }

    /// Takes in the parts that have ended.
    fn collect(&mut self) -> Result<()> {
        for position in (0..self.in_flight.len()).rev() {
            if let Some(outcome) = self.in_flight[position].poll() {
                self.in_flight.swap_remove(position);
                self.done.push(outcome?);
            }
        }
        Ok(())
    }
}

impl ByteSink for Upload {
    fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.bytes += bytes.len() as u64;
        if self.bytes > self.capacity {
            let url = self.client.url_of(&self.pending.name);
            let (bytes, limit) = (self.bytes, self.capacity);
            return Err(BucketError::TooLarge { url, bytes, limit }.into());
        }
        while !bytes.is_empty() {
            let room = self.parts.size(self.next_index() as u64) - self.filling.len();
            let (piece, rest) = bytes.split_at(room.min(bytes.len() as u64) as usize);
            self.filling.push(piece);
            if piece.len() as u64 == room {
                self.send()?;
            }
            bytes = rest;
        }
        Ok(())
    }

    /// No part but the last may be short, so nothing is sent early.
    fn flush(&mut self, how: Flush) -> Result<()> {
        if how == Flush::PassOn {
            return self.collect();
        }
        let url = self.client.url_of(&self.pending.name);
        Err(Error::file("sync part of", url, ErrorKind::Unsupported))
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        if self.filling.len() > 0 {
            self.send()?;
        }
        while let Some(job) = self.in_flight.last() {
            self.done.push(job.wait(self.client.context.cancel_token())?);
            self.in_flight.pop();
        }
        self.done.sort_by_key(|part| part.0);
        let parts = self.done.drain(..).map(|part| part.1).collect();
        *lock(&self.pending.sent) = Some((parts, self.bytes));
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        // A part that lands after the upload is aborted may be kept, so the abort waits for these.
        lock(&self.pending.strays).append(&mut self.in_flight);
    }
}
