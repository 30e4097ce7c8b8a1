//! Compares the stream with what the directory already has of a segment.

use std::path::Path;

use pgbase_core::Result;
use pgbase_format::WalSegment;

use super::claim::WalDirectory;
use super::stored::StoredFile;
use crate::WalDirectoryError;

/// The files that a segment had before the stream reached it.
///
/// A segment is always streamed from its start, but these may be the only copy of commits that were
/// acknowledged. So they stay in place until the stream has repeated all their sound records, and
/// a stream that differs from one of those is refused.
pub(super) struct ExistingFiles {
    /// The first is durable, and its bytes in memory are overwritten with the stream's.
    files: Vec<StoredFile>,
    received: usize,
    differs: bool,
}

impl ExistingFiles {
    pub fn find(directory: &mut WalDirectory, segment: WalSegment) -> Result<Self> {
        let files = StoredFile::all(directory, segment)?;
        match files.first() {
            Some(best) if best.name.is_whole => directory.adopt(&best.path)?,
            Some(best) if best.extent() > 0 => directory.rewrite(&best.path)?,
            _ => {}
        }
        Ok(Self { files, received: 0, differs: false })
    }

    /// Takes the stream's `next` bytes if the files are still to stay after them, and says whether
    /// it did. Fails if those bytes would change a sound record.
    pub fn absorb(&mut self, next: &[u8]) -> Result<bool> {
        let (start, end) = (self.received, self.received + next.len());
        for file in &self.files {
            if let Some(lsn) = file.first_conflict(start, next) {
                return Err(WalDirectoryError::Diverged { path: file.path.clone(), lsn }.into());
            }
        }
        let sound_end = self.files.iter().map(|file| file.sound_end).max().unwrap_or(0);
        let Some(best) = self.files.first_mut() else { return Ok(false) };
        let extent = best.extent();
        let shared = start.min(extent)..end.min(extent);
        self.differs |= best.bytes[shared.clone()] != next[..shared.len()];
        let is_ahead = !self.differs && (end < extent || best.is_complete);
        if !is_ahead && end >= sound_end {
            return Ok(false);
        }
        self.differs |= end > extent;
        if best.bytes.len() < end {
            best.bytes.resize(end, 0);
        }
        best.bytes[start..end].copy_from_slice(next);
        self.received = end;
        Ok(true)
    }

    /// The stream's bytes that were absorbed.
    pub fn received(&self) -> &[u8] {
        self.files.first().map_or(&[], |best| &best.bytes[..self.received])
    }

    /// The file that is relied on, if the stream has differed from it outside its sound records.
    pub fn torn_file(&self) -> Option<&Path> {
        self.files.first().filter(|_| self.differs).map(|best| &*best.path)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| &*file.path)
    }

    /// Removes what lies beside a complete file, once the stream has repeated all of that.
    pub fn remove_incomplete(self, directory: &mut WalDirectory) -> Result<()> {
        directory.sync_names()?;
        let mut incomplete = self.files.iter().filter(|file| !file.is_complete);
        incomplete.try_for_each(|file| directory.remove(&file.path))
    }
}
