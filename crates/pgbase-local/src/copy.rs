//! What becomes of a file, however it is read.

use std::ops::Range;

use astreamer::{Member, RateLimit};
use pgbase_core::{Archive, BackupInfo, Context};
use pgbase_format::{ControlFile, IncrementalHeader, Lsn, RelationFile};

use crate::data_dir::DataDir;
use crate::files::FileStatus;
use crate::incremental::Increment;
use crate::listing::{described, name_of};
use crate::options::Options;
use crate::read::{self, PageCheck};

/// What a file is compared with the target's in. One changed page in a hundred costs 2% of the
/// file, and the digests a thousandth. Single pages would halve the first, but cost the server more.
pub(crate) const PIECE_SIZE: usize = 16 << 10;

/// What all jobs share.
pub(crate) struct Copier<'a> {
    pub data_dir: &'a DataDir,
    pub context: &'a Context,
    pub control: &'a ControlFile,
    pub info: &'a BackupInfo,
    pub options: &'a Options,
    pub increment: Option<&'a Increment>,
    pub rate: Option<RateLimit>,
    /// The name of the server's TLS key, if the cluster has group access.
    pub key_name: &'a [u8],
}

/// The member that a file becomes.
pub(crate) struct Layout {
    pub member: Member,
    /// What comes first in an incremental file. Empty for a file that goes whole.
    pub header: Vec<u8>,
    /// The ranges of the file that follow.
    pub runs: Vec<Range<u64>>,
}

impl Copier<'_> {
    /// `path` starts at the data directory.
    pub fn layout(&self, archive: Archive, path: &[u8], status: &FileStatus) -> Layout {
        let name = &path[archive.path_prefix().len()..];
        let partial = self.increment.and_then(|increment| increment.blocks_of(path, status.size));
        let (member, header, runs) = match partial {
            Some(header) => (
                Member::file(IncrementalHeader::path_for(name), header.file_size()),
                header.encode(),
                read::runs_of(header.blocks(), self.control.block_size()),
            ),
            None => (Member::file(name, status.size), Vec::new(), whole(status.size)),
        };
        Layout { member: described(member, status, self.default_mode(path)), header, runs }
    }

    /// The mode of a file whose own is unknown. PostgreSQL refuses a key or a password file that the
    /// group can read, and a server then does not start.
    fn default_mode(&self, path: &[u8]) -> u32 {
        let name = name_of(path);
        let is_secret =
            name == self.key_name || name.ends_with(b".key") || name.ends_with(b"pgpass");
        if is_secret { 0o600 } else { self.info.file_mode() }
    }

    /// The check of the file at `path`, if it has one. `end` is for a clone.
    pub fn page_check<'a>(&'a self, path: &'a [u8], end: Option<Lsn>) -> Option<PageCheck<'a>> {
        let wanted = self.options.verify_page_checksums && self.control.checksum_version() != 0;
        let file = RelationFile::parse(path).filter(|_| wanted)?;
        Some(PageCheck {
            data_dir: self.data_dir,
            path,
            block_size: self.control.block_size() as usize,
            first_block: file.segment.wrapping_mul(self.control.blocks_per_segment()),
            start: self.info.start_lsn(),
            end,
            cancel: self.context.cancel_token(),
        })
    }

    /// A file that is being extended can end inside a page, but only for a moment.
    pub fn warn_of_partial_page(&self, path: &[u8], size: u64) -> pgbase_core::Result<()> {
        if !size.is_multiple_of(self.control.block_size().into())
            && self.page_check(path, None).is_some()
            && self.data_dir.status(path)?.is_some_and(|now| now.size == size)
        {
            let path = self.data_dir.full(path);
            self.context
                .warn(format_args!("{path:?} ends inside a page, which cannot be verified"));
        }
        Ok(())
    }
}

pub(crate) fn whole(size: u64) -> Vec<Range<u64>> {
    (size > 0).then_some(0..size).into_iter().collect()
}
