//! A record for unit tests to vary.

use jiff::Timestamp;
use pgbase_format::{Lsn, WalSegmentSize};

use crate::BackupRecord;

impl BackupRecord {
    /// A full backup on timeline 1.
    pub(crate) fn example(id: &str) -> Self {
        Self {
            id: id.parse().unwrap(),
            parent: None,
            label: String::new(),
            system_identifier: 7,
            major_version: 18,
            wal_segment_size: WalSegmentSize::default(),
            start_time: Timestamp::UNIX_EPOCH,
            end_time: Timestamp::UNIX_EPOCH,
            ordered_at: None,
            start_lsn: Lsn(0x10),
            start_timeline: 1,
            end_lsn: Lsn(0x20),
            end_timeline: 1,
            cluster_size: 0,
            objects: Vec::new(),
        }
    }
}
