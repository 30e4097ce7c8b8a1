//! The thread that writes and syncs, and so may stall.

use std::fs;
use std::io::{ErrorKind, Write};

use astreamer::{OpenWriter, StdWriter};
use pgbase_core::{Error, Result};
use pgbase_format::{TimelineHistory, WalSegment, WalSegmentSize};

use super::directory::WalDirectory;
use super::handover::Handover;
use super::partial::{Earlier, Partial};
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
    directory: WalDirectory,
    segment_size: WalSegmentSize,
    open: Open,
    taken: Option<Position>,
    synced: Option<Position>,
    segments: u64,
}

impl<'a> Store<'a> {
    /// `synced` is where the directory's WAL ends, if it has any.
    pub fn new(
        options: &'a ReceiveWal,
        handover: &'a Handover,
        directory: WalDirectory,
        segment_size: WalSegmentSize,
        synced: Option<Position>,
    ) -> Self {
        handover.note_synced(synced);
        let open = Open::Nothing;
        Self {
            options,
            handover,
            directory,
            segment_size,
            open,
            taken: synced,
            synced,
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
            if self.options.compression.is_none() {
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
            partial.sync(&self.directory)?;
        }
        self.directory.sync_names()?;
        self.synced = self.taken;
        self.handover.note_synced(self.synced);
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        if let Open::Writing(partial) = std::mem::replace(&mut self.open, Open::Nothing) {
            partial.close(&self.directory)?;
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
            self.taken = Some(at);
            if at.lsn == segment.end()
                && let Open::Writing(partial) = std::mem::replace(&mut self.open, Open::Nothing)
            {
                let path = partial.complete(&mut self.directory)?;
                self.sync()?;
                self.segments += 1;
                let Position { timeline, lsn: end } = at;
                self.options.emit(WalEvent::Segment { path: &path, timeline, end });
            }
        }
        Ok(())
    }

    fn write(&mut self, segment: WalSegment, bytes: &[u8]) -> Result<()> {
        let mut earlier = match &mut self.open {
            Open::Writing(partial) => return partial.write(bytes),
            open => match std::mem::replace(open, Open::Nothing) {
                Open::Repeating(earlier) => earlier,
                _ => Earlier::find(&mut self.directory, segment)?,
            },
        };
        self.open = if earlier.covers(bytes) {
            Open::Repeating(earlier)
        } else {
            let directory = &mut self.directory;
            Open::Writing(Partial::create(directory, self.options, segment, &earlier, bytes)?)
        };
        Ok(())
    }

    /// Begins a timeline. The last segment of the one before stays partial.
    fn history(&mut self, timeline: u32, contents: &[u8]) -> Result<()> {
        self.close()?;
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
