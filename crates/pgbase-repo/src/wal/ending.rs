//! Archives the segment in which a timeline ended, where it cannot go under the name that it has.
//!
//! A standby that follows a failover with `archive_mode = always` offers that segment as if it were
//! whole, and two servers that are promoted within one segment offer two `.partial` files of one name.
//! To refuse either would stop that server's archiving for good.

use std::fs;

use pgbase_core::check::SegmentCheck;
use pgbase_core::{CancelToken, Error, Result};
use pgbase_format::{Lsn, TimelineHistory, WalSegment};

use super::push::LocalFile;
use super::{Pushed, WalArchiveError, WalFile};
use crate::Repository;

impl Repository {
    /// Stores the sound start of `local` as a snapshot if its timeline ended there, and otherwise
    /// fails with `refusal`.
    pub(super) fn push_ending(
        &self,
        local: &LocalFile,
        segment: WalSegment,
        refusal: Error,
        cancel: &CancelToken,
    ) -> Result<Pushed> {
        let may_be_ending = matches!(
            (local.file, refusal.downcast_ref()),
            (WalFile::Segment(_), Some(WalArchiveError::Unsound { .. }))
                | (WalFile::Partial(_), Some(WalArchiveError::Conflict { .. }))
        );
        if !may_be_ending {
            return Err(refusal);
        }
        let Some(end) = timeline_end(local, segment) else { return Err(refusal) };
        let bytes =
            fs::read(&local.path).map_err(|cause| Error::file("read", &local.path, cause))?;
        let mut check = SegmentCheck::new(segment, None);
        check.feed(&bytes);
        let length = check.sound_length();
        if length < end.0.saturating_sub(segment.start().0) || length >= segment.size().bytes() {
            return Err(refusal);
        }
        if length <= SegmentCheck::HEADER_SIZE as u64 {
            // It has only the start of a record that no timeline took over.
            return Ok(Pushed::AlreadyThere);
        }
        let origin = local.origin(segment, &check)?;
        self.admit(local, segment, || Ok((origin, ())), cancel)?;
        let snapshot = WalFile::Snapshot { segment, length: length as u32 };
        self.store_wal_bytes(snapshot, &bytes[..length as usize], cancel)
    }
}

/// Where the server left the timeline of `segment`, if that was before the segment's end.
fn timeline_end(local: &LocalFile, segment: WalSegment) -> Option<Lsn> {
    let mut entries = fs::read_dir(local.path.with_file_name(".")).ok()?.flatten();
    entries.find_map(|entry| {
        let name = entry.file_name();
        let WalFile::History(timeline) = WalFile::parse(name.to_str()?, segment.size())? else {
            return None;
        };
        let text = LocalFile::open(&entry.path()).and_then(|it| it.read_text()).ok()?;
        let history = TimelineHistory::parse(timeline, &text).ok()?;
        let end = history.ancestors().iter().find(|it| it.timeline == segment.timeline())?.end;
        // A server also keeps the histories of timelines that it only looked at.
        let successor = WalSegment::containing(timeline, end, segment.size());
        let is_followed = local.path.with_file_name(successor.to_string()).exists();
        (is_followed && end < segment.end()).then_some(end)
    })
}
