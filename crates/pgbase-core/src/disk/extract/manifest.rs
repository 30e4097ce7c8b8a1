//! The manifest that an extraction goes by.

use std::io::{self, Read};

use astreamer::{CancelToken, Result};
use pgbase_format::manifest::{self, ChecksumAlgorithm, FileEntry, Summary};

use crate::driver::spool::{self, Spool, SpoolWriter};
use crate::{CheckError, names};

/// A manifest that matched its own checksum.
pub(super) struct Manifest {
    spool: Spool,
    pub summary: Summary,
    pub algorithm: ChecksumAlgorithm,
    /// The entries of the files that `pg_basebackup -R` changes without saying so here.
    pub standby_files: Vec<FileEntry>,
}

pub(super) fn is_standby_file(path: &[u8]) -> bool {
    [names::AUTO_CONFIGURATION, names::STANDBY_SIGNAL].iter().any(|name| name.as_bytes() == path)
}

impl Manifest {
    pub fn read(mut reader: impl Read, cancel: &CancelToken) -> Result<Self> {
        let mut spool = SpoolWriter::new();
        while io::copy(&mut reader.by_ref().take(1 << 20), &mut spool).map_err(spool::failed)? > 0 {
            cancel.check()?;
        }
        Ok(Self::parse(spool.finish()?)?)
    }

    pub fn parse(spool: Spool) -> Result<Self, CheckError> {
        let (mut algorithm, mut standby_files) = (ChecksumAlgorithm::None, Vec::new());
        let summary = manifest::read(spool.reader(), |entry| {
            // WAL may be listed without a checksum.
            if algorithm == ChecksumAlgorithm::None {
                algorithm = entry.checksum().algorithm();
            }
            if is_standby_file(entry.path()) && standby_files.len() < 2 {
                standby_files.push(entry.clone());
            }
            Ok::<(), CheckError>(())
        })?;
        Ok(Self { spool, summary, algorithm, standby_files })
    }

    pub fn as_it_came(&self) -> &Spool {
        &self.spool
    }

    /// The manifest of an output that has links in place of a `tablespace_map`.
    pub fn without_map(&self) -> Result<Spool> {
        let mut writer =
            manifest::Writer::new(SpoolWriter::new(), self.summary.system_identifier());
        self.spool.copy_without_map(&mut writer)?;
        writer.finish(self.summary.wal_ranges()).map_err(spool::failed)?.finish()
    }
}
