//! What a combine tells its caller, as it goes and at the end.

use std::path::Path;

use dio_writer::EngineChoice;
use pgbase_core::Receipt;

/// How many bytes there are, and how they get into the output.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CombinedBytes {
    pub(super) cloned: u64,
    pub(super) linked: u64,
    pub(super) copied: u64,
    pub(super) kept: u64,
}

impl CombinedBytes {
    pub(super) fn with_cloned(total: u64, cloned: u64) -> Self {
        Self { cloned, copied: total - cloned, ..Self::default() }
    }

    pub(super) fn with_kept(total: u64, kept: u64) -> Self {
        Self { kept, copied: total - kept, ..Self::default() }
    }

    /// The sum of the four kinds.
    pub fn total(&self) -> u64 {
        self.cloned + self.linked + self.kept + self.copied
    }

    /// Shared with an input until either one is written to.
    pub fn cloned(&self) -> u64 {
        self.cloned
    }

    /// In hard links to an input's files.
    pub fn linked(&self) -> u64 {
        self.linked
    }

    /// Left as they are by a combine in place.
    pub fn kept(&self) -> u64 {
        self.kept
    }

    /// All the rest: written, left as holes, or given to `copy_file_range`.
    pub fn copied(&self) -> u64 {
        self.copied
    }
}

/// One file of the output, for [`Combine::on_file`](crate::Combine::on_file).
#[derive(Debug, Clone, Copy)]
pub struct CombinedFile<'a> {
    pub(super) path: &'a Path,
    pub(super) bytes: CombinedBytes,
    pub(super) sources: usize,
}

impl CombinedFile<'_> {
    /// Its path, relative to the output.
    pub fn path(&self) -> &Path {
        self.path
    }

    /// Its size, by method.
    pub fn bytes(&self) -> CombinedBytes {
        self.bytes
    }

    /// How many backups supply a part of it.
    pub fn sources(&self) -> usize {
        self.sources
    }
}

/// The result of a combine, or for a dry run what it would be.
#[derive(Debug, Clone)]
pub struct CombineReport {
    pub(super) bytes: CombinedBytes,
    pub(super) files: u64,
    pub(super) receipt: Receipt,
}

impl CombineReport {
    /// The size of the output's files, WAL included, without the manifest.
    pub fn bytes(&self) -> CombinedBytes {
        self.bytes
    }

    /// How many those files are.
    pub fn files(&self) -> u64 {
        self.files
    }

    /// Whether the output is on stable storage.
    pub fn is_durable(&self) -> bool {
        self.receipt.is_durable()
    }

    /// The write engine for each file system, with the reason for it.
    pub fn engines(&self) -> &[EngineChoice] {
        self.receipt.engines()
    }
}
