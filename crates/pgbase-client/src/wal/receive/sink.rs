//! Writes a stream into the WAL directory, and syncs it.

use std::fs;
use std::io::{ErrorKind, Write};

use astreamer::{OpenWriter, StdWriter};
use pgbase_core::{Error, Result};
use pgbase_format::{TimelineHistory, WalSegment, WalSegmentSize};

use super::directory::WalDirectory;
use super::existing::ExistingFiles;
use super::partial::PartialFile;
use super::{ReceiveWal, WalDirectoryError, WalEvent, WalReport, WalSync};
use crate::wal::stream::{Item, Position, Progress, Sink};

enum Open {
    Nothing,
    Repeating(ExistingFiles),
    Writing(PartialFile),
}

pub(super) struct DirectorySink<'a> {
    options: &'a ReceiveWal,
    directory: &'a mut WalDirectory,
    report: &'a mut WalReport,
    segment_size: WalSegmentSize,
    start: Position,
    /// How far the directory had its WAL before this stream.
    stored: Option<Position>,
    timeline: u32,
    open: Open,
    taken: Option<Position>,
    synced: Option<Position>,
}

impl Sink for DirectorySink<'_> {
    fn write(&mut self, item: Item) -> Result<()> {
        match item {
            Item::History { timeline, contents } => self.history(timeline, &contents),
            Item::Wal { start, bytes } => self.wal(start, &bytes),
        }
    }

    fn end_batch(&mut self, sync_requested: bool) -> Result<()> {
        // A new slot holds no WAL until the first report of a sync.
        if sync_requested || self.options.sync == WalSync::Immediate || self.synced.is_none() {
            self.sync()?;
        }
        Ok(())
    }

    fn progress(&self) -> Progress {
        // A compressor holds bytes back until they are synced.
        let written = if self.options.compression.is_none() { self.taken } else { self.synced };
        // A flush position lets the server choose this client as its synchronous standby.
        let reports_flush = self.options.slot.is_some() || self.options.sync == WalSync::Immediate;
        Progress {
            // A server that has nothing more to send cannot shut down until it hears of the start.
            written: written.or(self.stored.and(Some(self.start))),
            // Repeated WAL must not move a slot back, towards WAL that the server is about to remove.
            flushed: self.synced.filter(|_| reports_flush && self.synced >= self.stored),
        }
    }

    fn finish(mut self) -> Result<Progress> {
        self.close()?;
        self.report.end =
            self.report.end.max(self.synced.max(self.stored).map(|it| (it.timeline, it.lsn)));
        Ok(self.progress())
    }
}

impl<'a> DirectorySink<'a> {
    pub fn new(
        options: &'a ReceiveWal,
        directory: &'a mut WalDirectory,
        report: &'a mut WalReport,
        segment_size: WalSegmentSize,
        start: Position,
        stored: Option<Position>,
    ) -> Self {
        let (timeline, open, taken, synced) = (1, Open::Nothing, None, None);
        Self {
            options,
            directory,
            report,
            segment_size,
            start,
            stored,
            timeline,
            open,
            taken,
            synced,
        }
    }

    fn sync(&mut self) -> Result<()> {
        if self.synced == self.taken {
            return Ok(());
        }
        if let Open::Writing(partial) = &mut self.open {
            partial.sync(self.directory)?;
        }
        self.directory.sync_names()?;
        self.synced = self.taken;
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        if let Open::Writing(partial) = std::mem::replace(&mut self.open, Open::Nothing) {
            partial.close(self.directory)?;
        }
        self.sync()
    }

    fn wal(&mut self, start: Position, bytes: &[u8]) -> Result<()> {
        for (segment, part, end) in start.split(bytes, self.segment_size) {
            self.write_part(segment, part)?;
            // What mends a torn file is only in memory until that file can be replaced.
            if !matches!(&self.open, Open::Repeating(existing) if existing.torn_file().is_some()) {
                self.taken = Some(end);
            }
            if end.lsn == segment.end() {
                self.end_segment(segment)?;
            }
        }
        Ok(())
    }

    fn end_segment(&mut self, segment: WalSegment) -> Result<()> {
        match std::mem::replace(&mut self.open, Open::Nothing) {
            Open::Writing(partial) => {
                let path = partial.complete(self.directory)?;
                self.sync()?;
                self.report.segments += 1;
                let (timeline, end) = (segment.timeline(), segment.end());
                self.options.emit(WalEvent::Segment { path: &path, timeline, end });
            }
            Open::Repeating(existing) => {
                existing.remove_incomplete(self.directory)?;
                self.sync()?;
            }
            Open::Nothing => {}
        }
        Ok(())
    }

    fn write_part(&mut self, segment: WalSegment, bytes: &[u8]) -> Result<()> {
        let mut existing = match &mut self.open {
            Open::Writing(partial) => return partial.write(bytes),
            open => match std::mem::replace(open, Open::Nothing) {
                Open::Repeating(existing) => existing,
                _ => ExistingFiles::find(self.directory, segment)?,
            },
        };
        self.open = if existing.absorb(bytes)? {
            Open::Repeating(existing)
        } else {
            let directory = &mut *self.directory;
            Open::Writing(PartialFile::create(directory, self.options, segment, &existing, bytes)?)
        };
        Ok(())
    }

    /// Begins a timeline, or a new connection on it. The last segment of the one before stays partial.
    fn history(&mut self, timeline: u32, contents: &[u8]) -> Result<()> {
        if std::mem::replace(&mut self.timeline, timeline) != timeline {
            self.close()?;
        }
        let path = self.directory.join(TimelineHistory::file_name(timeline));
        match fs::metadata(&path) {
            // An empty one is what a crash leaves of a run without syncs.
            Ok(metadata) if metadata.len() == 0 => {}
            Ok(metadata) => {
                let read = || fs::read(&path).map_err(|cause| Error::file("read", &path, cause));
                if metadata.len() != contents.len() as u64 || read()? != contents {
                    return Err(WalDirectoryError::OtherHistory { path }.into());
                }
                return self.directory.adopt(&path);
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            Err(cause) => return Err(Error::file("examine", path, cause)),
        }
        let mut file = self.directory.draft()?;
        file.write_all(contents).map_err(|cause| Error::file("write", &path, cause))?;
        self.directory.sync_file(&file, &path)?;
        StdWriter.close(file, &path)?;
        self.directory.publish_draft(&path)?;
        self.directory.sync_names()?;
        self.options.emit(WalEvent::History { path: &path, timeline });
        Ok(())
    }
}
