//! Brings one file of the full backup up to date.
//!
//! Doing so again, from any state that a kill or a power loss can leave, gives the same result: the
//! blocks that the file keeps are never touched, and all others are cut off or written anew.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use astreamer::{OpenWriter, StdWriter};
use fileclone::Copier;
use pgbase_core::support::as_path;
use pgbase_core::{Error, Result};

use super::site::Site;
use crate::combine::assemble::transfer_failed;
use crate::combine::input::{Input, pieces};
use crate::combine::recipe::{Layer, Recipe};
use crate::combine::report::CombinedBytes;
use crate::combine::tree::SCRATCH;
use crate::stored::open_regular;

/// The recipe's base, if that is the full backup's own file and can be changed where it is. A
/// mended page is made from the old one, and so could not be made again after a torn write.
pub(super) fn kept<'a>(recipe: &'a Recipe, site: &Site) -> Option<&'a Layer> {
    let base = recipe.base.as_ref().filter(|_| recipe.mended.is_empty());
    base.filter(|base| base.input.path == site.root.join(as_path(&recipe.path)))
}

/// The layers that have to be written.
pub(super) fn incoming<'a>(recipe: &'a Recipe, site: &Site) -> impl Iterator<Item = &'a Layer> {
    recipe.layers().skip(kept(recipe, site).is_some().into())
}

pub(super) fn bytes_of(recipe: &Recipe, site: &Site) -> CombinedBytes {
    CombinedBytes::with_kept(recipe.size, kept(recipe, site).map_or(0, Layer::bytes))
}

pub(super) struct Patcher<'a> {
    pub site: &'a Site,
    pub copier: Copier,
    /// After an earlier attempt, what a file reads as need not be what the disk will hold.
    pub trusts_contents: bool,
    /// How many temporary names have been given out.
    pub drafts: AtomicU64,
}

impl Patcher<'_> {
    /// Syncs nothing that a later attempt can write again.
    pub fn patch(&self, recipe: &Recipe, buffer: &mut [u8]) -> Result<CombinedBytes> {
        let path = self.site.root.join(as_path(&recipe.path));
        let new = path.with_file_name(format!("{SCRATCH}.{}", self.drafts.fetch_add(1, Relaxed)));
        let bytes = bytes_of(recipe, self.site);
        let Some(base) = kept(recipe, self.site) else {
            if let Some(original) = recipe.original().filter(|_| self.trusts_contents)
                && is_same(original, &path, buffer)?
            {
                return Ok(CombinedBytes::with_kept(recipe.size, recipe.size));
            }
            self.write(recipe, self.site.create_file(&new, recipe.mode)?, &new, buffer)?;
            if !recipe.mended.is_empty() {
                // It may replace the only copy of some of its blocks.
                self.site.sync_path(&new)?;
            }
            return rename(&new, &path).map(|()| bytes);
        };
        if recipe.original().is_some() {
            return Ok(bytes);
        }

        let entry =
            path.symlink_metadata().map_err(|cause| Error::file("inspect", &path, cause))?;
        if entry.is_symlink() || entry.nlink() > 1 {
            // Another backup has this file too. The copy must be durable before it takes the name.
            let copy = self.site.create_file(&new, recipe.mode)?;
            let copied = self.copier.copy_file(&base.input.file, &copy);
            copied.map_err(|cause| transfer_failed("copy", &path, &new, cause))?;
            StdWriter.close(copy, &new)?;
            self.site.sync_path(&new)?;
            rename(&new, &path)?;
        }
        let file = File::options().write(true).open(&path);
        let file = file.map_err(|cause| Error::file("open", &path, cause))?;
        let end = base.runs.last().map_or(0, |run| run.end());
        if end < base.input.size {
            // What follows is replaced, or must read as zeros.
            set_length(&file, &path, end)?;
        }
        self.write(recipe, file, &path, buffer).map(|()| bytes)
    }

    fn write(&self, recipe: &Recipe, file: File, path: &Path, buffer: &mut [u8]) -> Result<()> {
        set_length(&file, path, recipe.size)?;
        for Layer { input, runs } in incoming(recipe, self.site) {
            for run in runs {
                for piece in pieces(run.source(), buffer.len()) {
                    let buffer = &mut buffer[..(piece.end - piece.start) as usize];
                    input.peek(piece.start, buffer)?;
                    file.write_all_at(buffer, run.to + (piece.start - run.from))
                        .map_err(|cause| Error::file("write", path, cause))?;
                }
            }
        }
        for (offset, page) in &recipe.mended {
            file.write_all_at(page, *offset).map_err(|cause| Error::file("write", path, cause))?;
        }
        StdWriter.close(file, path)
    }
}

/// Whether the file at `path` holds just what `original` does. Most files that are not relations
/// are sent whole in every backup and never change.
fn is_same(original: &Input, path: &Path, buffer: &mut [u8]) -> Result<bool> {
    let has_size =
        path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() == original.size);
    let Some(file) = has_size.then(|| open_regular(path).ok()).flatten() else { return Ok(false) };
    let (new, old) = buffer.split_at_mut(buffer.len() / 2);
    for piece in pieces(0..original.size, new.len()) {
        let length = (piece.end - piece.start) as usize;
        let (new, old) = (&mut new[..length], &mut old[..length]);
        original.peek(piece.start, new)?;
        if file.read_exact_at(old, piece.start).is_err() || old != new {
            return Ok(false);
        }
    }
    Ok(true)
}

fn set_length(file: &File, path: &Path, length: u64) -> Result<()> {
    file.set_len(length).map_err(|cause| Error::file("set the length of", path, cause))
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).map_err(|cause| Error::file("rename", from, cause))
}
