//! Finds the segments that a backup needs, and has their records checked.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, read_range};
use pgbase_core::support::lock;
use pgbase_core::{Archive, Error, Result, names};
use pgbase_format::{WalCheck, WalFaultKind, WalSegment, WalSegmentSize};

use super::Problem;
use super::audit::Audit;
use super::contents::Buffer;
use super::problem::cause_of;
use crate::StoredBackup;
use crate::stored::open_regular;

/// What must be known of a cluster before its WAL can be read.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Origin {
    segment_size: WalSegmentSize,
    system_identifier: Option<u64>,
}

impl Origin {
    /// As the control file says. Without one, the manifest and a segment's size must do.
    fn of(audit: &Audit, size_of_a_segment: impl FnOnce() -> Option<u64>) -> Self {
        match audit.control_file() {
            Some(control) => Self {
                segment_size: control.wal_segment_size(),
                system_identifier: Some(control.system_identifier()),
            },
            None => Self {
                segment_size: size_of_a_segment()
                    .and_then(|bytes| WalSegmentSize::new(bytes).ok())
                    .unwrap_or_default(),
                system_identifier: audit.manifest.system_identifier(),
            },
        }
    }

    /// The segment called `name`, if the backup needs it.
    fn needed(&self, audit: &Audit, name: &[u8]) -> Option<WalSegment> {
        WalSegment::parse(name, self.segment_size).filter(|segment| {
            audit.manifest.wal_ranges().iter().any(|range| {
                // Even for an empty range, a timeline's first segment holds the end of its parent.
                range.timeline == segment.timeline()
                    && range.start < segment.end()
                    && (segment.start() < range.end || segment.start() <= range.start)
            })
        })
    }
}

fn is_segment_name(name: &[u8]) -> bool {
    name.len() == 24 && name.iter().all(u8::is_ascii_hexdigit)
}

/// The name of `member` inside `pg_wal`, if it looks like a segment.
pub(super) fn name_in(archive: Archive, member: &Member) -> Option<&[u8]> {
    let name = match archive {
        Archive::Wal => member.path(),
        _ => names::below(names::WAL_DIRECTORY, member.path())?,
    };
    (member.kind() == MemberKind::File && is_segment_name(name)).then_some(name)
}

/// A check that is given segments in order.
struct Replay {
    origin: Origin,
    check: WalCheck,
    /// Why segments that are there could not be used. It counts only if no other copy stands in.
    unusable: BTreeMap<WalSegment, Problem>,
}

impl Replay {
    fn new(origin: Origin) -> Self {
        let check = WalCheck::new(origin.segment_size, origin.system_identifier);
        Self { origin, check, unusable: BTreeMap::new() }
    }

    /// Whether the segment's contents are wanted. A server refuses one of the wrong size.
    fn begin(&mut self, segment: WalSegment, actual: u64) -> bool {
        let expected = segment.size().bytes();
        if actual == expected {
            self.check.begin_segment(segment);
        } else {
            let problem = Problem::WalSize { segment: segment.to_string(), expected, actual };
            self.unusable.insert(segment, problem);
        }
        actual == expected
    }

    fn read(
        &mut self,
        audit: &Audit,
        segment: WalSegment,
        (file, range): (&File, Range<u64>),
        buffer: &mut Buffer,
    ) -> Result<()> {
        if !self.begin(segment, range.end - range.start) {
            return Ok(());
        }
        buffer.read(file, range, audit.cancel_token(), |bytes| {
            self.check.feed(bytes);
            Ok(())
        })
    }

    fn conclude(mut self, audit: &Audit) -> Result<()> {
        let mut reported = None;
        // Oldest first. Two timelines can fail at one fault in the segment that they share.
        for range in audit.manifest.wal_ranges().iter().rev() {
            let Err(fault) = self.check.verdict(range) else { continue };
            if reported.replace(fault) == Some(fault) {
                continue;
            }
            let is_absent =
                matches!(fault.kind(), WalFaultKind::MissingSegment | WalFaultKind::Truncated);
            let reason = self.unusable.remove(&fault.segment()).filter(|_| is_absent);
            audit.report(reason.unwrap_or(Problem::Wal(fault)))?;
        }
        Ok(())
    }
}

pub(super) fn check_directory(audit: &Audit, directory: &Path, buffer: &mut Buffer) -> Result<()> {
    let origin = Origin::of(audit, || {
        let mut entries = fs::read_dir(directory).ok()?.flatten();
        let segment = entries.find(|entry| is_segment_name(entry.file_name().as_bytes()))?;
        Some(fs::metadata(segment.path()).ok()?.len())
    });
    let needed = |entry: io::Result<fs::DirEntry>| {
        entry.map(|entry| origin.needed(audit, entry.file_name().as_bytes())).transpose()
    };
    let segments: BTreeSet<_> = match fs::read_dir(directory)
        .and_then(|entries| entries.filter_map(needed).collect())
    {
        Ok(segments) => segments,
        Err(cause) => {
            let problem = Problem::Unreadable { path: directory.into(), reason: cause.to_string() };
            return audit.report(problem);
        }
    };
    let mut replay = Replay::new(origin);
    for segment in segments {
        let path = directory.join(segment.to_string());
        let outcome = open_regular(&path).and_then(|file| {
            let length = file.metadata().map_err(|cause| Error::io("examine", cause))?.len();
            replay.read(audit, segment, (&file, 0..length), buffer)
        });
        match outcome {
            Ok(()) => {}
            Err(Error::Cancelled) => return Err(Error::Cancelled),
            Err(error) => drop(replay.unusable.insert(segment, Problem::unreadable(path, &error))),
        }
    }
    replay.conclude(audit)
}

/// Checks the WAL of an archive as it passes, in the hope that it comes in order.
#[derive(Default)]
pub(super) struct Passing {
    replay: Option<Replay>,
    /// The last segment of each timeline so far.
    last: BTreeMap<u32, WalSegment>,
    out_of_order: bool,
}

impl Passing {
    /// Whether the contents of the segment called `name` are wanted.
    pub fn begin(&mut self, audit: &Audit, name: &[u8], size: u64) -> bool {
        let replay =
            self.replay.get_or_insert_with(|| Replay::new(Origin::of(audit, || Some(size))));
        let Some(segment) = replay.origin.needed(audit, name) else { return false };
        self.out_of_order |= self.last.insert(segment.timeline(), segment) >= Some(segment);
        !self.out_of_order && replay.begin(segment, size)
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        if let Some(replay) = &mut self.replay {
            replay.check.feed(bytes);
        }
    }

    /// Reports on the WAL of `carrier`, which is read again if the first reading was of no use.
    pub fn conclude(
        self,
        audit: &Arc<Audit>,
        backup: &StoredBackup,
        carrier: Option<&(Archive, String)>,
    ) -> Result<()> {
        let assumed = self.replay.as_ref().map(|replay| replay.origin);
        let origin = Origin::of(audit, || Some(assumed?.segment_size.bytes()));
        match (self.replay, carrier) {
            (Some(replay), _) if replay.origin == origin && !self.out_of_order => {
                replay.conclude(audit)
            }
            (Some(_), Some(carrier)) => check_through_spool(audit, backup, carrier, origin),
            _ => Replay::new(origin).conclude(audit),
        }
    }
}

/// An archive that was packed again by `tar` has its segments in any order.
fn check_through_spool(
    audit: &Arc<Audit>,
    backup: &StoredBackup,
    (archive, name): &(Archive, String),
    origin: Origin,
) -> Result<()> {
    // Named for a moment, since one that never has a name gets its mode from the umask.
    let file = Arc::new(tempfile::NamedTempFile::new().map_err(spool_failed)?.into_file());
    let places = Arc::default();
    let spool = Spool {
        audit: Arc::clone(audit),
        archive: *archive,
        origin,
        file: Arc::clone(&file),
        places: Arc::clone(&places),
        length: 0,
        wanted: false,
    };
    match backup.stream(name, Box::new(spool), audit.cancel_token()) {
        Ok(()) => {}
        Err(error @ (Error::Cancelled | Error::Io { action: SPOOLING, .. })) => return Err(error),
        Err(error) => {
            return audit.report(Problem::Archive { path: name.into(), reason: cause_of(&error) });
        }
    }
    let (mut replay, mut buffer) = (Replay::new(origin), Buffer::new());
    for (segment, range) in std::mem::take(&mut *lock(&places)) {
        replay.read(audit, segment, (&file, range), &mut buffer)?;
    }
    replay.conclude(audit)
}

const SPOOLING: &str = "keep WAL in a temporary file";

fn spool_failed(cause: io::Error) -> Error {
    Error::io(SPOOLING, cause)
}

/// Copies the needed segments into one file.
struct Spool {
    audit: Arc<Audit>,
    archive: Archive,
    origin: Origin,
    file: Arc<File>,
    /// For a segment of the wrong size, which is not copied, only the range's length counts.
    places: Arc<Mutex<BTreeMap<WalSegment, Range<u64>>>>,
    length: u64,
    wanted: bool,
}

impl MemberSink for Spool {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.wanted = false;
        let name = name_in(self.archive, member);
        let Some(segment) = name.and_then(|name| self.origin.needed(&self.audit, name)) else {
            return Ok(());
        };
        let mut places = lock(&self.places);
        if places.contains_key(&segment) {
            let path = Path::new(names::WAL_DIRECTORY).join(segment.to_string());
            return self.audit.report(Problem::Duplicate { path });
        }
        self.wanted = member.size() == segment.size().bytes();
        let start = if self.wanted { self.length } else { 0 };
        places.insert(segment, start..start + member.size());
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        if self.wanted {
            self.file.write_all(bytes).map_err(spool_failed)?;
            self.length += bytes.len() as u64;
        }
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
