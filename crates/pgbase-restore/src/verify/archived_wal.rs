//! Checks the WAL that a tar backup holds.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, read_range};
use pgbase_core::{Archive, Error, Result, names};
use pgbase_format::WalSegment;

use super::audit::Audit;
use super::contents::Buffer;
use super::wal::{Need, Replay, WalOrigin, is_segment_name};
use super::{Problem, outage};
use crate::{StoredBackup, lock};

/// The name of `member` inside `pg_wal`, if it looks like a segment.
pub(super) fn name_in(archive: Archive, member: &Member) -> Option<&[u8]> {
    let name = match archive {
        Archive::Wal => member.path(),
        _ => names::below(names::WAL_DIRECTORY, member.path())?,
    };
    (member.kind() == MemberKind::File && is_segment_name(name)).then_some(name)
}

fn need(audit: &Audit, size_of_a_segment: impl FnOnce() -> Option<u64>) -> Need {
    let origin = WalOrigin::of(audit, size_of_a_segment);
    Need { ranges: audit.manifest.wal_ranges().to_vec(), origin, is_own: true }
}

fn report(audit: &Audit, replay: Replay) -> Result<()> {
    replay.conclude().into_iter().try_for_each(|problem| audit.report(problem))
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
        let replay = self.replay.get_or_insert_with(|| Replay::new(need(audit, || Some(size))));
        let Some(segment) = replay.need.segment(name) else { return false };
        self.out_of_order |= self.last.insert(segment.timeline(), segment) >= Some(segment);
        !self.out_of_order && replay.begin(segment, size)
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        if let Some(replay) = &mut self.replay {
            replay.feed(bytes);
        }
    }

    /// Reports on the WAL of `carrier`, which is read again if the first reading was of no use.
    pub fn conclude(
        self,
        audit: &Arc<Audit>,
        backup: &StoredBackup,
        carrier: Option<&(Archive, String)>,
    ) -> Result<()> {
        let assumed = self.replay.as_ref().map(|replay| replay.need.origin);
        let need = need(audit, || Some(assumed?.segment_size.bytes()));
        match (self.replay, carrier) {
            (Some(replay), _) if replay.need == need && !self.out_of_order => report(audit, replay),
            (Some(_), Some(carrier)) => check_through_spool(audit, backup, carrier, need),
            _ => report(audit, Replay::new(need)),
        }
    }
}

/// An archive that was packed again by `tar` has its segments in any order.
fn check_through_spool(
    audit: &Arc<Audit>,
    backup: &StoredBackup,
    (archive, name): &(Archive, String),
    need: Need,
) -> Result<()> {
    // Named for a moment, since one that never has a name gets its mode from the umask.
    let file = Arc::new(tempfile::NamedTempFile::new().map_err(spool_failed)?.into_file());
    let places = Arc::default();
    let spool = Spool {
        audit: Arc::clone(audit),
        archive: *archive,
        need: need.clone(),
        file: Arc::clone(&file),
        places: Arc::clone(&places),
        length: 0,
        wanted: false,
    };
    match backup.stream(name, Box::new(spool), audit.cancel_token()) {
        Ok(()) => {}
        Err(error @ Error::Io { action: SPOOLING, .. }) => return Err(error),
        Err(error) => {
            let reason = outage::damage(&backup.name().join(name), error)?;
            return audit.report(Problem::Archive { path: name.into(), reason });
        }
    }
    let (mut replay, mut buffer) = (Replay::new(need), Buffer::new());
    for (segment, range) in std::mem::take(&mut *lock(&places)) {
        replay.read(segment, (&file, range), &mut buffer, audit.cancel_token())?;
    }
    report(audit, replay)
}

pub(super) const SPOOLING: &str = "keep WAL in a temporary file";

fn spool_failed(cause: io::Error) -> Error {
    Error::io(SPOOLING, cause)
}

/// Copies the needed segments into one file.
struct Spool {
    audit: Arc<Audit>,
    archive: Archive,
    need: Need,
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
        let Some(segment) = name.and_then(|name| self.need.segment(name)) else {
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
