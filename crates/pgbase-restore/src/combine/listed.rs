//! What a backup's manifest says of a file, whether that manifest is in memory or in a spool.

use pgbase_core::check::{FileCheck, Mismatch};
use pgbase_core::{Error, Result};
use pgbase_format::manifest::{Checksum, Facts, FileList, ListedFile, PathList};

use crate::table::{SpooledTable, TableSpool};

/// How many files are encoded for the spool at a time.
const PART: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Listed {
    pub size: u64,
    pub mtime: i64,
    pub checksum: Checksum,
}

impl From<ListedFile<'_>> for Listed {
    fn from(file: ListedFile<'_>) -> Self {
        Self { size: file.size(), mtime: file.mtime(), checksum: file.checksum() }
    }
}

/// Starts on a file of `size` bytes, and fails if it is `listed` with another size.
pub(super) fn start_check(listed: Option<Listed>, size: u64) -> Result<FileCheck, Mismatch> {
    let Some(listed) = listed else { return Ok(FileCheck::default()) };
    Mismatch::compare_sizes(listed.size, size)?;
    Ok(FileCheck::expecting(listed.checksum))
}

/// The files of a manifest, in a spool.
pub(super) struct SpooledManifest(SpooledTable);

impl SpooledManifest {
    /// `None` if `files` are to stay in memory.
    pub fn new(files: &FileList, spool: &TableSpool) -> Option<Self> {
        if !spool.wants(files.memory()) {
            return None;
        }
        let mut rest = files.iter();
        let next_part = || Some(encode(rest.by_ref().take(PART))).filter(|part| !part.is_empty());
        spool.keep(std::iter::from_fn(next_part)).map(Self)
    }

    pub fn find(&self, path: &[u8]) -> Result<Option<Listed>> {
        self.0.find(path, decode)?.transpose()
    }

    pub fn load(&self) -> Result<FileList> {
        let (mut files, mut outcome) = (FileList::new(), Ok(()));
        self.0.for_each(|path, facts| match decode(facts) {
            Ok(Listed { size, mtime, checksum }) => files.push(path, size, mtime, &checksum),
            Err(error) => outcome = Err(error),
        })?;
        outcome.map(|()| files)
    }
}

fn encode<'a>(files: impl Iterator<Item = ListedFile<'a>>) -> PathList {
    let mut list = PathList::new();
    for file in files {
        let checksum = file.checksum();
        let name = checksum.algorithm().name().as_bytes();
        let numbers = [file.size(), file.mtime().cast_unsigned(), name.len() as u64];
        list.push(&file.path(), &numbers, &[name, checksum.as_bytes()].concat());
    }
    list
}

fn decode(facts: Facts<'_>) -> Result<Listed> {
    let ([size, mtime, name_length], bytes) = facts.split();
    let checksum = bytes.split_at_checked(name_length as usize).and_then(|(name, bytes)| {
        Checksum::new(str::from_utf8(name).ok()?.parse().ok()?, bytes).ok()
    });
    let changed = || Error::other("a temporary file does not hold the manifest that was written");
    Ok(Listed { size, mtime: mtime.cast_signed(), checksum: checksum.ok_or_else(changed)? })
}
