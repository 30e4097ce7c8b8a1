//! Checks the WAL that an archive held, once it is on disk and the manifest has said what is needed.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use astreamer::{CancelToken, Error, ErrorKind, Member, Result};
use pgbase_format::WalSegmentSize;
use pgbase_format::manifest::Summary;

use crate::Archive;
use crate::check::RecoveryCheck;
use crate::names::as_path;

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

    /// Notes the file `member`, if it is a segment.
    pub fn take(&mut self, member: &Member) -> bool {
        let is_segment = self.part.segment_name(member.path()).is_some();
        if is_segment {
            self.sizes.insert(member.path().into(), member.size());
        }
        is_segment
    }

    /// An archive without segments passes, since the WAL may be in another or in none. An archive of
    /// WAL alone has no control file to give the `size`, so its largest segment does.
    pub fn check(
        &self,
        manifest: &Summary,
        size: Option<WalSegmentSize>,
        root: &Path,
        cancel: &CancelToken,
    ) -> Result<()> {
        let Some(largest) = self.sizes.values().max() else { return Ok(()) };
        let size = size.map_or_else(|| WalSegmentSize::new(*largest), Ok);
        let size = size.map_err(|cause| Error::new(ErrorKind::Corrupt, cause))?;
        let mut check =
            RecoveryCheck::new(size, manifest.system_identifier(), manifest.wal_ranges());
        for (path, length) in &self.sizes {
            let Some(name) = self.part.segment_name(path) else { continue };
            let path = root.join(as_path(path));
            let file = File::open(&path).map_err(|cause| Error::file("open", path, cause))?;
            check.read(name, &file, 0..*length, cancel)?;
        }
        Ok(check.require_sound()?)
    }
}
