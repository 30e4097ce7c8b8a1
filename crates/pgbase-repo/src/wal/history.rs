//! Timeline histories. They are neither compressed nor encrypted, since planning and expiry need
//! them on hosts without the secret key. A comment at the end holds their checksum.

use pgbase_core::{CancelToken, Result};
use pgbase_format::TimelineHistory;

use super::{WalArchiveError, WalFile};
use crate::{Repository, RepositoryError, object};

/// A line is under 200 bytes, so this is enough for 80,000 promotions.
pub(super) const MAX_SMALL_FILE: u64 = 16 << 20;

fn trailer(contents: &[u8]) -> String {
    format!("\n# blake3 {}\n", blake3::hash(contents))
}

pub(super) fn seal(contents: &[u8]) -> Vec<u8> {
    [contents, trailer(contents).as_bytes()].concat()
}

/// Why `contents` cannot be the history of `timeline`, if there is a reason.
pub(super) fn fault(timeline: u32, contents: &[u8]) -> Option<String> {
    match TimelineHistory::parse(timeline, contents) {
        Ok(history) if history.ancestors().is_empty() => Some("it names no timeline".into()),
        outcome => outcome.err().map(|cause| cause.to_string()),
    }
}

impl Repository {
    /// The ancestry of `timeline`, or `None` if the archive lacks its history file. Timeline 1 has
    /// no ancestors, and needs no file. This needs no key.
    pub fn timeline_history(
        &self,
        timeline: u32,
        cancel: &CancelToken,
    ) -> Result<Option<TimelineHistory>> {
        let contents = match timeline {
            1 => Some(Vec::new()),
            _ => self.read_history_file(timeline, cancel)?,
        };
        let object = self.describe(&self.wal_object(WalFile::History(timeline)));
        let history = contents.map(|text| TimelineHistory::parse(timeline, &text)).transpose();
        history.map_err(|cause| RepositoryError::damaged(object, cause))
    }

    /// Fails if the archive knows the timeline of a server's `history` by another.
    pub(crate) fn require_history(
        &self,
        history: &TimelineHistory,
        cancel: &CancelToken,
    ) -> Result<()> {
        match self.timeline_history(history.timeline(), cancel) {
            Ok(Some(archived)) if archived != *history => {
                Err(WalArchiveError::OtherTimeline(history.timeline()).into())
            }
            // A backup is worth having even if the archive cannot be read.
            _ => cancel.check(),
        }
    }

    /// The file as the server wrote it.
    pub(super) fn read_history_file(
        &self,
        timeline: u32,
        cancel: &CancelToken,
    ) -> Result<Option<Vec<u8>>> {
        let name = self.wal_object(WalFile::History(timeline));
        let Some(mut bytes) = object::read(self.storage(), &name, 2 * MAX_SMALL_FILE, cancel)?
        else {
            return Ok(None);
        };
        let last_line = bytes.split_off(bytes.len().saturating_sub(trailer(&[]).len()));
        if last_line != trailer(&bytes).as_bytes() {
            let reason = "it does not match its checksum";
            return Err(RepositoryError::damaged(self.describe(&name), reason));
        }
        Ok(Some(bytes))
    }
}
