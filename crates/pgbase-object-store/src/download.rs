//! One object on its way down.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::{GetOptions, GetResult, ObjectMeta};
use pgbase_core::{CancelToken, Error, ErrorKind, Result};
use pgbase_storage::RangeReader;
use tokio::sync::OwnedSemaphorePermit;

use crate::buffer::Buffer;
use crate::client::Client;
use crate::retry::{Attempts, Failure};
use crate::runtime::Job;
use crate::{BucketError, MIB};

const RANGE: u64 = 8 * MIB;
/// How many ranges a process fetches ahead, beyond the one that each reader needs next.
pub(crate) const READ_AHEAD: usize = 8;

struct Object {
    name: String,
    bytes: u64,
    /// Ties every range to the version that was opened.
    e_tag: Option<String>,
}

/// Reads part of an object in order, from ranges that are fetched side by side.
pub(crate) struct Download {
    client: Client,
    cancel: CancelToken,
    object: Arc<Object>,
    current: Buffer,
    queue: VecDeque<(Job<Buffer>, Option<OwnedSemaphorePermit>)>,
    /// The bytes that have not been asked for yet.
    unrequested: Range<u64>,
    has_failed: bool,
}

impl Download {
    pub fn open(
        client: &Client,
        name: &str,
        range: Range<u64>,
        cancel: &CancelToken,
    ) -> Result<RangeReader> {
        let first = range.start..range.end.min(range.start.saturating_add(RANGE));
        let (owned, wanted) = (name.to_owned(), first.clone());
        let (meta, reply) = client.spawn(|client| begin(client, owned, wanted)).wait(cancel)?;
        let mut download = Self {
            client: client.clone(),
            cancel: cancel.clone(),
            object: Arc::new(Object { name: name.into(), bytes: meta.size, e_tag: meta.e_tag }),
            current: Buffer::new(&client.runtime.pool),
            queue: VecDeque::new(),
            unrequested: range.start..range.end.min(meta.size),
            has_failed: false,
        };
        if reply.is_some() {
            download.request(reply, None);
        }
        Ok(RangeReader::new(download, range, meta.size))
    }

    /// Queues the next range, for which there may be a `reply` already.
    fn request(&mut self, reply: Option<GetResult>, permit: Option<OwnedSemaphorePermit>) {
        let Range { start, end } = self.unrequested;
        let range = start..start.saturating_add(RANGE).min(end);
        self.unrequested.start = range.end;
        let object = Arc::clone(&self.object);
        self.queue.push_back((self.client.spawn(|it| fetch(it, object, range, reply)), permit));
    }

    /// The first in the queue needs no permit, so that no reader waits for another.
    fn advance(&mut self) -> Result<()> {
        if let Some((_, permit)) = self.queue.front_mut() {
            *permit = None;
        }
        while !self.unrequested.is_empty() {
            let permit = match self.queue.is_empty() {
                true => None,
                false => match Arc::clone(&self.client.runtime.read_ahead).try_acquire_owned() {
                    Ok(permit) => Some(permit),
                    Err(_) => break,
                },
            };
            self.request(None, permit);
        }
        if let Some((job, _)) = self.queue.pop_front() {
            self.current = job.wait(&self.cancel)?;
        }
        Ok(())
    }
}

impl Read for Download {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.has_failed {
            return Err(Error::AlreadyFailed.into());
        }
        if self.current.len() == 0 {
            self.advance().inspect_err(|_| {
                self.has_failed = true;
                self.queue.clear();
            })?;
        }
        Ok(self.current.pop(into))
    }
}

/// Learns the object's size and version from the reply for its first range, which saves a request.
async fn begin(
    client: Client,
    name: String,
    range: Range<u64>,
) -> Result<(ObjectMeta, Option<GetResult>)> {
    if !range.is_empty() {
        match client.get(&name, GetOptions::new().with_range(Some(range))).await {
            Ok(reply) => return Ok((reply.meta.clone(), Some(reply))),
            // Services have several ways to refuse a range that starts past the end.
            Err(error) if error.kind() == ErrorKind::Other => {}
            Err(error) => return Err(error),
        }
    }
    Ok((client.head(&name).await?.meta, None))
}

/// After a broken connection, asks only for what is missing.
async fn fetch(
    client: Client,
    object: Arc<Object>,
    range: Range<u64>,
    mut reply: Option<GetResult>,
) -> Result<Buffer> {
    let mut buffer = Buffer::new(&client.runtime.pool);
    let mut attempts = Attempts::new(&client, "download", &object.name);
    while buffer.len() < range.end - range.start {
        let had = buffer.len();
        match receive(&client, &object, range.start + had..range.end, reply.take(), &mut buffer)
            .await
        {
            Ok(Version::Same) => {}
            Ok(Version::Other) => {
                return Err(BucketError::Changed { url: client.url_of(&object.name) }.into());
            }
            Err(failure) => {
                if buffer.len() > had {
                    attempts.progressed();
                }
                attempts.failed(failure).await?;
            }
        }
    }
    Ok(buffer)
}

enum Version {
    Same,
    Other,
}

async fn receive(
    client: &Client,
    object: &Object,
    range: Range<u64>,
    reply: Option<GetResult>,
    buffer: &mut Buffer,
) -> Result<Version, Failure> {
    let (path, mut missing) = (client.path_of(&object.name), range.end - range.start);
    let options = GetOptions::new().with_range(Some(range)).with_if_match(object.e_tag.clone());
    let reply = match reply {
        Some(reply) => reply,
        None => client.in_time(Duration::ZERO, client.backend.get_opts(&path, options)).await?,
    };
    // Not every server honours the condition.
    if reply.meta.size != object.bytes || reply.meta.e_tag != object.e_tag {
        return Ok(Version::Other);
    }
    let mut frames = reply.into_stream();
    // To the reply's end, which frees its connection for the next range.
    while let Some(frame) = client.in_time(Duration::ZERO, frames.try_next()).await? {
        let Some(rest) = missing.checked_sub(frame.len() as u64) else { break };
        buffer.push(&frame);
        missing = rest;
    }
    match missing {
        0 => Ok(Version::Same),
        _ => Err(Failure::Passing("the reply is not as long as the range".into())),
    }
}
