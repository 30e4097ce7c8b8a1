//! `wal/index/TIMELINE/LOG`: an empty object for each directory of segments.
//!
//! A storage lists only whole trees. With these, the WAL around a position is found in a few short
//! listings, however large the archive is. Each is stored before its directory's first segment.

use std::collections::BTreeSet;

use pgbase_core::{CancelToken, Result};
use pgbase_format::WalSegmentSize;

use super::WalFile;
use super::file::{Directory, parse_hex};
use crate::Repository;

const INDEX: &str = "wal/index/";

impl Directory {
    pub fn index_entry(self) -> String {
        format!("{INDEX}{:08X}/{:08X}", self.timeline, self.log)
    }

    pub fn of_index_entry(object: &str) -> Option<Self> {
        let (timeline, log) = object.strip_prefix(INDEX)?.split_once('/')?;
        Some(Self { timeline: parse_hex(timeline)?, log: parse_hex(log)? })
    }
}

impl Repository {
    pub(super) fn is_indexed(&self, directory: Directory, cancel: &CancelToken) -> Result<bool> {
        Ok(super::open(self.storage(), &directory.index_entry(), 0, cancel)?.is_some())
    }

    pub(super) fn add_to_index(&self, directory: Directory, cancel: &CancelToken) -> Result<()> {
        super::mark(self.storage(), &directory.index_entry(), cancel)
    }

    /// The directories of `timeline` that may hold WAL.
    pub(super) fn wal_directories(
        &self,
        timeline: u32,
        cancel: &CancelToken,
    ) -> Result<BTreeSet<Directory>> {
        let entries = self.storage().list(&format!("{INDEX}{timeline:08X}/"), cancel)?;
        entries
            .filter_map(|it| it.map(|it| Directory::of_index_entry(&it.name)).transpose())
            .collect()
    }

    /// The files in `directory` that hold WAL.
    pub(super) fn wal_in(
        &self,
        directory: Directory,
        size: WalSegmentSize,
        cancel: &CancelToken,
    ) -> Result<Vec<WalFile>> {
        let mut files = Vec::new();
        for entry in self.storage().list(&directory.prefix(), cancel)? {
            files.extend(self.wal_file(&entry?.name, size).filter(|file| file.wal().is_some()));
        }
        Ok(files)
    }
}
