//! The sizes and checksums of the files that passed one point of the chain.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use astreamer::{Hasher, Member, MemberKind, MemberSink, Result, read_range};
use pgbase_format::WalSegmentSize;
use pgbase_format::manifest::{Checksum, ChecksumAlgorithm, FileEntry, FileList};

use super::wal::segment_in;
use crate::{Archive, CheckError, checksum, lock, names};

pub(crate) struct Ledger {
    algorithm: ChecksumAlgorithm,
    files: FileList,
    in_manifest: Vec<bool>,
}

/// Enough for some thirty million files.
const MAX_MEMORY: usize = if cfg!(test) { 1 << 20 } else { 2 << 30 };

fn path_buf(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path).into()
}

impl Ledger {
    pub fn new(algorithm: ChecksumAlgorithm) -> Self {
        Self { algorithm, files: FileList::new(), in_manifest: Vec::new() }
    }

    pub fn algorithm(&self) -> ChecksumAlgorithm {
        self.algorithm
    }

    pub fn add(&mut self, prefix: &str, member: &Member, checksum: &Checksum) -> Result<()> {
        if self.files.memory() > MAX_MEMORY {
            return Err(CheckError::ManifestTooLarge { limit: MAX_MEMORY }.into());
        }
        let path = match prefix {
            "" => Cow::Borrowed(member.path()),
            _ => Cow::Owned([prefix.as_bytes(), member.path()].concat()),
        };
        self.files.push(&path, member.size(), member.mtime(), checksum);
        self.in_manifest.push(false);
        Ok(())
    }

    /// Orders the files by path, which all the methods below rely on.
    pub fn sort(&mut self) -> Result<(), CheckError> {
        self.files.sort().map_err(|path| CheckError::Duplicate { path: path_buf(path) })
    }

    /// Compares one entry of a manifest with what passed.
    pub fn tick_off(&mut self, entry: &FileEntry) -> Result<(), CheckError> {
        let path = || path_buf(entry.path());
        let Some(file) = self.files.find(entry.path()) else {
            return if is_wal(entry.path()) {
                Ok(())
            } else {
                Err(CheckError::Missing { path: path() })
            };
        };
        if std::mem::replace(&mut self.in_manifest[file.position()], true) {
            return Err(CheckError::Duplicate { path: path() });
        }
        if file.size() != entry.size() {
            return Err(CheckError::Size {
                path: path(),
                expected: entry.size(),
                actual: file.size(),
            });
        }
        let (expected, actual) = (entry.checksum(), file.checksum());
        if expected == actual || (expected == Checksum::NONE && is_wal(entry.path())) {
            return Ok(());
        }
        Err(CheckError::Checksum { path: path(), expected: expected.into(), actual: actual.into() })
    }

    /// Fails if a file passed that was not ticked off.
    pub fn require_all_ticked_off(&self) -> Result<(), CheckError> {
        let unlisted = self.files.iter().filter(|file| !self.in_manifest[file.position()]);
        match unlisted.map(|file| file.path()).find(|path| !is_wal(path)) {
            Some(path) => Err(CheckError::Extra { path: path_buf(path) }),
            None => Ok(()),
        }
    }

    pub fn same_files_as(&self, other: &Self) -> bool {
        self.algorithm == other.algorithm && self.contents().eq(other.contents())
    }

    fn contents(&self) -> impl Iterator<Item = (&[u8], u64, Checksum)> {
        self.files.iter().map(|file| (file.path(), file.size(), file.checksum()))
    }

    pub fn entries(&self) -> impl Iterator<Item = FileEntry> {
        self.files.iter().map(|file| file.to_entry())
    }
}

/// Manifests differ in which files of `pg_wal` they list, and the stock verifier skips them all.
fn is_wal(path: &[u8]) -> bool {
    names::below(names::WAL_DIRECTORY, path).is_some()
}

/// The end of a side branch, which enters each file of one archive in a ledger.
pub(crate) struct Recorder {
    ledger: Arc<Mutex<Ledger>>,
    archive: Archive,
    prefix: String,
    segment_size: WalSegmentSize,
    algorithm: Option<astreamer::DigestAlgorithm>,
    file: Option<Member>,
    hasher: Option<Hasher>,
}

impl Recorder {
    pub fn new(
        ledger: &Arc<Mutex<Ledger>>,
        archive: Archive,
        segment_size: WalSegmentSize,
    ) -> Self {
        let algorithm = checksum::digest_algorithm(lock(ledger).algorithm);
        let (ledger, prefix) = (Arc::clone(ledger), archive.path_prefix());
        Self { ledger, archive, prefix, segment_size, algorithm, file: None, hasher: None }
    }
}

impl MemberSink for Recorder {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let is_segment = segment_in(self.archive, member, self.segment_size).is_some();
        if member.kind() == MemberKind::File && !is_segment {
            self.file = Some(member.clone());
            self.hasher = self.algorithm.map(Hasher::new);
        }
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(hasher) = &mut self.hasher {
            hasher.update(bytes);
        }
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        if self.hasher.is_some() {
            read_range(file, range, |bytes| self.data(bytes))
        } else {
            Ok(())
        }
    }

    fn end(&mut self) -> Result<()> {
        if let Some(member) = self.file.take() {
            let checksum = match self.hasher.take() {
                Some(hasher) => checksum::from_digest(&hasher.finish())?,
                None => Checksum::NONE,
            };
            lock(&self.ledger).add(&self.prefix, &member, &checksum)?;
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_files_are_refused() {
        let (mut ledger, file) = (Ledger::new(ChecksumAlgorithm::None), Member::file("a", 0));
        let error = (0..MAX_MEMORY).try_for_each(|_| ledger.add("", &file, &Checksum::NONE));
        let error = error.unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(CheckError::ManifestTooLarge { .. })));
        assert!(ledger.files.len() > MAX_MEMORY / 64);
    }
}
