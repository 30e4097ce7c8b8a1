//! Checks the WAL that a tar backup holds.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;

use astreamer::{MemberKind, TarReader};
use pgbase_core::check::RecoveryCheck;
use pgbase_core::{CancelToken, Error, Result, names};
use pgbase_format::WalSegment;

use super::verification::Verification;
use super::wal::WalOrigin;
use super::{Problem, outage};
use crate::spool::Spool;
use crate::stored::Object;

/// Checks the WAL of an archive as it passes, which works if it comes in order.
#[derive(Default)]
pub(super) struct ArchivedWal {
    /// The check starts at the first segment, with what is known of the cluster by then.
    check: Option<(WalOrigin, RecoveryCheck)>,
    /// The last segment of each timeline so far.
    last: BTreeMap<u32, WalSegment>,
    is_out_of_order: bool,
}

impl ArchivedWal {
    /// Whether the contents of the segment called `name` are wanted.
    pub fn begin(&mut self, verification: &Verification, name: &[u8], size: u64) -> bool {
        let (_, check) = self.check.get_or_insert_with(|| {
            let origin = WalOrigin::of(verification, || Some(size));
            (origin, origin.check(verification.manifest.wal_ranges()))
        });
        let Some(segment) = check.needed_segment(name) else { return false };
        self.is_out_of_order |= self.last.insert(segment.timeline(), segment) >= Some(segment);
        !self.is_out_of_order && check.begin(name, size)
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        if let Some((_, check)) = &mut self.check {
            check.feed(bytes);
        }
    }

    /// Reports on the WAL of `carrier`. That is read again if its segments were out of order, as
    /// after repacking with `tar`, or if the control file belies what was assumed of the cluster.
    pub fn conclude(self, verification: &Verification, carrier: Option<&Object>) -> Result<()> {
        let assumed = self.check.as_ref().map(|(origin, _)| *origin);
        let origin = WalOrigin::of(verification, || Some(assumed?.segment_size.bytes()));
        let mut check = origin.check(verification.manifest.wal_ranges());
        match (self.check, carrier) {
            (Some(first), _) if first.0 == origin && !self.is_out_of_order => check = first.1,
            (Some(_), Some((archive, name))) => {
                let (stored, cancel) = (verification.backup.stored(), verification.cancel_token());
                let outcome = stored.tar_reader(name, cancel).and_then(|tar| {
                    let report = |problem| verification.report(problem);
                    check_out_of_order(
                        tar,
                        |path| archive.segment_name(path),
                        &mut check,
                        report,
                        cancel,
                    )
                });
                match outcome {
                    Ok(()) => {}
                    Err(error @ Error::Io { action: SPOOLING, .. }) => return Err(error),
                    Err(error) => return outage::report_archive(verification, name, error),
                }
            }
            _ => {}
        }
        check.problems().into_iter().try_for_each(|it| verification.report(Problem::of_wal(it)))
    }
}

pub(super) const SPOOLING: &str = "keep WAL in a temporary file";

fn spool_failed(error: Error) -> Error {
    match error {
        Error::Io { cause, .. } => Error::io(SPOOLING, cause),
        error => error,
    }
}

/// Copies the needed segments of `tar` into a spool, and gives them to `check` in order.
/// `segment_name` finds a segment's name in a member's path.
pub(super) fn check_out_of_order(
    mut tar: TarReader,
    segment_name: impl Fn(&[u8]) -> Option<&[u8]>,
    check: &mut RecoveryCheck,
    mut report: impl FnMut(Problem) -> Result<()>,
    cancel: &CancelToken,
) -> Result<()> {
    let spool = Spool::create(&pgbase_core::spool::default_directory()).map_err(spool_failed)?;
    let mut places = BTreeMap::new();
    while let Some(member) = tar.next_member()? {
        let name = segment_name(member.path()).filter(|_| member.kind() == MemberKind::File);
        let Some(segment) = name.and_then(|name| check.needed_segment(name)) else { continue };
        let Entry::Vacant(place) = places.entry(segment) else {
            let path = Path::new(names::WAL_DIRECTORY).join(segment.to_string());
            report(Problem::Duplicate { path })?;
            continue;
        };
        let mut pieces = Vec::new();
        // Of a file of any other size, only that size counts.
        if member.size() == segment.size().bytes() {
            tar.read_contents(|bytes| {
                pieces.push((spool.keep(bytes).map_err(spool_failed)?, bytes.len()));
                Ok(())
            })?;
        }
        place.insert((member.size(), pieces));
    }
    let mut buffer = Vec::new();
    for (segment, (size, pieces)) in places {
        check.begin(segment.to_string().as_bytes(), size);
        for (piece, length) in pieces {
            cancel.check()?;
            buffer.resize(length, 0);
            piece.read(0, &mut buffer).map_err(spool_failed)?;
            check.feed(&buffer);
        }
    }
    Ok(())
}
