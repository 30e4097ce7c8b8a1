//! The choices that a backup of a cluster's files offers.

use std::ops::RangeInclusive;

use pgbase_client::{Checkpoint, DEFAULT_LABEL, WalMethod, check_label};
use pgbase_core::{Result, SourceRequest, workers};

use crate::LocalError;

const READ_SIZES: RangeInclusive<usize> = 8 << 10..=16 << 20;
const MOST_DEFAULT_JOBS: usize = 8;

#[derive(Debug)]
pub(crate) struct Options {
    pub label: Vec<u8>,
    pub checkpoint: Checkpoint,
    pub wal: WalMethod,
    pub max_bytes_per_second: Option<u64>,
    pub estimate_size: bool,
    pub verify_page_checksums: bool,
    pub jobs: Option<usize>,
    pub read_size: usize,
    pub clone_files: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            label: DEFAULT_LABEL.into(),
            checkpoint: Checkpoint::default(),
            wal: WalMethod::default(),
            max_bytes_per_second: None,
            estimate_size: true,
            verify_page_checksums: true,
            jobs: None,
            read_size: 256 << 10,
            clone_files: false,
        }
    }
}

impl Options {
    pub fn jobs(&self) -> usize {
        match self.jobs {
            Some(jobs) => jobs,
            // Clones are never in the page cache, so their jobs wait for the disk more than they compute.
            None if self.clone_files => MOST_DEFAULT_JOBS,
            None => workers::default_jobs().get().min(MOST_DEFAULT_JOBS),
        }
    }

    pub fn validate(&self, request: &SourceRequest) -> Result<()> {
        check_label(&self.label)?;
        let refusals = [
            (self.max_bytes_per_second == Some(0), "the transfer rate cannot be zero"),
            (self.jobs() > workers::MAX_THREADS, "there can be at most 256 jobs"),
            (!READ_SIZES.contains(&self.read_size), "a read must be from 8 KiB to 16 MiB"),
            (
                self.clone_files && !request.can_clone(),
                "files can be cloned only into a plain backup in a directory, and not through \
                 stages or a target that does not forward `can_clone`",
            ),
        ];
        refusals.into_iter().find(|it| it.0).map_or(Ok(()), |it| Err(LocalError::refused(it.1)))
    }
}
