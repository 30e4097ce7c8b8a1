//! The sinks of one archive, shared between jobs.

use std::sync::Mutex;

use astreamer::{MemberSink, send_bytes};
use pgbase_core::{Archive, Intake, Result};

use crate::listing::Listing;
use crate::lock;

pub(crate) struct OpenArchive<'a> {
    intake: &'a Intake<'a>,
    pub archive: Archive,
    /// `None` once it has failed, after which it may not be used.
    first: Mutex<Option<Box<dyn MemberSink>>>,
    /// The further sinks that no job is using, if the target gives any.
    idle: Option<Mutex<Vec<Box<dyn MemberSink>>>>,
}

impl<'a> OpenArchive<'a> {
    /// Begins the archive with its directories.
    pub fn open(intake: &'a Intake<'a>, listing: &Listing) -> Result<Self> {
        let archive = listing.archive;
        let mut first = intake.members(archive)?;
        let idle = intake.more_members(archive)?.map(|sink| Mutex::new(vec![sink]));
        listing.directories.iter().try_for_each(|member| send_bytes(&mut *first, member, &[]))?;
        Ok(Self { intake, archive, first: Mutex::new(Some(first)), idle })
    }

    /// Lends the first sink, waiting until no other job has it.
    pub fn with_first<T>(&self, send: impl FnOnce(&mut dyn MemberSink) -> Result<T>) -> Result<T> {
        let mut slot = lock(&self.first);
        let mut sink = slot.take().ok_or(pgbase_core::Error::Cancelled)?;
        let sent = send(&mut *sink)?;
        *slot = Some(sink);
        Ok(sent)
    }

    /// Lends a sink that may take the regular file at `path` in the data directory.
    pub fn with_sink(
        &self,
        path: &[u8],
        send: impl FnOnce(&mut dyn MemberSink) -> Result<()>,
    ) -> Result<()> {
        let sink = if needs_first_sink(path) { None } else { self.take_sink()? };
        let Some(mut sink) = sink else { return self.with_first(send) };
        send(&mut *sink)?;
        self.return_sink(sink);
        Ok(())
    }

    /// One of the further sinks, if the target gives any.
    pub fn take_sink(&self) -> Result<Option<Box<dyn MemberSink>>> {
        let Some(idle) = &self.idle else { return Ok(None) };
        let reused = lock(idle).pop();
        reused.map_or_else(|| self.intake.more_members(self.archive), |sink| Ok(Some(sink)))
    }

    pub fn return_sink(&self, sink: Box<dyn MemberSink>) {
        if let Some(idle) = &self.idle {
            lock(idle).push(sink);
        }
    }

    /// Finishes all sinks but the first.
    pub fn finish_files(&self) -> Result<()> {
        let sinks = self.idle.as_ref().map(|idle| std::mem::take(&mut *lock(idle)));
        sinks.into_iter().flatten().try_for_each(MemberSink::finish)
    }

    pub fn finish(self) -> Result<()> {
        self.finish_files()?;
        lock(&self.first).take().ok_or(pgbase_core::Error::Cancelled)?.finish()
    }
}

/// Stages expect the files at the top of the data directory in the first sink.
pub(crate) fn needs_first_sink(path: &[u8]) -> bool {
    !path.contains(&b'/')
}
