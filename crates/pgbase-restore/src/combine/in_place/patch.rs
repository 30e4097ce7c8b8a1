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
use pgbase_core::names::as_path;
use pgbase_core::{Error, Result};

use super::directory::BackupDirectory;
use crate::combine::assemble::transfer_failed;
use crate::combine::file_plan::{FilePlan, Layer};
use crate::combine::input::{Input, pieces};
use crate::combine::report::CombinedBytes;
use crate::combine::tree::SCRATCH;
use crate::stored::open_regular;

/// The plan's base, if that is the full backup's own file and can be changed where it is. A
/// mended page is made from the old one, and so could not be made again after a torn write.
pub(super) fn kept<'a>(plan: &'a FilePlan, target: &BackupDirectory) -> Option<&'a Layer> {
    let base = plan.base.as_ref().filter(|_| plan.mended.is_empty());
    base.filter(|base| base.input.path == target.root.join(as_path(&plan.path)))
}

/// The layers that have to be written.
pub(super) fn incoming<'a>(
    plan: &'a FilePlan,
    target: &BackupDirectory,
) -> impl Iterator<Item = &'a Layer> {
    plan.layers().skip(kept(plan, target).is_some().into())
}

pub(super) fn bytes_of(plan: &FilePlan, target: &BackupDirectory) -> CombinedBytes {
    CombinedBytes::with_kept(plan.size, kept(plan, target).map_or(0, Layer::bytes))
}

pub(super) struct Patcher<'a> {
    pub target: &'a BackupDirectory,
    pub copier: Copier,
    /// After an earlier attempt, what a file reads as need not be what the disk will hold.
    pub trusts_contents: bool,
    /// How many temporary names have been given out.
    pub drafts: AtomicU64,
}

impl Patcher<'_> {
    /// Syncs nothing that a later attempt can write again.
    pub fn patch(&self, plan: &FilePlan, buffer: &mut [u8]) -> Result<CombinedBytes> {
        let path = self.target.root.join(as_path(&plan.path));
        let new = path.with_file_name(format!("{SCRATCH}.{}", self.drafts.fetch_add(1, Relaxed)));
        let bytes = bytes_of(plan, self.target);
        let Some(base) = kept(plan, self.target) else {
            if let Some(original) = plan.original().filter(|_| self.trusts_contents)
                && is_same(original, &path, buffer)?
            {
                return Ok(CombinedBytes::with_kept(plan.size, plan.size));
            }
            self.write(plan, self.target.create_file(&new, plan.mode)?, &new, buffer)?;
            if !plan.mended.is_empty() {
                // It may replace the only copy of some of its blocks.
                self.target.sync_path(&new)?;
            }
            return rename(&new, &path).map(|()| bytes);
        };
        if plan.original().is_some() {
            return Ok(bytes);
        }

        let entry =
            path.symlink_metadata().map_err(|cause| Error::file("inspect", &path, cause))?;
        if entry.is_symlink() || entry.nlink() > 1 {
            // Another backup has this file too. The copy must be durable before it takes the name.
            let copy = self.target.create_file(&new, plan.mode)?;
            let copied = self.copier.copy_file(base.input.local()?, &copy);
            copied.map_err(|cause| transfer_failed("copy", &path, &new, cause))?;
            StdWriter.close(copy, &new)?;
            self.target.sync_path(&new)?;
            rename(&new, &path)?;
        }
        let file = File::options().write(true).open(&path);
        let file = file.map_err(|cause| Error::file("open", &path, cause))?;
        let end = base.runs.last().map_or(0, |run| run.end());
        if end < base.input.size {
            // What follows is replaced, or must read as zeros.
            set_length(&file, &path, end)?;
        }
        self.write(plan, file, &path, buffer).map(|()| bytes)
    }

    fn write(&self, plan: &FilePlan, file: File, path: &Path, buffer: &mut [u8]) -> Result<()> {
        set_length(&file, path, plan.size)?;
        for Layer { input, runs } in incoming(plan, self.target) {
            for run in runs {
                for piece in pieces(run.source(), buffer.len()) {
                    let buffer = &mut buffer[..(piece.end - piece.start) as usize];
                    input.peek(piece.start, buffer)?;
                    file.write_all_at(buffer, run.to + (piece.start - run.from))
                        .map_err(|cause| Error::file("write", path, cause))?;
                }
            }
        }
        for (offset, page) in &plan.mended {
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
