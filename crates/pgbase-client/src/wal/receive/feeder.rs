//! Gives one stream to a [`WalSink`], and keeps track of what the server may be told.

use pgbase_core::Result;
use pgbase_format::WalSegmentSize;

use super::{Options, WalEvent, WalReport, WalSink, WalSync};
use crate::wal::stream::{Item, Position, Progress, Sink};

pub(super) struct Feeder<'a> {
    options: &'a Options,
    sink: &'a mut dyn WalSink,
    report: &'a mut WalReport,
    segment_size: WalSegmentSize,
    start: Position,
    /// How far the sink had its WAL before this stream.
    stored: Option<Position>,
    timeline: u32,
    taken: Option<Position>,
    synced: Option<Position>,
    unsaved: Option<Position>,
    /// What was taken and synced, as the latest event gave them.
    announced: [Option<Position>; 2],
}

impl Sink for Feeder<'_> {
    fn write(&mut self, item: Item) -> Result<()> {
        match item {
            Item::History { timeline, contents } => self.history(timeline, &contents),
            Item::Wal { start, bytes } => self.wal(start, &bytes),
        }
    }

    fn end_batch(&mut self, sync_requested: bool) -> Result<()> {
        // A new slot holds no WAL until the first report of a sync.
        let is_due =
            sync_requested || self.options.sync == WalSync::Immediate || self.synced.is_none();
        if is_due && self.synced != self.taken {
            if self.sink.sync()? {
                self.synced = self.taken;
            } else {
                self.unsaved = self.taken;
            }
        }
        self.announce();
        Ok(())
    }

    fn progress(&self) -> Progress {
        let written = if self.sink.holds_bytes_back() { self.synced } else { self.taken };
        // A flush position lets the server choose this client as its synchronous standby.
        let reports_flush = self.options.slot.is_some() || self.options.sync == WalSync::Immediate;
        Progress {
            // A server that has nothing more to send cannot shut down until it hears of the start.
            written: written.or(self.stored.and(Some(self.start))),
            // Repeated WAL must not move a slot back, towards WAL that the server is about to remove.
            flushed: self.synced.filter(|_| reports_flush && self.synced >= self.stored),
        }
    }

    fn unsaved(&self) -> Option<Position> {
        self.unsaved.filter(|_| self.unsaved > self.synced)
    }

    fn finish(mut self) -> Result<Progress> {
        self.close()?;
        self.report.end =
            self.report.end.max(self.synced.max(self.stored).map(|it| (it.timeline, it.lsn)));
        Ok(self.progress())
    }
}

impl<'a> Feeder<'a> {
    pub fn new(
        options: &'a Options,
        sink: &'a mut dyn WalSink,
        report: &'a mut WalReport,
        segment_size: WalSegmentSize,
        start: Position,
        stored: Option<Position>,
    ) -> Self {
        let (timeline, taken, synced, unsaved) = (start.timeline, None, None, None);
        Self {
            options,
            sink,
            report,
            segment_size,
            start,
            stored,
            timeline,
            taken,
            synced,
            unsaved,
            announced: [None; 2],
        }
    }

    fn announce(&mut self) {
        let positions = [self.taken, self.synced];
        if let Some(received) = self.taken
            && std::mem::replace(&mut self.announced, positions) != positions
        {
            self.options.emit(WalEvent::Position { received, durable: self.synced });
        }
    }

    fn close(&mut self) -> Result<()> {
        if self.sink.close()? {
            self.synced = self.taken;
        }
        self.announce();
        // What the sink has let go of must not pass for durable at a later sync.
        self.taken = self.synced;
        Ok(())
    }

    fn wal(&mut self, start: Position, bytes: &[u8]) -> Result<()> {
        for (segment, part, end) in start.split(bytes, self.segment_size) {
            self.sink.write(segment, part)?;
            self.taken = Some(end);
            if end.lsn != segment.end() {
                continue;
            }
            let added = self.sink.end_segment(segment)?;
            self.synced = self.taken;
            if let Some(path) = added {
                self.report.segments += 1;
                let (timeline, end) = (segment.timeline(), segment.end());
                self.options.emit(WalEvent::Segment { path: &path, timeline, end });
            }
        }
        Ok(())
    }

    /// Begins a timeline, or a new connection on it. The last segment of the one before stays partial.
    fn history(&mut self, timeline: u32, contents: &[u8]) -> Result<()> {
        if std::mem::replace(&mut self.timeline, timeline) != timeline {
            self.close()?;
        }
        if let Some(path) = self.sink.history(timeline, contents)? {
            self.options.emit(WalEvent::History { path: &path, timeline });
        }
        Ok(())
    }
}
