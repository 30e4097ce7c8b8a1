//! Checks the WAL that an archive held, once it is on disk and the manifest has said what is needed.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use astreamer::{CancelToken, Error, ErrorKind, Member, Result, read_range};
use pgbase_format::manifest::Summary;
use pgbase_format::{WalCheck, WalSegment, WalSegmentSize};

use crate::names::as_path;
use crate::{Archive, CheckError, names};

const NAME_LENGTH: usize = 24;

/// The segments of one archive.
pub(super) struct Segments {
    part: Archive,
    /// The size of each, by its path in the archive, and so in the order of replay.
    sizes: BTreeMap<Vec<u8>, u64>,
}

impl Segments {
    pub fn new(part: Archive) -> Self {
        Self { part, sizes: BTreeMap::new() }
    }

    fn name_in<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        let name = match self.part {
            Archive::Base => names::below(names::WAL_DIRECTORY, path)?,
            Archive::Wal => path,
            Archive::Tablespace(_) => return None,
        };
        (name.len() == NAME_LENGTH && name.iter().all(u8::is_ascii_hexdigit)).then_some(name)
    }

    /// Notes the file `member`, if it is a segment.
    pub fn take(&mut self, member: &Member) -> bool {
        let is_segment = self.name_in(member.path()).is_some();
        if is_segment {
            self.sizes.insert(member.path().into(), member.size());
        }
        is_segment
    }

    /// An archive without segments passes, since the WAL may be in another or in none.
    pub fn check(&self, manifest: &Summary, root: &Path, cancel: &CancelToken) -> Result<()> {
        let Some(largest) = self.sizes.values().max() else { return Ok(()) };
        let size =
            WalSegmentSize::new(*largest).map_err(|cause| Error::new(ErrorKind::Corrupt, cause))?;
        let ranges = manifest.wal_ranges();
        let first = ranges.iter().min_by_key(|range| range.start);
        let end = ranges.iter().map(|range| range.end).max();
        let Some((first, end)) = first.zip(end) else { return Ok(()) };
        let mut check = WalCheck::new(size, manifest.system_identifier()).with_backup(
            first.timeline,
            first.start,
            Some(end),
        );
        // A server refuses a segment of another length, so such a file counts as missing.
        for (path, _) in self.sizes.iter().filter(|(_, length)| **length == size.bytes()) {
            cancel.check()?;
            let segment = self.name_in(path).and_then(|name| WalSegment::parse(name, size));
            let Some(segment) = segment else { continue };
            let path = root.join(as_path(path));
            let file = File::open(&path).map_err(|cause| Error::file("open", path, cause))?;
            check.begin_segment(segment);
            read_range(&file, 0..size.bytes(), |bytes| {
                check.feed(bytes);
                Ok(())
            })?;
        }
        ranges.iter().try_for_each(|range| check.verdict(range)).map_err(CheckError::Wal)?;
        check.hazard(end).map_or(Ok(()), |hazard| Err(CheckError::Hazard(hazard).into()))
    }
}
