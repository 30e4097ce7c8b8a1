//! Reads the label of a tar backup, and no more of it.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use astreamer::{Member, MemberSink, read_range};
use pgbase_core::{Archive, CancelToken, Error, Result, names};
use pgbase_format::BackupLabel;

use crate::combine::chain::ChainBackup;
use crate::combine::input::Checksummer;

/// The label of `backup`, if a sound one can be had. A server sends it first.
pub(super) fn peek(backup: &ChainBackup, cancel: &CancelToken) -> Option<Vec<u8>> {
    let archives = backup.stored.list(cancel).ok()?.archives;
    let (_, name) = archives.iter().find(|(archive, _)| *archive == Archive::Base)?;
    let found = Arc::new(OnceLock::new());
    let finder = Box::new(Finder { current: None, found: Arc::clone(&found) });
    let _stopped_as_a_rule = backup.stored.stream(name, finder, cancel);
    let label = found.get()?;
    if let Some(listed) = backup.listed(names::LABEL.as_bytes()) {
        let mut checksummer = Checksummer::new(listed.checksum().algorithm());
        checksummer.update(label);
        checksummer.check(listed.checksum(), names::LABEL.into()).ok()?;
    }
    Some(label.clone())
}

struct Finder {
    current: Option<Vec<u8>>,
    found: Arc<OnceLock<Vec<u8>>>,
}

impl MemberSink for Finder {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let fits = member.size() <= BackupLabel::MAX_SIZE as u64;
        self.current = (member.path() == names::LABEL.as_bytes() && fits).then(Vec::new);
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(label) = &mut self.current {
            label.extend_from_slice(bytes);
        }
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        let Some(label) = self.current.take() else { return Ok(()) };
        self.found.get_or_init(|| label);
        Err(Error::Cancelled)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
