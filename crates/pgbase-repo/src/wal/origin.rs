//! `wal/archive.json`, which says whose WAL the archive holds and how its names are to be read.

use pgbase_core::{CancelToken, ErrorKind, Result};
use pgbase_format::WalSegmentSize;
use serde::{Deserialize, Serialize};

use super::{WAL, WalArchiveError, WalFile};
use crate::cluster::require_cluster;
use crate::{Repository, RepositoryError, document};

const ORIGIN: &str = "wal/archive.json";

/// What all segments of an archive have in common. It is stored before the first of them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Origin {
    #[serde(with = "document::text")]
    pub system_identifier: u64,
    #[serde(with = "crate::record::segment_size")]
    pub segment_size: WalSegmentSize,
}

impl Origin {
    /// Fails unless WAL from `actual` belongs in this archive.
    pub fn require(self, actual: Self) -> Result<()> {
        require_cluster(Some(self.system_identifier), actual.system_identifier)?;
        let (expected, actual) = (self.segment_size.bytes(), actual.segment_size.bytes());
        if expected != actual {
            return Err(WalArchiveError::OtherSegmentSize { expected, actual }.into());
        }
        Ok(())
    }
}

impl Repository {
    pub(super) fn stored_wal_origin(&self, cancel: &CancelToken) -> Result<Option<Origin>> {
        document::read(self.storage(), ORIGIN, cancel)
    }

    /// The origin, or `None` if there is surely no segment.
    pub(super) fn wal_origin(&self, cancel: &CancelToken) -> Result<Option<Origin>> {
        if let Some(origin) = self.stored_wal_origin(cancel)? {
            return Ok(Some(origin));
        }
        for entry in self.storage().list(WAL, cancel)? {
            let object = entry?.name;
            let file = self.wal_file(&object, WalSegmentSize::new(1 << 20).unwrap_or_default());
            if file.as_ref().and_then(WalFile::wal).is_some() {
                // The first segment may have come since the first look.
                let reason =
                    "it is missing, although there is WAL; archiving a segment restores it";
                let lost = || RepositoryError::damaged(self.describe(ORIGIN), reason);
                return self.stored_wal_origin(cancel)?.ok_or_else(lost).map(Some);
            }
        }
        Ok(None)
    }

    /// Binds the archive to `actual` if no origin was `found`, and fails if it has another.
    pub(super) fn bind_wal_origin(
        &self,
        found: Option<Origin>,
        actual: Origin,
        cancel: &CancelToken,
    ) -> Result<()> {
        if let Some(origin) = found {
            return origin.require(actual);
        }
        self.bind_cluster(actual.system_identifier, cancel)?;
        match document::write(self.storage(), ORIGIN, &actual, cancel) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.stored_wal_origin(cancel)?.ok_or(error)?.require(actual)
            }
            outcome => outcome,
        }
    }
}
