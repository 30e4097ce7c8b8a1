//! Cuts a stream of WAL into the members of a backup's WAL archive.

use astreamer::{Member, MemberSink};
use pgbase_core::{BackupInfo, CancelToken, Result};
use pgbase_format::WalSegmentSize;

use super::stream::{Item, Position, Progress, Sink};

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

pub(super) struct ArchiveSink<'a> {
    sink: Box<dyn MemberSink>,
    cancel: &'a CancelToken,
    size: WalSegmentSize,
    mode: u32,
    /// How many bytes of the open segment are still to come, or zero if none is open.
    missing: u64,
    written: Position,
    /// The end of the last whole segment, if there is a slot to advance.
    complete_through: Option<Position>,
}

impl Sink for ArchiveSink<'_> {
    fn write(&mut self, item: Item) -> Result<()> {
        match item {
            Item::History { timeline, contents } => {
                self.pad_open_segment()?;
                let name = format!("{timeline:08X}.history");
                self.file(&name, &contents)?;
                self.mark_archived(&name)
            }
            Item::Wal { start, bytes } => self.wal(start, &bytes),
        }
    }

    /// Whole segments count as flushed, although they are durable only at the commit. A backup
    /// that fails needs none of its WAL, and a long one must not fill the server's disk.
    fn progress(&self) -> Progress {
        Progress { written: Some(self.written), flushed: self.complete_through }
    }

    fn finish(mut self) -> Result<Progress> {
        // The archive of a stream that failed must not look complete.
        self.cancel.check()?;
        self.pad_open_segment()?;
        let progress = self.progress();
        self.sink.finish().map(|()| progress)
    }
}

impl<'a> ArchiveSink<'a> {
    pub fn new(
        sink: Box<dyn MemberSink>,
        cancel: &'a CancelToken,
        info: &BackupInfo,
        start: Position,
        has_slot: bool,
    ) -> Self {
        let (size, mode) = (info.wal_segment_size(), info.file_mode());
        let complete_through = has_slot.then_some(start);
        Self { sink, cancel, size, mode, missing: 0, written: start, complete_through }
    }

    fn wal(&mut self, start: Position, bytes: &[u8]) -> Result<()> {
        for (segment, part, end) in start.split(bytes, self.size) {
            if self.missing == 0 {
                self.begin(&segment.to_string(), self.size.bytes())?;
            }
            self.sink.data(part)?;
            (self.written, self.missing) = (end, segment.end().0 - end.lsn.0);
            if self.missing == 0 {
                self.sink.end()?;
                self.mark_archived(&segment.to_string())?;
                self.complete_through = self.complete_through.and(Some(end));
            }
        }
        Ok(())
    }

    /// A server takes only whole segments, so the last of each timeline is filled with zeros.
    fn pad_open_segment(&mut self) -> Result<()> {
        while self.missing > 0 {
            let length = self.missing.min(ZEROS.len() as u64);
            self.sink.data(&ZEROS[..length as usize])?;
            self.missing -= length;
            if self.missing == 0 {
                self.sink.end()?;
            }
        }
        Ok(())
    }

    /// Archiving is the source's job; without this mark, a restored server would do it again.
    fn mark_archived(&mut self, name: &str) -> Result<()> {
        self.file(&format!("archive_status/{name}.done"), &[])
    }

    fn file(&mut self, name: &str, contents: &[u8]) -> Result<()> {
        self.begin(name, contents.len() as u64)?;
        if !contents.is_empty() {
            self.sink.data(contents)?;
        }
        self.sink.end()
    }

    fn begin(&mut self, name: &str, size: u64) -> Result<()> {
        self.sink.begin(&Member::file(name, size).with_mode(self.mode).with_current_mtime())
    }
}
