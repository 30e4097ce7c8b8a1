//! Joins one timeline's segment to the next segment in another timeline's file.
//!
//! The two can be fed in either order, so each side is summed up alone and they are joined at the verdict.

use super::page::{Identity, Opening};
use super::record::{Digested, Record};
use super::{WalFault, WalFaultKind};
use crate::{Lsn, WalSegment};

/// Where a sound chain stood at the end of a segment.
#[derive(Clone, Debug)]
pub(super) struct Tail {
    pub(super) segment: WalSegment,
    pub(super) identity: Identity,
    /// The end of the last whole record.
    pub(super) sound_to: u64,
    pub(super) last_record: Option<u64>,
    pub(super) unfinished: Option<Record>,
}

/// What a timeline's first segment holds before its first whole record.
#[derive(Clone, Debug)]
pub(super) struct Head {
    pub(super) segment: WalSegment,
    pub(super) identity: Identity,
    pub(super) opening: Opening,
    /// The end of a record that began in an earlier segment.
    pub(super) rest: Digested,
    /// Where the first whole record may begin, once `rest` is complete.
    pub(super) end: Option<u64>,
    /// Where that record says that its predecessor starts.
    pub(super) link: Option<u64>,
}

impl Head {
    /// Checks the record that crosses from `tail`, if one does, and the link across the boundary.
    /// `note` gets the first bytes of that record, if it is sound.
    pub(super) fn join(&self, tail: &Tail, note: impl FnOnce(&[u8])) -> Result<(), WalFault> {
        let fault = |kind| WalFault::new(self.segment, self.segment.start().0, kind);
        let check_link = |link: Option<u64>, target: Option<u64>| match (link, target) {
            (Some(link), Some(target)) if link != target => {
                Err(WalFaultKind::RecordLink(Lsn(link)))
            }
            _ => Ok(()),
        };
        self.identity.follows(tail.identity).map_err(fault)?;
        let last_record = match (&tail.unfinished, self.opening) {
            (None, Opening::Record) | (_, Opening::Overwrite) => tail.last_record,
            (Some(record), Opening::Rest(_)) if record.missing() == self.rest.size() => {
                let joined = record.clone().join(&self.rest, note);
                joined
                    .and_then(|joined| check_link(Some(joined.previous), tail.last_record))
                    .map_err(|kind| WalFault::new(tail.segment, record.start, kind))?;
                Some(record.start)
            }
            _ => return Err(fault(WalFaultKind::Continuation)),
        };
        check_link(self.link, last_record).map_err(fault)
    }
}
