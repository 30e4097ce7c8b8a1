//! Cuts a stream of WAL into the members of a backup's WAL archive.

use astreamer::{Member, MemberSink};
use pgbase_core::{BackupInfo, Result};
use pgbase_format::{Lsn, WalSegment, WalSegmentSize};

use super::follow::{Item, Position};

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

pub(super) struct Segments {
    sink: Box<dyn MemberSink>,
    size: WalSegmentSize,
    mode: u32,
    /// The segment being written, and how many of its bytes are still to come.
    open: Option<(WalSegment, u64)>,
    complete_through: Lsn,
}

impl Segments {
    pub fn new(sink: Box<dyn MemberSink>, info: &BackupInfo) -> Self {
        Self {
            sink,
            size: info.wal_segment_size(),
            mode: info.file_mode(),
            open: None,
            complete_through: Lsn(0),
        }
    }

    /// The end of the last whole segment, or zero.
    pub fn complete_through(&self) -> Lsn {
        self.complete_through
    }

    pub fn take(&mut self, item: Item) -> Result<()> {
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

    pub fn finish(mut self) -> Result<()> {
        self.pad_open_segment()?;
        self.sink.finish()
    }

    fn wal(&mut self, mut at: Position, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (segment, missing) = match self.open.take() {
                Some(open) => open,
                None => {
                    let segment = WalSegment::containing(at.timeline, at.lsn, self.size);
                    self.begin(&segment.to_string(), self.size.bytes())?;
                    (segment, self.size.bytes())
                }
            };
            let part;
            (part, bytes) = bytes.split_at(missing.min(bytes.len() as u64) as usize);
            self.sink.data(part)?;
            at.lsn.0 += part.len() as u64;
            if missing > part.len() as u64 {
                self.open = Some((segment, missing - part.len() as u64));
            } else {
                self.sink.end()?;
                self.mark_archived(&segment.to_string())?;
                self.complete_through = at.lsn;
            }
        }
        Ok(())
    }

    /// A server takes only whole segments, so the last of each timeline is filled with zeros.
    fn pad_open_segment(&mut self) -> Result<()> {
        let Some((_, mut missing)) = self.open.take() else { return Ok(()) };
        while missing > 0 {
            let length = missing.min(ZEROS.len() as u64);
            self.sink.data(&ZEROS[..length as usize])?;
            missing -= length;
        }
        self.sink.end()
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
