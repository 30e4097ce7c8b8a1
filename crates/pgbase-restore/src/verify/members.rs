//! The stage that checks the members of one archive.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{Hasher, Member, MemberKind, MemberSink, read_range};
use pgbase_core::names::as_path;
use pgbase_core::{Archive, Result, checksum, names};
use pgbase_format::ControlFile;

use super::Problem;
use super::archived_wal::{self, Passing};
use super::audit::Audit;
use crate::lock;

/// What an [`Inspector`] wants done with the contents of the member that has just begun.
#[derive(Clone, Copy)]
pub(super) enum Wish {
    /// Pass them on.
    Read,
    /// Any bytes will do in their place.
    Skip,
    /// The same, but check them as those of the manifest's file at this position.
    Delegate(usize),
}

/// Where an inspector leaves a member's size and its wish, for a reader that can seek.
pub(super) type Wishes = Arc<Mutex<Option<(u64, Wish)>>>;

pub(super) struct Inspector {
    audit: Arc<Audit>,
    archive: Archive,
    /// The archive's prefix, and then the current member's path.
    path: Vec<u8>,
    prefix_length: usize,
    /// Set if this archive carries the WAL.
    wal: Option<Arc<Mutex<Passing>>>,
    wishes: Option<Wishes>,
    hashing: Option<(usize, Hasher)>,
    control_file: Option<Vec<u8>>,
    in_segment: bool,
}

impl Inspector {
    pub fn new(
        audit: &Arc<Audit>,
        archive: Archive,
        wal: Option<Arc<Mutex<Passing>>>,
        wishes: Option<Wishes>,
    ) -> Box<Self> {
        let path = archive.path_prefix().into_bytes();
        Box::new(Self {
            audit: Arc::clone(audit),
            archive,
            prefix_length: path.len(),
            path,
            wal,
            wishes,
            hashing: None,
            control_file: None,
            in_segment: false,
        })
    }

    /// Compares all but the contents, and prepares for those.
    fn examine(&mut self, member: &Member) -> Result<Wish> {
        let (audit, path) = (&*self.audit, &self.path[..]);
        if let (Some(wal), Some(name)) = (&self.wal, archived_wal::name_in(self.archive, member)) {
            self.in_segment = lock(wal).begin(audit, name, member.size());
        }
        if member.kind() == MemberKind::File && path == names::CONTROL_FILE.as_bytes() {
            self.control_file = Some(Vec::new());
        }
        let needed = self.in_segment || self.control_file.is_some();
        let otherwise = if needed { Wish::Read } else { Wish::Skip };
        if audit.ignores(path) {
            return Ok(otherwise);
        }
        if member.kind() != MemberKind::File {
            // Unpacked, it would take the file's place.
            if audit.manifest.find(path).is_some() {
                audit.excuse_file(path);
                audit.report(Problem::NotAFile { path: as_path(path).into() })?;
            }
            return Ok(otherwise);
        }
        let Some(listed) = audit.sight(path)? else { return Ok(otherwise) };
        if !audit.check_size(listed, member.size())? {
            return Ok(otherwise);
        }
        let Some(algorithm) = audit.algorithm_for(listed) else { return Ok(otherwise) };
        if self.wishes.is_some() && !needed {
            return Ok(Wish::Delegate(listed.position()));
        }
        self.hashing = Some((listed.position(), Hasher::new(algorithm)));
        Ok(Wish::Read)
    }
}

impl MemberSink for Inspector {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.path.truncate(self.prefix_length);
        self.path.extend_from_slice(member.path());
        let wish = self.examine(member)?;
        if let Some(wishes) = &self.wishes {
            *lock(wishes) = Some((member.size(), wish));
        }
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        // A few compressed bytes can stand for very many of these.
        self.audit.cancel_token().check()?;
        if let Some((_, hasher)) = &mut self.hashing {
            hasher.update(bytes);
            self.audit.advance(bytes.len());
        }
        if let Some(start) = &mut self.control_file {
            start.extend_from_slice(&bytes[..bytes.len().min(ControlFile::SIZE - start.len())]);
        }
        if let Some(wal) = self.wal.as_ref().filter(|_| self.in_segment) {
            lock(wal).feed(bytes);
        }
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        self.in_segment = false;
        if let Some(start) = self.control_file.take() {
            self.audit.check_control_file(&start)?;
        }
        let Some((position, hasher)) = self.hashing.take() else { return Ok(()) };
        let checksum = checksum::from_digest(&hasher.finish())?;
        self.audit.check_checksum(self.audit.listed(position), checksum)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
