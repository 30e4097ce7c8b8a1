//! The end of a chain that checks the members of one archive and keeps nothing.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use astreamer::{Member, MemberKind, MemberSink, read_range};
use pgbase_core::checksum::Checksummer;
use pgbase_core::{Archive, Result, names};
use pgbase_format::ControlFile;

use super::verification::Verification;
use crate::lock;
use crate::reader::{Contents, Entry};

pub(super) struct MemberCheck {
    verification: Arc<Verification>,
    prefix: String,
    carries_wal: bool,
    /// The current file's position in the manifest, if its checksum is to be compared.
    checksummer: Option<(usize, Checksummer)>,
    special: Option<SpecialFile>,
}

/// A file whose contents are checked for what they mean, whatever the manifest says of it.
enum SpecialFile {
    Control(Vec<u8>),
    Segment,
}

impl MemberCheck {
    pub fn new(verification: &Arc<Verification>, archive: Archive, carries_wal: bool) -> Self {
        let (verification, prefix) = (Arc::clone(verification), archive.path_prefix());
        Self { verification, prefix, carries_wal, checksummer: None, special: None }
    }

    /// Says whether the file at `path` in the data directory is the control file or a needed segment.
    pub fn begin_special(&mut self, path: &[u8], size: u64) -> bool {
        let verification = &*self.verification;
        if path == names::CONTROL_FILE.as_bytes() {
            self.special = Some(SpecialFile::Control(Vec::new()));
        } else if let Some(name) = Archive::Base.segment_name(path).filter(|_| self.carries_wal)
            && lock(&verification.archived_wal).begin(verification, name, size)
        {
            self.special = Some(SpecialFile::Segment);
        }
        self.special.is_some()
    }

    pub fn feed_special(&mut self, bytes: &[u8]) {
        match &mut self.special {
            Some(SpecialFile::Control(start)) => {
                start.extend_from_slice(&bytes[..bytes.len().min(ControlFile::SIZE - start.len())]);
            }
            Some(SpecialFile::Segment) => lock(&self.verification.archived_wal).feed(bytes),
            None => {}
        }
    }

    pub fn end_special(&mut self) -> Result<()> {
        match self.special.take() {
            Some(SpecialFile::Control(start)) => self.verification.check_control_file(&start),
            _ => Ok(()),
        }
    }
}

impl MemberSink for MemberCheck {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let size = member.size();
        let entry = Entry::of_member(&self.prefix, member, Contents::Streamed { size });
        if member.kind() == MemberKind::File {
            self.begin_special(&entry.path, size);
        }
        if let Some((listed, contents)) = self.verification.tick_off(entry)?
            && self.verification.check_size(listed, &contents)?
        {
            let checksummer = Checksummer::new(listed.checksum().algorithm());
            self.checksummer = Some((listed.position(), checksummer));
        }
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        // A few compressed bytes can stand for very many of these.
        self.verification.cancel_token().check()?;
        if let Some((_, checksummer)) = &mut self.checksummer {
            checksummer.update(bytes);
            self.verification.progress.add(bytes.len() as u64, 0);
        }
        self.feed_special(bytes);
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        self.end_special()?;
        let Some((position, checksummer)) = self.checksummer.take() else { return Ok(()) };
        let listed = self.verification.manifest.files().get(position);
        let listed = listed.expect("the position is of this manifest");
        self.verification.check_checksum(listed, checksummer.finish())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
