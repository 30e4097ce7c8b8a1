//! Checks WAL as it passes, before anyone knows how much of it the backup needs.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, Result, Tee, read_range};
use pgbase_format::WalRange;

use crate::check::RecoveryCheck;
use crate::{Archive, BackupInfo, CheckError, WalDelivery, lock};

/// A clone of it is the end of a side branch of the archive that carries the WAL.
#[derive(Clone)]
pub(super) struct WalWatcher {
    check: Arc<Mutex<RecoveryCheck>>,
    carrier: Archive,
    is_in_segment: bool,
}

impl WalWatcher {
    pub fn new(info: &BackupInfo) -> Self {
        let (size, identifier) = (info.wal_segment_size(), info.system_identifier());
        let check =
            RecoveryCheck::starting_at(size, identifier, info.start_timeline(), info.start_lsn());
        let carrier = if info.wal() == WalDelivery::Fetch { Archive::Base } else { Archive::Wal };
        Self { check: Arc::new(Mutex::new(check)), carrier, is_in_segment: false }
    }

    pub fn watch(&self, archive: Archive, next: Box<dyn MemberSink>) -> Box<dyn MemberSink> {
        if archive != self.carrier {
            return next;
        }
        Box::new(Tee::new(Box::new(self.clone()) as Box<dyn MemberSink>, next))
    }

    pub fn require(&self, ranges: &[WalRange]) -> Result<(), CheckError> {
        let mut check = lock(&self.check);
        check.set_ranges(ranges);
        check.require_sound()
    }
}

impl MemberSink for WalWatcher {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let name = self.carrier.segment_name(member.path());
        self.is_in_segment = member.kind() == MemberKind::File
            && name.is_some_and(|name| lock(&self.check).begin(name, member.size()));
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if self.is_in_segment {
            lock(&self.check).feed(bytes);
        }
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        if self.is_in_segment { read_range(file, range, |bytes| self.data(bytes)) } else { Ok(()) }
    }

    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
