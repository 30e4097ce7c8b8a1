//! Reads a backup out of the store.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;

use pgbase::astreamer::{MemberKind, TarParser, pump, read_range, send_file};
use pgbase::format::{self, manifest};
use pgbase::{
    Archive, BackupEnd, BackupInfo, ByteSink, CancelToken, Context, DirectoryStore, Error, Intake,
    Member, MemberSink, Result, Source, SourceRequest, Store, WalDelivery, WalSegmentSize, names,
};

pub struct StoreSource {
    objects: PathBuf,
    index: DirectoryStore,
    info: BackupInfo,
    end: BackupEnd,
}

impl StoreSource {
    /// Learns from the manifest what a server would say of its backup.
    pub fn open(
        objects: PathBuf,
        index: DirectoryStore,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let open = |name| index.open(name, &CancelToken::new());
        let mut algorithm = None;
        let summary = manifest::read(open(names::MANIFEST)?, |file| {
            algorithm = Some(file.checksum().algorithm());
            Ok::<_, format::Error>(())
        })?;
        let ranges = summary.wal_ranges();
        let (newest, oldest) = ranges.first().zip(ranges.last()).ok_or("no WAL is listed")?;
        let segment_size = io::read_to_string(open(crate::SEGMENT_SIZE)?)?.parse()?;

        let info = BackupInfo::new(oldest.start, oldest.timeline)
            .with_wal(WalDelivery::Stream, WalSegmentSize::new(segment_size)?)
            .with_manifest_algorithm(algorithm);
        Ok(Self { objects, index, info, end: BackupEnd::new(newest.end, newest.timeline) })
    }

    fn replay(&self, name: &str, mut sink: Box<dyn ByteSink>, cancel: &CancelToken) -> Result<()> {
        pump(self.index.open(name, cancel)?, &mut sink, cancel)?;
        sink.finish()
    }
}

impl Source for StoreSource {
    fn directories(&self) -> Vec<PathBuf> {
        vec![self.objects.clone()]
    }

    fn start(&mut self, _: &SourceRequest, _: &Context) -> Result<BackupInfo> {
        Ok(self.info.clone())
    }

    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd> {
        let cancel = intake.context().cancel_token();
        for archive in [Archive::Base, Archive::Wal] {
            let next = intake.members(archive)?;
            let withdraw = Withdraw { objects: self.objects.clone(), open: None, next };
            let parser = TarParser::new(Box::new(withdraw));
            self.replay(&archive.file_name(None), Box::new(parser), cancel)?;
        }
        self.replay(names::MANIFEST, intake.manifest(), cancel)?;
        Ok(self.end)
    }
}

/// Replaces each file's contents, which name an object, with that object's.
struct Withdraw {
    objects: PathBuf,
    open: Option<(Member, String)>,
    next: Box<dyn MemberSink>,
}

impl MemberSink for Withdraw {
    fn begin(&mut self, member: &Member) -> Result<()> {
        if member.kind() != MemberKind::File {
            return self.next.begin(member);
        }
        self.open = Some((member.clone(), String::new()));
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        let Some((_, name)) = &mut self.open else { return self.next.data(bytes) };
        name.push_str(&String::from_utf8_lossy(bytes));
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        let Some((member, name)) = self.open.take() else { return self.next.end() };
        let path = self.objects.join(name);
        let failed = |cause| Error::file("read", &path, cause);
        let object = File::open(&path).map_err(failed)?;
        let size = object.metadata().map_err(failed)?.len();
        send_file(&mut self.next, &member.with_size(size), &object).map(drop)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}
