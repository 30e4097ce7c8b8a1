//! Compares files with a manifest.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pgbase_format::manifest::{Checksum, ChecksumAlgorithm, FileList, ListedFile};

use crate::checksum::Checksummer;
use crate::names;

/// Whether tools change the file at `path` after a backup is taken, so that what a manifest says of
/// it may be stale. `pg_verifybackup` ignores the same files.
pub fn is_exempt(path: &[u8]) -> bool {
    let settings = [names::AUTO_CONFIGURATION, names::RECOVERY_SIGNAL, names::STANDBY_SIGNAL];
    settings.iter().any(|name| name.as_bytes() == path)
        || names::below(names::WAL_DIRECTORY, path).is_some()
}

/// How a file differs from what a manifest says. The caller knows which file it is.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum Mismatch {
    /// The manifest lists the file, and the backup lacks it.
    #[error("it is missing, but the manifest lists it")]
    Missing,
    /// The backup has the file, and the manifest does not list it.
    #[error("the manifest does not list it")]
    Extra,
    /// The backup or the manifest has the file twice.
    #[error("it occurs twice in the backup")]
    Duplicate,
    /// The file has another size.
    #[error("it has {actual} bytes, but the manifest says {expected}")]
    Size { expected: u64, actual: u64 },
    /// The file has other contents.
    #[error("its checksum is {actual}, but the manifest says {expected}")]
    Checksum { expected: Box<Checksum>, actual: Box<Checksum> },
}

impl Mismatch {
    /// Fails unless a file's size is the manifest's.
    pub fn compare_sizes(expected: u64, actual: u64) -> Result<(), Self> {
        if expected == actual { Ok(()) } else { Err(Self::Size { expected, actual }) }
    }

    /// Fails unless a file's checksum is the manifest's.
    pub fn compare_checksums(expected: Checksum, actual: Checksum) -> Result<(), Self> {
        if expected == actual {
            return Ok(());
        }
        Err(Self::Checksum { expected: expected.into(), actual: actual.into() })
    }
}

/// Which files of one [`FileList`] have been met. Threads may share it.
#[derive(Debug, Default)]
pub struct Checklist(Vec<AtomicBool>);

impl Checklist {
    /// One on which none of `files` is ticked.
    pub fn new(files: &FileList) -> Self {
        Self(files.iter().map(|_| AtomicBool::new(false)).collect())
    }

    /// Ticks a file, and fails if it was ticked before. Panics if it is of another, longer list.
    pub fn tick(&self, file: ListedFile<'_>) -> Result<(), Mismatch> {
        if self.0[file.position()].swap(true, Relaxed) { Err(Mismatch::Duplicate) } else { Ok(()) }
    }

    /// Those of the list's `files` that were never ticked.
    pub fn unticked<'a>(&self, files: &'a FileList) -> impl Iterator<Item = ListedFile<'a>> {
        files.iter().zip(&self.0).filter(|(_, ticked)| !ticked.load(Relaxed)).map(|(file, _)| file)
    }
}

/// Compares one file with its entry in a manifest, as its bytes pass in order. The default has no
/// entry, and accepts anything.
#[derive(Debug)]
pub struct FileCheck {
    expected: Checksum,
    checksummer: Checksummer,
}

impl FileCheck {
    /// Starts on a file of `size` bytes, and fails if it is `listed` with another size.
    pub fn new(listed: Option<ListedFile<'_>>, size: u64) -> Result<Self, Mismatch> {
        let Some(listed) = listed else { return Ok(Self::default()) };
        Mismatch::compare_sizes(listed.size(), size)?;
        Ok(Self::expecting(listed.checksum()))
    }

    /// Starts on contents that must have the checksum `expected`.
    pub fn expecting(expected: Checksum) -> Self {
        Self { expected, checksummer: Checksummer::new(expected.algorithm()) }
    }

    /// The checksum that the contents must have, which may be [`Checksum::NONE`].
    pub fn expected(&self) -> Checksum {
        self.expected
    }

    /// Whether the contents make any difference to the outcome.
    pub fn has_checksum(&self) -> bool {
        self.expected.algorithm() != ChecksumAlgorithm::None
    }

    /// Takes the next bytes of the file.
    pub fn update(&mut self, bytes: &[u8]) {
        self.checksummer.update(bytes);
    }

    /// Fails unless the bytes had the expected checksum.
    pub fn finish(self) -> Result<(), Mismatch> {
        Mismatch::compare_checksums(self.expected, self.checksummer.finish())
    }
}

impl Default for FileCheck {
    fn default() -> Self {
        Self::expecting(Checksum::NONE)
    }
}
