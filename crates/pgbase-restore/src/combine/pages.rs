//! What can still be checked of files for which no manifest has a checksum.

use pgbase_core::names::as_path;
use pgbase_core::{Context, Result};
use pgbase_format::manifest::ChecksumAlgorithm;
use pgbase_format::{Fork, Page, RelationFile};

use super::CombineError;
use super::chain::ChainBackup;
use super::contents::Contents;
use super::input::pieces;
use super::metadata::{ChainMetadata, Metadata};

/// Whether a bad page at `path` loses data. A server rebuilds such pages in the other forks.
pub(super) fn holds_data(path: &[u8]) -> bool {
    RelationFile::parse(path).is_some_and(|file| matches!(file.fork, Fork::Main | Fork::Init))
}

/// Whether all of `backups`, which have been read, have page checksums.
pub(super) fn have_checksums(chain_metadata: &ChainMetadata, backups: &[ChainBackup]) -> bool {
    let has_them = |metadata: Metadata| metadata.control.checksum_version() != 0;
    (0..backups.len()).all(|index| chain_metadata.metadata(backups, index).is_ok_and(has_them))
}

/// Checks the pages of the output's `file` at `path`, in a chain whose backups all have page
/// checksums. `metadata` is the newest backup's, whose WAL restores the pages that changed during it.
pub(super) fn check(
    path: &[u8],
    file: &impl Contents,
    metadata: &Metadata,
    buffer: &mut [u8],
) -> Result<()> {
    let Some(relation) = RelationFile::parse(path).filter(|_| holds_data(path)) else {
        return Ok(());
    };
    let block_size = metadata.control.block_size() as usize;
    let first = relation.segment.wrapping_mul(metadata.control.blocks_per_segment());
    let mut block = 0;
    for piece in pieces(0..file.size(), buffer.len()) {
        let buffer = &mut buffer[..(piece.end - piece.start) as usize];
        file.peek(piece.start, buffer)?;
        for page in buffer.chunks_exact(block_size).filter_map(Page::new) {
            if !page.is_sound(first.wrapping_add(block), metadata.label.start_lsn()) {
                return Err(CombineError::Page { path: as_path(path).into(), block }.into());
            }
            block += 1;
        }
    }
    Ok(())
}

/// Names the backups whose manifests cannot vouch for their contents.
pub(super) fn warn_of_missing_checksums(backups: &[ChainBackup], context: &Context) {
    for backup in backups {
        let mut files = backup.manifest.iter().flat_map(|manifest| manifest.files().iter());
        // A server lists the WAL that it fetched without checksums.
        let lacks_one = files.any(|file| {
            file.checksum().algorithm() == ChecksumAlgorithm::None
                && backup.listed(file.path()).is_some()
        });
        if lacks_one {
            context.warn(format_args!(
                "the manifest of {:?} has no checksums, so only sizes and any page checksums are \
                 checked",
                backup.root
            ));
        }
    }
}
