//! Notes how far each archive has come.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{ByteSink, Flush, Member, MemberSink, Result};

use crate::{Archive, CheckError, lock};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ArchiveState {
    Announced,
    /// With this many sinks, beside the first, that are not finished.
    Open(usize),
    Finished,
}

pub(super) type ArchiveStates = Arc<Mutex<HashMap<Archive, ArchiveState>>>;

/// The head of a chain, which notes that the whole chain finished.
pub(super) struct Tracked<S: ?Sized> {
    pub archive: Archive,
    pub first_sink: bool,
    pub archives: ArchiveStates,
    pub chain: Box<S>,
}

impl<S: ?Sized> Tracked<S> {
    fn finish_with(self, finish: impl FnOnce(Box<S>) -> Result<()>) -> Result<()> {
        finish(self.chain)?;
        match (lock(&self.archives).get_mut(&self.archive), self.first_sink) {
            (Some(state @ ArchiveState::Open(0)), true) => *state = ArchiveState::Finished,
            (Some(ArchiveState::Open(others)), false) => *others -= 1,
            _ => return Err(CheckError::UnfinishedArchive(self.archive).into()),
        }
        Ok(())
    }
}

impl ByteSink for Tracked<dyn ByteSink> {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.chain.write(bytes)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        self.chain.flush(how)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.finish_with(ByteSink::finish)
    }
}

impl MemberSink for Tracked<dyn MemberSink> {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.chain.begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.chain.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.chain.data_from(file, range)
    }

    fn end(&mut self) -> Result<()> {
        self.chain.end()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.finish_with(MemberSink::finish)
    }
}
