//! Gives one sink its batches in order, though they are fetched in any.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use astreamer::MemberSink;
use pgbase_core::{CancelToken, Result};

use super::batch::{Batch, Part, snapshot_limit};
use super::gaps::Contents;
use crate::archives::OpenArchive;
use crate::copy::Copier;
use crate::lock;

const CANCEL_CHECK: Duration = Duration::from_millis(50);

pub(super) struct Lane {
    state: Mutex<State>,
    advanced: Condvar,
}

struct State {
    /// `None` stands for the archive's first sink.
    sink: Option<Box<dyn MemberSink>>,
    next_batch: u64,
    /// False between members, and for the rest of a file that was gone or ended early.
    is_in_member: bool,
}

/// How many bytes of members were fetched, and how many the target had.
#[derive(Default)]
pub(super) struct Counts {
    pub fetched: u64,
    pub reused: u64,
}

impl Lane {
    pub fn new(sink: Option<Box<dyn MemberSink>>) -> Self {
        let state = Mutex::new(State { sink, next_batch: 0, is_in_member: false });
        Self { state, advanced: Condvar::new() }
    }

    pub fn take_sink(&self) -> Option<Box<dyn MemberSink>> {
        lock(&self.state).sink.take()
    }

    /// Waits until the lane's earlier batches are in the sink, and adds this one.
    pub fn deliver(
        &self,
        copier: &Copier<'_>,
        archive: &OpenArchive<'_>,
        batch: &Batch<'_>,
        contents: &[Contents],
        buffer: &[u8],
    ) -> Result<Counts> {
        let mut state = self.wait_for(batch.number, copier.context.cancel_token())?;
        let State { sink, is_in_member, .. } = &mut *state;
        let mut send = |sink: &mut dyn MemberSink| {
            let mut writer = Writer { copier, sink, is_in_member, counts: Counts::default() };
            for (part, contents) in batch.parts.iter().zip(contents) {
                writer.write(part, contents, &buffer[part.place.clone()])?;
            }
            Ok(writer.counts)
        };
        let counts = match sink {
            Some(sink) => send(&mut **sink)?,
            None => archive.with_first(send)?,
        };
        state.next_batch += 1;
        self.advanced.notify_all();
        Ok(counts)
    }

    fn wait_for(
        &self,
        number: u64,
        cancel: &CancelToken,
    ) -> Result<std::sync::MutexGuard<'_, State>> {
        let mut state = lock(&self.state);
        while state.next_batch != number {
            cancel.check()?;
            let waited = self.advanced.wait_timeout(state, CANCEL_CHECK);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        Ok(state)
    }
}

struct Writer<'a> {
    copier: &'a Copier<'a>,
    sink: &'a mut dyn MemberSink,
    is_in_member: &'a mut bool,
    counts: Counts,
}

impl Writer<'_> {
    fn write(&mut self, part: &Part<'_>, contents: &Contents, mut bytes: &[u8]) -> Result<()> {
        let (file, mut is_last) = (&part.file, part.is_last);
        if part.is_first {
            let Some(length) = contents.length else { return Ok(()) };
            if file.is_snapshot && length == bytes.len() {
                return self.write_grown(part);
            }
            if file.header.is_empty() && length < bytes.len() {
                // The file ends here now, whatever the listing said.
                (bytes, is_last) = (&bytes[..length], true);
                self.sink.begin(&file.member.clone().with_size(length as u64))?;
            } else {
                self.sink.begin(&file.member)?;
            }
            self.data(&file.header, file.header.len() as u64)?;
        } else if !*self.is_in_member {
            return Ok(());
        }
        self.data(bytes, contents.missing_of(bytes.len()))?;
        *self.is_in_member = !is_last;
        if is_last {
            self.sink.end()?;
            self.copier.warn_of_partial_page(file.path, part.offset + bytes.len() as u64)?;
        }
        Ok(())
    }

    /// Reads again a file that is longer than it was listed.
    fn write_grown(&mut self, part: &Part<'_>) -> Result<()> {
        let mut bytes = vec![0; snapshot_limit(part.file.path) + (1 << 20)];
        let Some(length) = self.copier.data_dir.read_one(part.file.path, 0, &mut bytes)? else {
            return Ok(());
        };
        self.sink.begin(&part.file.member.clone().with_size(length as u64))?;
        self.data(&bytes[..length], length as u64)?;
        self.sink.end()
    }

    fn data(&mut self, bytes: &[u8], fetched: u64) -> Result<()> {
        self.counts.fetched += fetched;
        self.counts.reused += bytes.len() as u64 - fetched;
        if bytes.is_empty() { Ok(()) } else { self.sink.data(bytes) }
    }
}
