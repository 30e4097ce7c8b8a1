//! The two outcomes of a check.

use std::fmt;

use astreamer::ErrorKind;
use pgbase_core::Error;

use super::Problem;
use crate::BackupFormat;

/// What was checked of a backup that passed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct VerifyReport {
    pub(super) format: BackupFormat,
    pub(super) files: u64,
    pub(super) bytes: u64,
    pub(super) checksummed_files: u64,
    pub(super) checksummed_bytes: u64,
    pub(super) wal_checked: bool,
}

impl VerifyReport {
    /// The format that the backup was read in.
    pub fn format(&self) -> BackupFormat {
        self.format
    }

    /// How many files were compared with the manifest.
    pub fn files(&self) -> u64 {
        self.files
    }

    /// Their total size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many of those files were compared by checksum. The others were compared only by size,
    /// because checksums were skipped or the manifest has none.
    pub fn checksummed_files(&self) -> u64 {
        self.checksummed_files
    }

    /// The bytes of those files.
    pub fn checksummed_bytes(&self) -> u64 {
        self.checksummed_bytes
    }

    /// Whether the WAL that a restore must replay was checked.
    pub fn wal_checked(&self) -> bool {
        self.wal_checked
    }
}

/// A backup has problems. Get it with [`Error::downcast_ref`].
#[derive(Debug, Clone)]
pub struct VerifyError {
    /// Never empty.
    pub(super) problems: Vec<Problem>,
    pub(super) count: u64,
}

impl VerifyError {
    /// The most problems that are kept. [`Verify::on_problem`](super::Verify::on_problem) gets all.
    pub const MAX_PROBLEMS: usize = 10_000;

    /// The problems, at least one, ordered by path and with the WAL's first.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// How many problems were found, whether kept or not.
    pub fn count(&self) -> u64 {
        self.count
    }
}

impl fmt::Display for VerifyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            1 => write!(f, "the backup has a problem: {}", self.problems[0]),
            count => write!(f, "the backup has {count} problems, such as: {}", self.problems[0]),
        }
    }
}

impl std::error::Error for VerifyError {}

impl From<VerifyError> for Error {
    fn from(error: VerifyError) -> Self {
        Self::new(ErrorKind::Corrupt, error)
    }
}
