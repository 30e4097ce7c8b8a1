//! Learns from the members that pass what a backup's record must say.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, lock, read_range};
use jiff::Timestamp;
use pgbase_core::{Archive, Error, Result, names};
use pgbase_format::{BackupLabel, ControlFile, IncrementalHeader, RelationFile};

/// The smallest that PostgreSQL can be built with.
const MIN_BLOCK_SIZE: u32 = 1024;

#[derive(Default)]
pub(super) struct Survey {
    pub label: Option<BackupLabel>,
    pub control_file: Option<ControlFile>,
    /// By how many seconds the source's clock is surely ahead of ours.
    pub clock_lead: i64,
    /// The name of this run's lease, which only this repository has.
    lease: Option<String>,
    whole_bytes: u64,
    /// The blocks in the files that incremental files stand for. Their size is known only at the end.
    patched_blocks: u64,
}

impl Survey {
    pub fn new(lease: Option<String>) -> Self {
        Self { lease, ..Self::default() }
    }

    /// Fails if the file at `path` shows that the repository is part of what is being backed up.
    /// A server sends its files without saying where they are, so nothing shows that earlier.
    fn refuse_own_repository(&self, path: &[u8]) -> Result<()> {
        let Some(place) = self.lease.as_ref().and_then(|it| path.strip_suffix(it.as_bytes()))
        else {
            return Ok(());
        };
        Err(Error::other(format!(
            "the repository is inside the data directory, at {:?}, so each backup would hold all \
             earlier ones; move it elsewhere",
            names::as_path(place)
        )))
    }

    /// The bytes in the files that the backup restores, without the WAL.
    pub fn cluster_size(&self) -> u64 {
        let block_size = self.control_file.as_ref().map_or(8192, ControlFile::block_size);
        self.whole_bytes.saturating_add(self.patched_blocks.saturating_mul(block_size.into()))
    }
}

#[derive(Clone, Copy)]
enum Subject {
    Label,
    ControlFile,
    IncrementalFile,
}

pub(super) struct Surveyor {
    survey: Arc<Mutex<Survey>>,
    prefix: String,
    is_incremental: bool,
    subject: Option<Subject>,
    /// The front of the open member, and how much of it is wanted.
    front: Vec<u8>,
    wanted: usize,
}

impl Surveyor {
    pub fn new(survey: &Arc<Mutex<Survey>>, archive: Archive, is_incremental: bool) -> Self {
        let (survey, prefix) = (Arc::clone(survey), archive.path_prefix());
        Self { survey, prefix, is_incremental, subject: None, front: Vec::new(), wanted: 0 }
    }
}

impl MemberSink for Surveyor {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let path = [self.prefix.as_bytes(), member.path()].concat();
        if member.kind() != MemberKind::File || names::below(names::WAL_DIRECTORY, &path).is_some()
        {
            return Ok(());
        }
        if self.is_incremental && RelationFile::parse_incremental(&path).is_some() {
            // The header has four bytes for each block.
            let list = (member.size() / u64::from(MIN_BLOCK_SIZE)).min(1 << 24) as usize * 4;
            self.subject = Some(Subject::IncrementalFile);
            self.wanted = IncrementalHeader::PREFIX_SIZE + list;
            return Ok(());
        }
        let mut survey = lock(&self.survey);
        survey.refuse_own_repository(&path)?;
        survey.whole_bytes = survey.whole_bytes.saturating_add(member.size());
        if path == names::LABEL.as_bytes() {
            // A server gives the label the time at which it sends it.
            survey.clock_lead =
                member.mtime().saturating_sub(Timestamp::now().as_second() + 1).max(0);
            (self.subject, self.wanted) = (Some(Subject::Label), BackupLabel::MAX_SIZE + 1);
        } else if path == names::CONTROL_FILE.as_bytes() {
            (self.subject, self.wanted) = (Some(Subject::ControlFile), ControlFile::SIZE + 1);
        }
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.front.extend_from_slice(&bytes[..bytes.len().min(self.wanted - self.front.len())]);
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        let Some(subject) = self.subject.take() else { return Ok(()) };
        let (front, mut survey) = (std::mem::take(&mut self.front), lock(&self.survey));
        self.wanted = 0;
        let parsed = match subject {
            Subject::Label => BackupLabel::parse(&front).map(|it| survey.label = Some(it)),
            Subject::ControlFile => {
                ControlFile::parse(&front).map(|it| survey.control_file = Some(it))
            }
            Subject::IncrementalFile => IncrementalHeader::parse(&front, MIN_BLOCK_SIZE, u32::MAX)
                .map(|header| survey.patched_blocks += u64::from(header.restored_blocks())),
        };
        parsed.map_err(|cause| Error::new(pgbase_core::ErrorKind::Corrupt, cause))
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
