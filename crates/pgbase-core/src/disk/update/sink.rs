//! The sinks that compare members with what a directory holds, and write only what differs.

use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use astreamer::{
    ByteSink, Error, Extractor, Flush, Member, MemberKind, MemberSink, OpenWriter, Result,
    read_range,
};
use dio_writer::Ring;

use super::directory::UpdatedDirectory;
use crate::names::as_path;

/// The least that is written where bytes differ: a page of the kernel's cache.
const BLOCK: usize = 4096;
/// Little enough to stay in the CPU's cache between the read and the comparison.
const READ_SIZE: usize = 128 << 10;

/// Patches the regular files that are there, and leaves all else to an extractor.
pub(crate) struct Updater {
    directory: Arc<UpdatedDirectory>,
    /// Where the archive's root is in `directory`.
    prefix: PathBuf,
    ring: Ring,
    extractor: Extractor,
    /// Set while the open member is not the extractor's.
    patch: Option<Patch>,
    buffer: Vec<u8>,
}

impl Updater {
    pub(super) fn new(
        directory: &Arc<UpdatedDirectory>,
        prefix: &Path,
        ring: &Ring,
    ) -> Result<Self> {
        let extractor = Extractor::new(directory.tree.path(), Arc::new(ring.clone()))?;
        Ok(Self {
            directory: Arc::clone(directory),
            prefix: prefix.into(),
            ring: ring.clone(),
            extractor: directory.owner.give_output_of(extractor),
            patch: None,
            buffer: Vec::new(),
        })
    }

    /// A sink for the contents of one file.
    pub(super) fn into_file(mut self, member: &Member) -> Result<Box<dyn ByteSink>> {
        self.begin(member)?;
        Ok(Box::new(OneFile(self)))
    }

    fn with_prefix(&self, member: &Member) -> Member {
        let placed = |path: &[u8]| self.prefix.join(as_path(path)).as_os_str().as_bytes().to_vec();
        match member.kind() {
            MemberKind::HardLink => {
                Member::hard_link(placed(member.path()), placed(member.link_target()))
            }
            _ => member.clone().with_path(placed(member.path())),
        }
    }

    fn require_no_patch(&self) -> Result<()> {
        match self.patch {
            Some(_) => Err(Error::OutOfOrder("a member was not ended")),
            None => Ok(()),
        }
    }
}

impl MemberSink for Updater {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.require_no_patch()?;
        if !member.as_path().components().all(|part| matches!(part, Component::Normal(_))) {
            // The extractor ignores the root, and refuses a path that leads out.
            return self.extractor.begin(member);
        }
        let member = self.with_prefix(member);
        let Some(file) = self.directory.make_way_for(&member)? else {
            return self.extractor.begin(&member);
        };
        let name = self.directory.tree.path().join(member.as_path());
        let status = file.metadata().map_err(|cause| Error::file("inspect", &name, cause))?;
        let (old_size, size) = (status.len(), member.size());
        self.patch = Some(Patch { file, name, old_size, size, position: 0 });
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(patch) = &mut self.patch else { return self.extractor.data(bytes) };
        bytes.chunks(READ_SIZE).try_for_each(|chunk| patch.apply(chunk, &mut self.buffer))
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        match self.patch.take() {
            Some(patch) => patch.finish(&self.ring),
            None => self.extractor.end(),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.require_no_patch()?;
        Box::new(self.extractor).finish()
    }
}

struct OneFile(Updater);

impl ByteSink for OneFile {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.data(bytes)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        match how {
            Flush::PassOn => Ok(()),
            _ => Err(Error::other("this file becomes durable only at commit")),
        }
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.0.end()?;
        Box::new(self.0).finish()
    }
}

/// A file that is being given new contents in place.
struct Patch {
    file: File,
    name: PathBuf,
    old_size: u64,
    size: u64,
    position: u64,
}

impl Patch {
    fn apply(&mut self, new: &[u8], buffer: &mut Vec<u8>) -> Result<()> {
        if new.len() as u64 > self.size - self.position {
            return Err(self.wrong_size("more"));
        }
        let held = self.old_size.saturating_sub(self.position).min(new.len() as u64) as usize;
        if buffer.len() < held {
            buffer.resize(held, 0);
        }
        let old = &mut buffer[..held];
        let read = self.file.read_exact_at(old, self.position);
        read.map_err(|cause| Error::file("read", &self.name, cause))?;
        for run in differences(old, new) {
            let written =
                self.file.write_all_at(&new[run.clone()], self.position + run.start as u64);
            written.map_err(|cause| Error::file("write", &self.name, cause))?;
        }
        self.position += new.len() as u64;
        Ok(())
    }

    fn finish(self, ring: &Ring) -> Result<()> {
        if self.position != self.size {
            return Err(self.wrong_size("less"));
        }
        if self.old_size > self.size {
            self.file
                .set_len(self.size)
                .map_err(|cause| Error::file("shorten", &self.name, cause))?;
        }
        // The ring syncs it even if nothing differed, since whoever wrote it may not have.
        ring.close(self.file, &self.name)
    }

    fn wrong_size(&self, amount: &str) -> Error {
        Error::other(format!("{:?} was given {amount} than its {} bytes", self.name, self.size))
    }
}

/// The runs of blocks of `new` that `old`, which may be shorter, does not hold.
fn differences(old: &[u8], new: &[u8]) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for start in (0..new.len()).step_by(BLOCK) {
        let block = start..new.len().min(start + BLOCK);
        if old.get(block.clone()) == Some(&new[block.clone()]) {
            continue;
        }
        match runs.last_mut() {
            Some(last) if last.end == start => last.end = block.end,
            _ => runs.push(block),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_blocks_that_differ_are_written() {
        let old = vec![7; 5 * BLOCK + 10];
        assert_eq!(differences(&old, &old), []);
        let mut new = vec![7; 7 * BLOCK + 1];
        (new[BLOCK], new[3 * BLOCK - 1]) = (0, 0);
        assert_eq!(differences(&old, &new), [BLOCK..3 * BLOCK, 5 * BLOCK..7 * BLOCK + 1]);
    }
}
