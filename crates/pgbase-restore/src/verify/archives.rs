//! Checks a tar backup.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};

use astreamer::{ByteSink, TarParser};
use pgbase_core::{Archive, Error, Result, names, workers};

use super::archived_wal::Passing;
use super::audit::Audit;
use super::contents::{Buffer, Piece, Reader, pieces};
use super::members::{Inspector, Wish, Wishes};
use super::wal::{self, WalDirectory};
use super::{Problem, WalPlace, outage};
use crate::stored::open_regular;
use crate::{StoredBackup, lock};

const TAR_BLOCK: u64 = 512;
static FILLER: [u8; 256 << 10] = [0; 256 << 10];

type Object = (Archive, String);

enum Job<'a> {
    /// An archive that can only be read from start to end.
    Stream(&'a Object),
    Piece(Piece<'a>),
}

struct Run<'a> {
    audit: &'a Arc<Audit>,
    backup: &'a StoredBackup,
    /// The archive that should have the WAL, if that is to be checked.
    carrier: Option<Archive>,
    wal: Arc<Mutex<Passing>>,
    damaged: Mutex<Vec<Archive>>,
}

pub(super) fn check(audit: &Arc<Audit>, backup: &StoredBackup) -> Result<()> {
    let mut objects = list(audit, backup)?;
    let wal_object = objects.iter().position(|object| object.0 == Archive::Wal);
    let wal_object = wal_object.map(|index| objects.remove(index));
    let carrier = if wal_object.is_some() { Archive::Wal } else { Archive::Base };
    let carrier = (audit.settings.wal == WalPlace::InBackup).then_some(carrier);
    let wal_object = wal_object.filter(|_| carrier.is_some());
    let run = Run { audit, backup, carrier, wal: Arc::default(), damaged: Mutex::default() };

    // Unless the manifest says whose the WAL must be, that waits for the control file.
    if audit.manifest.system_identifier().is_some() {
        run.read(wal_object.iter().chain(&objects))?;
    } else {
        run.read(objects.iter())?;
        run.read(wal_object.iter())?;
    }

    let damaged = lock(&run.damaged);
    audit.excuse(|path| damaged.iter().any(|archive| belongs_in(*archive, path)));
    match (&audit.settings.wal, carrier) {
        (WalPlace::Directory(path), _) => {
            wal::audit_directory(audit, WalDirectory::Elsewhere(path))
        }
        (_, Some(carrier)) if !damaged.contains(&carrier) => {
            let object = wal_object.iter().chain(&objects).find(|object| object.0 == carrier);
            std::mem::take(&mut *lock(&run.wal)).conclude(audit, backup, object)
        }
        _ => Ok(()),
    }
}

/// The archives to read, each once.
fn list(audit: &Audit, backup: &StoredBackup) -> Result<Vec<Object>> {
    let listing = backup.list(audit.cancel_token())?;
    for name in listing.others.into_iter().filter(|name| !audit.ignores(name.as_bytes())) {
        audit.report(Problem::NotAnArchive { path: name.into() })?;
    }
    let mut objects = Vec::<Object>::new();
    for object in listing.archives.into_iter().filter(|it| !audit.ignores(it.1.as_bytes())) {
        // The list is in order of name, so an archive's variants are neighbours.
        if objects.last().is_some_and(|last| last.0 == object.0) {
            audit.report(Problem::Duplicate { path: object.1.into() })?;
        } else {
            objects.push(object);
        }
    }
    Ok(objects)
}

fn belongs_in(archive: Archive, path: &[u8]) -> bool {
    match archive {
        Archive::Base => names::below(names::TABLESPACE_DIRECTORY, path).is_none(),
        archive => path.starts_with(archive.path_prefix().as_bytes()),
    }
}

impl<'a> Run<'a> {
    fn read(&'a self, objects: impl Iterator<Item = &'a Object>) -> Result<()> {
        let audit = self.audit;
        let (mut streams, mut scans) = (Vec::new(), Vec::new());
        for object @ (archive, name) in objects {
            let can_seek = *archive != Archive::Wal && *name == archive.file_name(None);
            match self.backup.path().filter(|_| can_seek) {
                Some(directory) => scans.push((object, directory.join(name))),
                None => streams.push(Ok(Job::Stream(object))),
            }
        }
        let scans = scans.into_iter().flat_map(|(object, path)| self.scan(object, path.into()));
        let (threads, cancel) = (audit.settings.jobs, audit.cancel_token());
        let jobs = streams.into_iter().chain(scans);
        workers::for_each(threads, cancel, jobs, Reader::new, |reader, job| match job? {
            Job::Piece(piece) => reader.check(audit, piece),
            Job::Stream(object) => {
                let outcome = self.backup.stream(&object.1, self.inspector(object, None), cancel);
                outcome.or_else(|error| self.failed(object, error))
            }
        })
    }

    fn inspector(&self, &(archive, _): &Object, wishes: Option<Wishes>) -> Box<Inspector> {
        let wal = (self.carrier == Some(archive)).then(|| Arc::clone(&self.wal));
        Inspector::new(self.audit, archive, wal, wishes)
    }

    fn failed(&self, (archive, name): &Object, error: Error) -> Result<()> {
        let reason = outage::damage(&self.backup.name().join(name), error)?;
        lock(&self.damaged).push(*archive);
        self.audit.report(Problem::Archive { path: name.into(), reason })
    }

    /// The jobs of an uncompressed archive, found as they are asked for.
    fn scan(
        &'a self,
        object: &'a Object,
        path: Arc<Path>,
    ) -> impl Iterator<Item = Result<Job<'a>>> + Send {
        let wishes = Wishes::default();
        let parser = TarParser::new(self.inspector(object, Some(Arc::clone(&wishes))));
        let mut scan = Some(Scan::open(&path, parser, wishes));
        let mut rest = None;
        std::iter::from_fn(move || {
            loop {
                if let Some(piece) = rest.as_mut().and_then(Iterator::next) {
                    return Some(Ok(Job::Piece(piece)));
                }
                let found =
                    scan.take()?.and_then(|mut going| match going.next_file(self.audit)? {
                        None => Box::new(going.parser).finish().map(|()| None),
                        found => {
                            scan = Some(Ok(going));
                            Ok(found)
                        }
                    });
                let (position, start) = match found {
                    Ok(found) => found?,
                    Err(error) => return self.failed(object, error).err().map(Err),
                };
                let listed = self.audit.listed(position);
                rest = Some(pieces(self.audit, listed, Arc::clone(&path), start));
            }
        })
    }
}

/// Reads an archive's headers, and steps over the contents that other threads will read.
struct Scan {
    file: File,
    length: u64,
    offset: u64,
    parser: TarParser,
    wishes: Wishes,
    buffer: Buffer,
}

impl Scan {
    fn open(path: &Path, parser: TarParser, wishes: Wishes) -> Result<Self> {
        let file = open_regular(path)?;
        let length = file.metadata().map_err(|cause| Error::file("examine", path, cause))?.len();
        Ok(Self { file, length, offset: 0, parser, wishes, buffer: Buffer::new() })
    }

    /// The next file to be checksummed: its position in the manifest, and where its contents start.
    fn next_file(&mut self, audit: &Audit) -> Result<Option<(usize, u64)>> {
        while self.offset < self.length {
            // Any padding and one block, so that a header is the last thing that the parser sees.
            self.read_to(self.offset.next_multiple_of(TAR_BLOCK) + TAR_BLOCK, audit)?;
            let Some((size, wish)) = lock(&self.wishes).take() else { continue };
            let (start, end) = (self.offset, self.offset.saturating_add(size));
            match wish {
                Wish::Read => self.read_to(end, audit)?,
                Wish::Skip | Wish::Delegate(_) => self.skip_to(end)?,
            }
            if let Wish::Delegate(position) = wish
                && end <= self.length
            {
                return Ok(Some((position, start)));
            }
        }
        Ok(None)
    }

    fn read_to(&mut self, end: u64, audit: &Audit) -> Result<()> {
        let range = self.offset..end.min(self.length);
        self.offset = range.end;
        self.buffer.read(&self.file, range, audit.cancel_token(), |bytes| self.parser.write(bytes))
    }

    fn skip_to(&mut self, end: u64) -> Result<()> {
        while let left @ 1.. = end.min(self.length) - self.offset {
            let length = left.min(FILLER.len() as u64);
            self.parser.write(&FILLER[..length as usize])?;
            self.offset += length;
        }
        Ok(())
    }
}
