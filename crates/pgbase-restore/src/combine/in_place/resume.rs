//! What is checked before an interrupted combine goes on. The full backup's manifest is gone by
//! then, so the one in the journal vouches for the blocks that are kept.

use std::collections::HashMap;
use std::sync::Mutex;

use pgbase_core::support::{as_path, lock};
use pgbase_core::{Error, Result, names};
use pgbase_format::manifest::{self, Checksum, ChecksumAlgorithm, FileEntry};

use super::journal::Journal;
use super::site::Site;
use crate::combine::CombineError;
use crate::combine::chain::is_exempt;
use crate::combine::contents::Contents;
use crate::combine::input::{Summer, pieces};
use crate::combine::recipe::Recipe;
use crate::combine::run::Run;
use crate::index::ManifestIndex;

/// Writes nothing. Says whether it changed the manifest in `journal`, as it does where that has
/// the checksum of a visibility map that is yet to be mended.
pub(super) fn check(run: &Run<'_>, site: &Site, journal: &mut Journal) -> Result<bool> {
    let (combine, name) = (run.combine, site.root.join(names::CONTROL_FILE));
    let listed = (!journal.manifest.is_empty())
        .then(|| ManifestIndex::read(&journal.manifest[..], &name, combine.context.cancel_token()))
        .transpose()?;
    let renewed = Mutex::new(HashMap::new());
    run.for_each_file(|mut recipe, buffer| {
        // A header that was damaged meanwhile could destroy blocks that only the full backup has.
        super::check_incoming(&recipe, site)?;
        super::forecast(&recipe, run, site);
        let entry = listed.as_ref().and_then(|it| it.find(&recipe.path));
        let Some(expected) = entry.map(|it| it.checksum()) else { return Ok(()) };
        let is_wanted = !combine.skip_check || !recipe.mended.is_empty();
        if !is_wanted || is_exempt(&recipe.path) || expected.algorithm() == ChecksumAlgorithm::None
        {
            return Ok(());
        }
        let actual = sum(&recipe, expected.algorithm(), buffer)?;
        if actual == expected {
            return Ok(());
        }
        if !recipe.mended.is_empty() {
            recipe.mended.clear();
            if sum(&recipe, expected.algorithm(), buffer)? == expected {
                lock(&renewed).insert(recipe.path, actual);
                return Ok(());
            }
        }
        if combine.skip_check {
            return Ok(());
        }
        let path = site.root.join(as_path(&recipe.path));
        Err(CombineError::Checksum { path, expected: expected.into(), actual: actual.into() }
            .into())
    })?;

    let renewed = lock(&renewed);
    let Some(listed) = listed.filter(|_| !renewed.is_empty()) else { return Ok(false) };
    let force_encode = combine.manifest.as_ref().is_some_and(|it| it.force_encode());
    journal.manifest = rewrite(&listed, &renewed, force_encode)
        .map_err(|cause| Error::io("write the manifest", cause))?;
    Ok(true)
}

fn sum(recipe: &Recipe, algorithm: ChecksumAlgorithm, buffer: &mut [u8]) -> Result<Checksum> {
    let mut summer = Summer::new(algorithm);
    for piece in pieces(0..recipe.size, buffer.len()) {
        let buffer = &mut buffer[..(piece.end - piece.start) as usize];
        recipe.peek(piece.start, buffer)?;
        summer.update(buffer);
    }
    summer.finish()
}

fn rewrite(
    listed: &ManifestIndex,
    renewed: &HashMap<Vec<u8>, Checksum>,
    force_encode: bool,
) -> std::io::Result<Vec<u8>> {
    let writer = manifest::Writer::new(Vec::new(), listed.system_identifier());
    let mut writer = writer.force_encode(force_encode);
    for file in listed.files().iter() {
        let checksum = renewed.get(file.path()).copied().unwrap_or_else(|| file.checksum());
        writer.add(&FileEntry::new(file.path(), file.size(), file.mtime(), checksum))?;
    }
    writer.finish(listed.wal_ranges())
}
