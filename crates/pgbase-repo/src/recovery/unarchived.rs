//! Keeps a restore in place from removing the only copy of the last commits.

use std::fs::{self, File};
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::Path;

use pgbase_core::check::SegmentCheck;
use pgbase_core::{CancelToken, Error, Result, names};
use pgbase_format::{Lsn, WalCheck, WalMarkKind, WalSegment};

use super::{Recovery, RecoveryPlan, RecoveryTarget};
use crate::{Repository, WalFile};

impl Repository {
    /// Fails if `recovery` is to bring back everything, and the WAL in the data directory at `root`
    /// has a transaction that the archive lacks.
    pub(crate) fn require_archived(
        &self,
        root: &Path,
        recovery: &Recovery,
        plan: &RecoveryPlan,
        cancel: &CancelToken,
    ) -> Result<()> {
        let wants_all = recovery.target == RecoveryTarget::End && recovery.standby.is_none();
        if !wants_all || !plan.has_archive {
            return Ok(());
        }
        let (end, size) = (self.end_of_wal(plan, cancel)?, plan.backup().wal_segment_size);
        let first = WalSegment::containing(plan.asked_timeline, end, size);
        let (mut segment, mut check, mut is_lost) = (first, WalCheck::new(size, None), false);
        let directory = root.join(names::WAL_DIRECTORY);
        while !is_lost {
            let path = directory.join(segment.to_string());
            if !is_segment(&path, size.bytes())? {
                return Ok(());
            }
            let file = File::open(&path).map_err(|cause| Error::file("open", &path, cause))?;
            check.begin_segment(segment);
            astreamer::read_range(&file, 0..size.bytes(), |bytes| {
                check.feed_marks(bytes, |mark| {
                    is_lost |= mark.kind == WalMarkKind::TransactionEnd && mark.lsn >= end;
                });
                cancel.check()
            })?;
            if !is_lost && check.unfinished_record().is_err() {
                return Ok(());
            }
            segment = WalSegment::containing(segment.timeline(), segment.end(), size);
        }
        Err(Error::other(format!(
            "{directory:?} has commits that the archive lacks, from segment {first} on, and the \
             restore would remove them; archive those files with `pgbase repo wal-push`, the \
             unfinished last one with .partial added to its name, or move them away to do without"
        )))
    }

    /// How far the server gets with the backup and the archive.
    fn end_of_wal(&self, plan: &RecoveryPlan, cancel: &CancelToken) -> Result<Lsn> {
        let last = plan.wal.last().and_then(|file| Some((*file, file.segment()?)));
        let end = match last {
            None => Lsn(0),
            Some((WalFile::Segment(_), segment)) => segment.end(),
            Some((file, segment)) => {
                let mut check = SegmentCheck::new(segment, None);
                check.feed(&self.read_served(file, cancel)?.unwrap_or_default());
                Lsn(segment.start().0 + check.sound_length())
            }
        };
        Ok(plan.fork.map_or(end, |fork| end.min(fork)).max(plan.backup().end_lsn))
    }
}

/// Whether a file of a segment's `length` is at `path`.
fn is_segment(path: &Path, length: u64) -> Result<bool> {
    match fs::metadata(path) {
        Ok(status) => Ok(status.is_file() && status.len() == length),
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => Ok(false),
        Err(cause) => Err(Error::file("inspect", path, cause)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_that_cannot_be_inspected_is_not_taken_for_absent() {
        assert!(!is_segment(Path::new("/dev/null/segment"), 1).unwrap());
        assert!(is_segment(&Path::new("/").join("x".repeat(5000)), 1).is_err());
    }
}
