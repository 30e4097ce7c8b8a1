//! Tells why a segment is not there: the archive ends before it, begins after it, or has lost it.

use pgbase_core::{CancelToken, Result};
use pgbase_format::{Lsn, TimelineHistory, WalSegment};

use super::batch::MAX_SEGMENTS;
use super::file::Directory;
use super::{WalFile, beside};
use crate::{BackupRecord, Repository};

/// What lies around a segment that was not found.
pub(super) enum Gap {
    /// It has arrived since.
    Filled,
    /// Its timeline's WAL ends here, with these partial files of it.
    End(Vec<WalFile>),
    /// Its timeline's WAL begins later, and nothing that the repository keeps leads here.
    BeforeStart,
    /// It is lost, and this segment follows.
    Hole(WalSegment),
}

impl Repository {
    /// Lists a few directories near `missing`, however large the archive is.
    pub(super) fn examine_gap(&self, missing: WalSegment, cancel: &CancelToken) -> Result<Gap> {
        let (own, size) = (Directory::of(missing), missing.size());
        let (directories, mut files) = beside(
            || self.wal_directories(own.timeline, cancel),
            || self.wal_in(own, size, cancel),
        )?;
        let newest = |files: &[WalFile]| files.iter().filter_map(WalFile::wal).max();
        let beyond_any_batch = Lsn(missing.start().0.saturating_add(MAX_SEGMENTS * size.bytes()));
        for &later in directories.iter().filter(|directory| **directory > own) {
            if newest(&files).is_some_and(|newest| newest.start() >= beyond_any_batch) {
                break;
            }
            files.extend(self.wal_in(later, size, cancel)?);
        }
        if files.contains(&WalFile::Segment(missing)) {
            return Ok(Gap::Filled);
        }
        let segments = || files.iter().filter_map(WalFile::wal);
        let end = || files.iter().copied().filter(|file| file.wal() == Some(missing)).collect();
        let Some((later, newest)) = segments().filter(|it| *it > missing).min().zip(newest(&files))
        else {
            return Ok(Gap::End(end()));
        };
        // In this order: a batch whose marker is gone by now has stored all its segments.
        if self.unfinished_batches(size, cancel)?.iter().any(|it| it.excuses(missing, newest)) {
            return Ok(Gap::End(end()));
        }
        if self.has_wal(WalFile::Segment(missing), cancel)? {
            return Ok(Gap::Filled);
        }
        let mut is_led_to = segments().any(|segment| segment <= missing);
        for &earlier in directories.range(..own).rev() {
            is_led_to = is_led_to || !self.wal_in(earlier, size, cancel)?.is_empty();
        }
        if is_led_to || self.is_reached_from_elsewhere(missing, cancel)? {
            return Ok(Gap::Hole(later));
        }
        Ok(Gap::BeforeStart)
    }

    /// Whether the parent timeline's WAL or a backup leads to `missing`, before which its own
    /// timeline has nothing. Expiry would then have kept it.
    fn is_reached_from_elsewhere(&self, missing: WalSegment, cancel: &CancelToken) -> Result<bool> {
        let history = self.timeline_history(missing.timeline(), cancel)?;
        if let Some(parent) = history.as_ref().and_then(|history| history.ancestors().last()) {
            if parent.end >= missing.end() {
                return Ok(false);
            }
            let fork = WalSegment::containing(parent.timeline, parent.end, missing.size());
            for segment in [Some(fork), super::file::previous(fork)].into_iter().flatten() {
                if self.has_wal(WalFile::Segment(segment), cancel)? {
                    return Ok(true);
                }
            }
        }
        let catalog = self.catalog(cancel)?;
        Ok(catalog.backups().iter().any(|backup| leads_to(backup, missing, history.as_ref())))
    }
}

/// Whether recovery from `backup` goes on through `segment`, whose timeline has `history`.
fn leads_to(backup: &BackupRecord, segment: WalSegment, history: Option<&TimelineHistory>) -> bool {
    let ancestors = history.map_or(&[][..], TimelineHistory::ancestors);
    let is_on_the_way = backup.end_timeline == segment.timeline()
        || ancestors
            .iter()
            .any(|it| it.timeline == backup.end_timeline && backup.end_lsn <= it.end);
    is_on_the_way && backup.end_lsn < segment.end()
}
