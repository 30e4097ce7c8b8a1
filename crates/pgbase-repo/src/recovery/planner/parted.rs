//! Notices a backup that is of another branch than the archive, under the same timeline's number.
//!
//! Copies that do not archive cannot know of each other, so each takes the same next number.

use pgbase_core::{ErrorKind, Result};
use pgbase_format::{Lsn, WalSegment};

use super::Planner;
use crate::{BackupRecord, WalFile};

impl Planner<'_> {
    /// Whether the backup and the archive have different histories of the timeline that it ends on.
    pub(super) fn has_other_history(&self, backup: &BackupRecord) -> Result<bool> {
        let file = WalFile::History(backup.end_timeline);
        if !self.inventory.histories.contains_key(&backup.end_timeline) {
            return Ok(false);
        }
        Ok(self.both_copies(backup, file, file)?.is_some_and(|(own, archived)| own != archived))
    }

    /// Whether they differ in the WAL with which the backup ends.
    pub(super) fn has_other_wal(&self, backup: &BackupRecord) -> Result<bool> {
        let last_byte = Lsn(backup.end_lsn.0.saturating_sub(1));
        let tail = WalSegment::containing(backup.end_timeline, last_byte, backup.wal_segment_size);
        // It is not known where the WAL of a `.partial` file ends.
        let archived = self.inventory.segments.get(&tail).map(|it| it.file);
        let Some(file) = archived.filter(|file| !matches!(file, WalFile::Partial(_))) else {
            return Ok(false);
        };
        let Some((own, archived)) = self.both_copies(backup, WalFile::Segment(tail), file)? else {
            return Ok(false);
        };
        let offset = |lsn: Lsn| lsn.0.saturating_sub(tail.start().0) as usize;
        let shared = offset(backup.start_lsn)..offset(backup.end_lsn).min(archived.len());
        Ok(own.get(shared.clone()).zip(archived.get(shared)).is_some_and(|(a, b)| a != b))
    }

    /// Gives `None` if one is absent, damaged or locked. What needs it will then say so.
    fn both_copies(
        &self,
        backup: &BackupRecord,
        own: WalFile,
        archived: WalFile,
    ) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
        let read = || -> Result<_> {
            let Some(archived) = self.repository.read_wal(archived, self.cancel)? else {
                return Ok(None);
            };
            let (stored, mut bytes) = (self.repository.stored(backup), Vec::new());
            stored.open(self.cancel)?.read_file(format!("pg_wal/{own}"), &mut bytes)?;
            Ok(Some((bytes, archived)))
        };
        match read() {
            Err(error) if !matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::Transient) => {
                Ok(None)
            }
            outcome => outcome,
        }
    }
}
