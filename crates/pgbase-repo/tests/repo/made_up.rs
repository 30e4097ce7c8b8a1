//! A source of files that no server has, for what a real cluster is too slow or too regular to show.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use astreamer::{Member, MemberSink, send_bytes};
use pgbase_core::{
    Archive, Backup, BackupEnd, BackupInfo, Context, Intake, Result, Source, SourceRequest,
    WalDelivery, workers,
};
use pgbase_format::{Lsn, WalSegmentSize};
use pgbase_repo::{BackupId, Repository, RepositoryTarget, Timestamp};

const LABEL: &str = "START WAL LOCATION: 0/1000028 (file 000000010000000000000001)\n\
                     CHECKPOINT LOCATION: 0/1000028\nSTART TIMELINE: 1\n";

/// Announces 20 TB, and sends `files` from `threads` threads. Each repeats `pattern` to its size.
/// Its clock is an hour ahead.
pub struct MadeUp {
    pub files: Vec<(String, u64)>,
    pub pattern: Vec<u8>,
    pub threads: usize,
}

impl MadeUp {
    /// It has no WAL to check.
    pub fn back_up(self, repository: &Repository) -> Result<BackupId> {
        let target = RepositoryTarget::new(repository)?;
        let id = target.id().clone();
        Backup::new(self, target).skip_checks(true).run().map(|_| id)
    }

    fn send_file(&self, sink: &mut dyn MemberSink, (path, size): &(String, u64)) -> Result<()> {
        sink.begin(&Member::file(path.as_str(), *size))?;
        for start in (0..*size).step_by(self.pattern.len()) {
            sink.data(&self.pattern[..self.pattern.len().min((size - start) as usize)])?;
        }
        sink.end()
    }
}

impl Source for MadeUp {
    fn start(&mut self, _: &SourceRequest, _: &Context) -> Result<BackupInfo> {
        Ok(BackupInfo::new(Lsn(0x100_0028), 1)
            .with_system_identifier(7)
            .with_major_version(18)
            .with_wal(WalDelivery::Fetch, WalSegmentSize::default())
            .with_base_estimated_bytes(Some(20_000_000_000_000)))
    }

    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd> {
        let mut first = intake.members(Archive::Base)?;
        send_bytes(&mut *first, &Member::directory("base"), &[])?;
        let (threads, cancel) =
            (NonZeroUsize::new(self.threads).unwrap(), intake.context().cancel_token());
        let parts = self.files.chunks(self.files.len().div_ceil(self.threads));
        workers::for_each(
            threads,
            cancel,
            parts,
            || (),
            |(), files| {
                let mut sink = intake.more_members(Archive::Base)?.unwrap();
                files.iter().try_for_each(|file| self.send_file(&mut *sink, file))?;
                sink.finish()
            },
        )?;
        let label = Member::file("backup_label", LABEL.len() as u64);
        let label = label.with_mtime(Timestamp::now().as_second() + 3600);
        send_bytes(&mut *first, &label, LABEL.as_bytes())?;
        first.finish()?;
        Ok(BackupEnd::new(Lsn(0x100_0100), 1))
    }

    fn directories(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}
