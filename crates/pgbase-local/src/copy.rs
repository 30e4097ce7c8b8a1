//! Puts single files into archives, and checks clones afterwards.

use std::fs::{File, Metadata};
use std::ops::Range;
use std::path::Path;
use std::sync::Once;

use astreamer::{Member, MemberSink, RateLimit};
use pgbase_core::names::as_path;
use pgbase_core::{ClonedFile, Context, Error, Result};
use pgbase_format::{ControlFile, IncrementalHeader, Lsn, RelationFile};

use crate::LocalError;
use crate::archives::OpenArchive;
use crate::incremental::Increment;
use crate::listing::{described, follows_link};
use crate::read::{self, PageCheck, Reader};

/// What all jobs share.
pub(crate) struct Copier<'a> {
    pub data_dir: &'a Path,
    pub context: &'a Context,
    pub control: &'a ControlFile,
    pub start: Lsn,
    pub increment: Option<&'a Increment>,
    pub verify_pages: bool,
    pub clone: bool,
    pub read_size: usize,
    pub rate: Option<RateLimit>,
    pub cache_warning: Once,
}

impl Copier<'_> {
    /// Lends a reader to one job.
    pub fn with_reader(&self, job: impl FnOnce(&mut Reader) -> Result<()>) -> Result<()> {
        let size = self.read_size.next_multiple_of(self.control.block_size() as usize);
        let mut reader = Reader::new(size, self.rate.as_ref(), self.context.cancel_token());
        job(&mut reader)?;
        if reader.left_traces && cfg!(all(target_os = "linux", not(pgbase_portable))) {
            self.cache_warning.call_once(|| {
                self.context.warn(
                    "the files that were read stay in the page cache; \
                     run as the owner of the data directory to avoid that",
                );
            });
        }
        Ok(())
    }

    /// Sends the file at `path` in the data directory with the size that it has now. Returns false if
    /// it is gone.
    pub fn send(
        &self,
        reader: &mut Reader,
        archive: &OpenArchive<'_>,
        path: &[u8],
    ) -> Result<bool> {
        self.context.cancel_token().check()?;
        let source = self.data_dir.join(as_path(path));
        let Some((file, status)) = read::open(&source, follows_link(path))? else {
            return Ok(false);
        };
        let (name, size) = (&path[archive.archive.path_prefix().len()..], status.len());
        let partial = self.increment.and_then(|increment| increment.blocks_of(path, size));
        let (member, header, runs) = match partial {
            Some(header) => (
                Member::file(IncrementalHeader::path_for(name), header.file_size()),
                header.encode(),
                read::runs_of(header.blocks(), self.control.block_size()),
            ),
            None => (Member::file(name, size), Vec::new(), whole(size)),
        };
        let member = described(member, &status);
        if self.clone && header.is_empty() && size > 0 && RelationFile::parse(path).is_some() {
            archive.with_sink(path, |sink| clone(sink, &member, &file, &source))?;
            return Ok(true);
        }

        let check = self.page_check(path, &source, None);
        let is_checked = check.is_some();
        let mut reading = reader.begin((&file, &status), &source, &runs, check);
        // Before a sink is taken, so that jobs which share one still wait for the disk together.
        let mut has_bytes = reading.advance()?;
        archive.with_sink(path, |sink| {
            sink.begin(&member)?;
            if !header.is_empty() {
                sink.data(&header)?;
            }
            while has_bytes {
                sink.data(reading.bytes())?;
                has_bytes = reading.advance()?;
            }
            sink.end()
        })?;
        if is_checked {
            self.warn_of_partial_page(&file, &status, &source);
        }
        Ok(true)
    }

    /// Reads a clone once, for its pages' checksums and the manifest's. The backup ended at `end`.
    pub fn check_clone(
        &self,
        reader: &mut Reader,
        mut clone: ClonedFile<'_>,
        end: Lsn,
    ) -> Result<()> {
        let path = [clone.archive().path_prefix().as_bytes(), clone.member().path()].concat();
        let source = self.data_dir.join(as_path(&path));
        let check = self.page_check(&path, &source, Some(end));
        if check.is_some() || clone.needs_contents() {
            let (file, runs) = (clone.file(), whole(clone.member().size()));
            let name = as_path(&path);
            let status = file.metadata().map_err(|cause| Error::file("examine", name, cause))?;
            let mut reading = reader.begin((&file, &status), name, &runs, check);
            while reading.advance()? {
                clone.update(reading.bytes());
            }
        }
        clone.finish()
    }

    fn page_check<'a>(
        &'a self,
        path: &[u8],
        source: &'a Path,
        end: Option<Lsn>,
    ) -> Option<PageCheck<'a>> {
        let wanted = self.verify_pages && self.control.checksum_version() != 0;
        let file = RelationFile::parse(path).filter(|_| wanted)?;
        Some(PageCheck {
            path: source,
            block_size: self.control.block_size() as usize,
            first_block: file.segment.wrapping_mul(self.control.blocks_per_segment()),
            start: self.start,
            end,
            cancel: self.context.cancel_token(),
        })
    }

    /// A file that is being extended can end inside a page, but only for a moment.
    fn warn_of_partial_page(&self, file: &File, before: &Metadata, path: &Path) {
        if !before.len().is_multiple_of(self.control.block_size().into())
            && file.metadata().is_ok_and(|now| now.len() == before.len())
        {
            self.context
                .warn(format_args!("{path:?} ends inside a page, which cannot be verified"));
        }
    }
}

fn whole(size: u64) -> Vec<Range<u64>> {
    (size > 0).then_some(0..size).into_iter().collect()
}

fn clone(sink: &mut dyn MemberSink, member: &Member, file: &File, path: &Path) -> Result<()> {
    sink.begin(member)?;
    sink.data_from(file, 0..member.size()).map_err(|error| match error {
        Error::Cancelled => error,
        cause => LocalError::Clone { path: path.into(), cause: Box::new(cause) }.into(),
    })?;
    sink.end()
}
