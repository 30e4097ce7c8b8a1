//! Checks one WAL segment's file, without regard to any backup.

use pgbase_format::{Lsn, WalCheck, WalFault, WalRange, WalSegment, WalSegmentSize};

/// Takes the bytes of one WAL segment, and says how much of it is sound and whose it is.
#[derive(Debug)]
pub struct SegmentCheck {
    segment: WalSegment,
    records: WalCheck,
    header: Vec<u8>,
    length: u64,
}

impl SegmentCheck {
    /// The size of the header that starts a segment, and names its cluster and its position.
    pub const HEADER_SIZE: usize = 40;

    /// The check of `segment`. Given a `system_identifier`, it accepts only that cluster's WAL.
    pub fn new(segment: WalSegment, system_identifier: Option<u64>) -> Self {
        let mut records = WalCheck::new(segment.size(), system_identifier);
        records.begin_segment(segment);
        Self { segment, records, header: Vec::new(), length: 0 }
    }

    /// Goes on to the following segment, which must continue the records of this whole one.
    #[must_use]
    pub fn into_next(mut self) -> Self {
        let (timeline, size) = (self.segment.timeline(), self.segment.size());
        let segment = WalSegment::containing(timeline, self.segment.end(), size);
        self.records.begin_segment(segment);
        Self { segment, records: self.records, header: Vec::new(), length: 0 }
    }

    /// Takes the next bytes, split anywhere.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.header.extend(bytes.iter().take(Self::HEADER_SIZE - self.header.len()));
        self.records.feed(bytes);
        self.length += bytes.len() as u64;
    }

    /// The first fault so far. The zeros after the WAL of an unfinished segment are one.
    pub fn fault(&self) -> Option<WalFault> {
        self.records.unfinished_record().err()
    }

    /// Whether it has a segment's size and no fault.
    pub fn is_whole(&self) -> bool {
        self.length == self.segment.size().bytes() && self.fault().is_none()
    }

    /// How many bytes come before the first fault, or before a record that has not ended.
    pub fn sound_length(&self) -> u64 {
        match self.records.unfinished_record().unwrap_or_else(|fault| Some(fault.lsn())) {
            Some(end) => end.0.saturating_sub(self.segment.start().0),
            None => self.length.min(self.segment.size().bytes()),
        }
    }

    /// Whether the byte at `offset` lies in a sound record, as it may even beyond a fault.
    pub fn is_in_sound_record(&self, offset: u64) -> bool {
        let start = self.segment.start().0.saturating_add(offset);
        let byte = WalRange::new(self.segment.timeline(), Lsn(start), Lsn(start.saturating_add(1)));
        self.records.verdict(&byte).is_ok()
    }

    /// The cluster that the file names, if it starts with the header of any segment.
    pub fn system_identifier(&self) -> Option<u64> {
        let field = |offset: usize| self.header.get(offset..)?.first_chunk().copied();
        let (address, identifier) = (u64::from_ne_bytes(field(8)?), u64::from_ne_bytes(field(24)?));
        let segment_size = u32::from_ne_bytes(*self.header.get(32..)?.first_chunk()?);
        let is_header = WalSegmentSize::new(segment_size.into())
            .is_ok_and(|size| address.is_multiple_of(size.bytes()));
        is_header.then_some(identifier)
    }
}
