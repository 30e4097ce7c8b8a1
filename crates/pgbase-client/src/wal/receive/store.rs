//! The thread that writes and syncs, and so may stall.

use std::fs;
use std::io::{ErrorKind, Write};

use astreamer::{OpenWriter, StdWriter};
use pgbase_core::{Error, Result};
use pgbase_format::{TimelineHistory, WalSegment, WalSegmentSize};

use super::directory::WalDirectory;
use super::earlier::Earlier;
use super::handover::Handover;
use super::partial::Partial;
use super::{ReceiveWal, WalDirectoryError, WalEvent, WalReport, WalSync};
use crate::wal::follow::{Item, Position};

enum Open {
    Nothing,
    Repeating(Earlier),
    Writing(Partial),
}

pub(super) struct Store<'a> {
    options: &'a ReceiveWal,
    handover: &'a Handover,
    directory: &'a mut WalDirectory,
    segment_size: WalSegmentSize,
    timeline: u32,
    open: Open,
    taken: Option<Position>,
    synced: Option<Position>,
    segments: u64,
}

impl<'a> Store<'a> {
    pub fn new(
        options: &'a ReceiveWal,
        handover: &'a Handover,
        directory: &'a mut WalDirectory,
        segment_size: WalSegmentSize,
    ) -> Self {
        Self {
            options,
            handover,
            directory,
            segment_size,
            timeline: 1,
            open: Open::Nothing,
            taken: None,
            synced: None,
            segments: 0,
        }
    }

    /// Stores what is handed over, until that ends.
    pub fn run(mut self) -> Result<WalReport> {
        let mut items = Vec::new();
        while let Some(sync_wanted) = self.handover.take(&mut items) {
            for item in items.drain(..) {
                match item {
                    Item::History { timeline, contents } => self.history(timeline, &contents)?,
                    Item::Wal { start, bytes } => self.wal(start, &bytes)?,
                }
            }
            // A compressor holds bytes back until they are synced.
            if self.options.compression.is_none() && self.taken.is_some() {
                self.handover.note_written(self.taken);
            }
            // A new slot holds no WAL until the first report of a sync.
            if sync_wanted || self.options.sync == WalSync::Immediate || self.synced.is_none() {
                self.sync()?;
            }
        }
        self.close()?;
        let end = self.synced.map(|end| (end.timeline, end.lsn));
        Ok(WalReport { end, segments: self.segments })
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
        self.handover.note_synced(self.synced);
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        if let Open::Writing(partial) = std::mem::replace(&mut self.open, Open::Nothing) {
            partial.close(self.directory)?;
        }
        self.sync()
    }

    fn wal(&mut self, mut at: Position, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let segment = WalSegment::containing(at.timeline, at.lsn, self.segment_size);
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min((segment.end().0 - at.lsn.0) as usize));
            self.write(segment, part)?;
            at.lsn.0 += part.len() as u64;
            // What mends a torn file is only in memory until that file can be replaced.
            if !matches!(&self.open, Open::Repeating(earlier) if earlier.torn_file().is_some()) {
                self.taken = Some(at);
            }
            if at.lsn == segment.end() {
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
                self.segments += 1;
                let (timeline, end) = (segment.timeline(), segment.end());
                self.options.emit(WalEvent::Segment { path: &path, timeline, end });
            }
            Open::Repeating(earlier) => {
                earlier.remove_incomplete(self.directory)?;
                self.sync()?;
            }
            Open::Nothing => {}
        }
        Ok(())
    }

    fn write(&mut self, segment: WalSegment, bytes: &[u8]) -> Result<()> {
        let mut earlier = match &mut self.open {
            Open::Writing(partial) => return partial.write(bytes),
            open => match std::mem::replace(open, Open::Nothing) {
                Open::Repeating(earlier) => earlier,
                _ => Earlier::find(self.directory, segment)?,
            },
        };
        self.open = if earlier.absorb(bytes)? {
            Open::Repeating(earlier)
        } else {
            let directory = &mut *self.directory;
            Open::Writing(Partial::create(directory, self.options, segment, &earlier, bytes)?)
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
