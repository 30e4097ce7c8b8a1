//! Checks WAL as it passes, before anyone knows how much of it the backup needs.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, Result, Tee, read_range};
use pgbase_format::{WalCheck, WalRange, WalSegment, WalSegmentSize};

use crate::{Archive, BackupInfo, CheckError, WalDelivery, lock, names};

/// The WAL segment that `member` of `archive` holds, if it holds one.
pub(super) fn segment_in(
    archive: Archive,
    member: &Member,
    size: WalSegmentSize,
) -> Option<WalSegment> {
    let name = match archive {
        Archive::Base => names::below(names::WAL_DIRECTORY, member.path())?,
        Archive::Wal => member.path(),
        Archive::Tablespace(_) => return None,
    };
    WalSegment::parse(name, size).filter(|_| member.kind() == MemberKind::File)
}

#[derive(Clone)]
pub(super) struct WalAudit {
    check: Arc<Mutex<WalCheck>>,
    carrier: Archive,
    segment_size: WalSegmentSize,
}

impl WalAudit {
    pub fn new(info: &BackupInfo) -> Self {
        let segment_size = info.wal_segment_size();
        let check = WalCheck::new(segment_size, info.system_identifier()).with_backup(
            info.start_timeline(),
            info.start_lsn(),
            None,
        );
        let carrier = if info.wal() == WalDelivery::Fetch { Archive::Base } else { Archive::Wal };
        Self { check: Arc::new(Mutex::new(check)), carrier, segment_size }
    }

    pub fn watch(&self, archive: Archive, next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
        if archive != self.carrier {
            return next;
        }
        let feeder: Box<dyn MemberSink> =
            Box::new(Feeder { audit: self.clone(), in_segment: false });
        Box::new(Tee::new(feeder, next))
    }

    pub fn require(&self, ranges: &[WalRange]) -> Result<(), CheckError> {
        let check = lock(&self.check);
        ranges.iter().try_for_each(|range| check.verdict(range)).map_err(CheckError::Wal)?;
        let end = ranges.iter().map(|range| range.end).max();
        end.and_then(|end| check.hazard(end))
            .map_or(Ok(()), |hazard| Err(CheckError::Hazard(hazard)))
    }
}

struct Feeder {
    audit: WalAudit,
    in_segment: bool,
}

impl MemberSink for Feeder {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let WalAudit { check, carrier, segment_size } = &self.audit;
        // A server refuses a segment of another length, so such a file counts as missing.
        let segment = segment_in(*carrier, member, *segment_size)
            .filter(|_| member.size() == segment_size.bytes());
        self.in_segment = segment.is_some();
        if let Some(segment) = segment {
            lock(check).begin_segment(segment);
        }
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if self.in_segment {
            lock(&self.audit.check).feed(bytes);
        }
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        if self.in_segment { read_range(file, range, |bytes| self.data(bytes)) } else { Ok(()) }
    }

    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
