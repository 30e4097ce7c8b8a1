//! The sizes and checksums of the files that passed one point of the chain.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use astreamer::{Hasher, Kind, Member, MemberSink, Result, read_range};
use pgbase_format::WalSegmentSize;
use pgbase_format::manifest::{Checksum, ChecksumAlgorithm, FileEntry};

use super::wal::segment_in;
use crate::{Archive, CheckError, digest, lock, names};

/// Paths and checksums share one arena, so that a file costs about 60 bytes.
pub(super) struct Ledger {
    algorithm: ChecksumAlgorithm,
    arena: Vec<u8>,
    files: Vec<Line>,
}

struct Line {
    /// Where in the arena the path starts. The checksum follows it.
    offset: usize,
    path_length: u32,
    checksum_length: u8,
    in_manifest: bool,
    size: u64,
    mtime: i64,
}

impl Line {
    fn path<'a>(&self, arena: &'a [u8]) -> &'a [u8] {
        &arena[self.offset..][..self.path_length as usize]
    }

    fn checksum<'a>(&self, arena: &'a [u8]) -> &'a [u8] {
        &arena[self.offset + self.path_length as usize..][..self.checksum_length.into()]
    }
}

fn path_buf(path: &[u8]) -> PathBuf {
    OsStr::from_bytes(path).into()
}

impl Ledger {
    pub fn new(algorithm: ChecksumAlgorithm) -> Self {
        Self { algorithm, arena: Vec::new(), files: Vec::new() }
    }

    fn add(&mut self, prefix: &str, member: &Member, checksum: &Checksum) {
        let offset = self.arena.len();
        self.arena.extend_from_slice(prefix.as_bytes());
        self.arena.extend_from_slice(member.path());
        let path_length = (self.arena.len() - offset) as u32;
        self.arena.extend_from_slice(checksum.as_bytes());
        let checksum_length = checksum.as_bytes().len() as u8;
        let (size, mtime) = (member.size(), member.mtime());
        self.files.push(Line {
            offset,
            path_length,
            checksum_length,
            in_manifest: false,
            size,
            mtime,
        });
    }

    /// Orders the files by path, which all the methods below rely on.
    pub fn sort(&mut self) -> Result<(), CheckError> {
        let arena = &self.arena;
        self.files.sort_unstable_by(|a, b| a.path(arena).cmp(b.path(arena)));
        match self.files.windows(2).find(|pair| pair[0].path(arena) == pair[1].path(arena)) {
            Some(pair) => Err(CheckError::Duplicate { path: path_buf(pair[0].path(arena)) }),
            None => Ok(()),
        }
    }

    /// Compares one entry of a manifest with what passed.
    pub fn tick_off(&mut self, entry: &FileEntry) -> Result<(), CheckError> {
        let path = || path_buf(entry.path());
        let found = self.files.binary_search_by(|line| line.path(&self.arena).cmp(entry.path()));
        let Ok(index) = found else {
            return if is_wal(entry.path()) {
                Ok(())
            } else {
                Err(CheckError::Missing { path: path() })
            };
        };
        if std::mem::replace(&mut self.files[index].in_manifest, true) {
            return Err(CheckError::Duplicate { path: path() });
        }
        let line = &self.files[index];
        if line.size != entry.size() {
            return Err(CheckError::Size {
                path: path(),
                expected: entry.size(),
                actual: line.size,
            });
        }
        let (expected, actual) = (entry.checksum(), self.checksum_of(line)?);
        if expected == actual || (expected == Checksum::NONE && is_wal(entry.path())) {
            return Ok(());
        }
        Err(CheckError::Checksum { path: path(), expected: expected.into(), actual: actual.into() })
    }

    /// Fails if a file passed that was not ticked off.
    pub fn require_all_ticked_off(&self) -> Result<(), CheckError> {
        let unlisted = self.files.iter().filter(|line| !line.in_manifest);
        match unlisted.map(|line| line.path(&self.arena)).find(|path| !is_wal(path)) {
            Some(path) => Err(CheckError::Extra { path: path_buf(path) }),
            None => Ok(()),
        }
    }

    pub fn same_files_as(&self, other: &Self) -> bool {
        self.algorithm == other.algorithm && self.contents().eq(other.contents())
    }

    fn contents(&self) -> impl Iterator<Item = (&[u8], u64, &[u8])> {
        self.files
            .iter()
            .map(|line| (line.path(&self.arena), line.size, line.checksum(&self.arena)))
    }

    pub fn entries(&self) -> impl Iterator<Item = Result<FileEntry, CheckError>> {
        self.files.iter().map(|line| {
            Ok(FileEntry::new(
                line.path(&self.arena),
                line.size,
                line.mtime,
                self.checksum_of(line)?,
            ))
        })
    }

    fn checksum_of(&self, line: &Line) -> Result<Checksum, CheckError> {
        Ok(Checksum::new(self.algorithm, line.checksum(&self.arena))?)
    }
}

/// Manifests differ in which files of `pg_wal` they list, and the stock verifier skips them all.
fn is_wal(path: &[u8]) -> bool {
    names::below(names::WAL_DIRECTORY, path).is_some()
}

/// The end of a side branch, which enters each file of one archive in a ledger.
pub(super) struct Recorder {
    ledger: Arc<Mutex<Ledger>>,
    archive: Archive,
    prefix: String,
    segment_size: WalSegmentSize,
    algorithm: Option<astreamer::Algorithm>,
    file: Option<Member>,
    hasher: Option<Hasher>,
}

impl Recorder {
    pub fn new(
        ledger: &Arc<Mutex<Ledger>>,
        archive: Archive,
        segment_size: WalSegmentSize,
    ) -> Self {
        let algorithm = digest::algorithm_for(lock(ledger).algorithm);
        let (ledger, prefix) = (Arc::clone(ledger), archive.path_prefix());
        Self { ledger, archive, prefix, segment_size, algorithm, file: None, hasher: None }
    }
}

impl MemberSink for Recorder {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let is_segment = segment_in(self.archive, member, self.segment_size).is_some();
        if member.kind() == Kind::File && !is_segment {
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
                Some(hasher) => digest::to_checksum(&hasher.finish())?,
                None => Checksum::NONE,
            };
            lock(&self.ledger).add(&self.prefix, &member, &checksum);
        }
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
