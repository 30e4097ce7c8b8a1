//! Adds to a server's incremental files the empty pages that it leaves out.
//!
//! After a truncation, a relation can grow again by pages that no WAL mentions. The server sends
//! neither them nor the fact of the truncation, so a combiner fills them from the older backup.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use astreamer::{Member, MemberKind, MemberSink, read_range};
use pgbase_core::{Archive, BackupInfo, Error, Result, StageFactory};
use pgbase_format::{
    ChangedBlocks, Fork, ForkChanges, IncrementalHeader, RelationFile, TimelineHistory, WalRange,
};

use crate::{ClientError, Connection, Mode};

/// As long as the largest block.
static ZEROS: [u8; 64 << 10] = [0; 64 << 10];
const PAGE_HEADER: u32 = 24;

/// What is needed to mend a backup that has not started yet.
pub(super) struct Mending {
    sql: Connection,
    prior: Vec<WalRange>,
}

impl Mending {
    /// Call this before the checkpoint, so that a role without SQL access does not cost one.
    pub fn prepare(peer: &Connection, prior: Vec<WalRange>) -> Result<Self> {
        let mut sql = peer.open_sibling(Mode::Sql)?;
        sql.lift_timeouts()?;
        Ok(Self { sql, prior })
    }

    pub fn into_stage(mut self, info: &BackupInfo) -> Result<Box<StageFactory>> {
        let timeline = info.start_timeline();
        let text = match self.prior.iter().all(|range| range.timeline == timeline) || timeline == 1
        {
            true => Vec::new(),
            false => self.sql.open_sibling(Mode::Replication)?.timeline_history(timeline)?,
        };
        let history = TimelineHistory::parse(timeline, &text).map_err(Error::other)?;
        let changes = self.sql.changes_since(&self.prior, &history, info.start_lsn())?;
        let mut setting = |name: &str| {
            let query = format!("SELECT setting FROM pg_catalog.pg_settings WHERE name = '{name}'");
            self.sql.query_one(query)?.get::<u32>(0)
        };
        let rules = Arc::new(Rules {
            changes,
            block_size: setting("block_size")?,
            blocks_per_segment: setting("segment_size")?,
            misses_cleared_bits: !matches!(setting("server_version_num")?, 170_011..180_000 | 180_006..),
        });
        Ok(Box::new(move |place, next| {
            Ok(match place.archive() {
                Archive::Wal => next,
                archive => Box::new(Mender::new(Arc::clone(&rules), archive, next)),
            })
        }))
    }
}

/// Tells a caller who did not ask for mending why an SQL login was tried, and how to do without.
pub(super) fn explain_default(error: Error) -> Error {
    const ADVICE: &str = "mending an incremental backup needs an SQL login; \
                          allow one, or turn this off with `mend_incremental(false)`";
    match error.downcast_ref::<ClientError>() {
        Some(ClientError::Server(cause)) => ClientError::Server(cause.with_advice(ADVICE)).into(),
        Some(cause) if !cause.is_transient() => {
            ClientError::refused(format_args!("{cause}\nHINT: {ADVICE}"))
        }
        _ => error,
    }
}

struct Rules {
    changes: ChangedBlocks,
    block_size: u32,
    blocks_per_segment: u32,
    /// Whether the server's summaries omit visibility map pages whose bits were cleared.
    misses_cleared_bits: bool,
}

impl Rules {
    /// The blocks, ascending, that `header` leaves to an older backup although they must be empty.
    fn stale_blocks(
        &self,
        file: RelationFile,
        header: &IncrementalHeader,
    ) -> Result<Vec<u32>, &'static str> {
        let first = u64::from(file.segment) * u64::from(self.blocks_per_segment);
        let end = first + u64::from(header.truncation_length());
        let is_absent = |block: &u64| header.offset_of((block - first) as u32).is_none();
        let changes = self.changes.of(file.relation, file.fork);
        let limit =
            changes.and_then(ForkChanges::limit).map_or(end, |limit| first.max(limit.into()));
        let mut stale: Vec<u64> = (limit..end).filter(is_absent).collect();
        if file.fork == Fork::Visibility {
            // An empty page of the map is always right; it only costs a vacuum.
            let pages = self.outdated_map_pages(file, first..limit.min(end));
            stale.splice(..0, pages.filter(is_absent));
        } else if let Some(changes) = changes.filter(|_| !stale.is_empty()) {
            if changes.limit_is_doubtful() {
                return Err(
                    "its truncation lies so near a promotion that it may not have happened",
                );
            }
            if changes.blocks(limit..end).any(|block| is_absent(&block.into())) {
                return Err("the server left out blocks that were written after a truncation");
            }
        }
        Ok(stale.into_iter().map(|block| (block - first) as u32).collect())
    }

    /// Those of `pages` that may have changed with their table, unknown to the summaries.
    fn outdated_map_pages(
        &self,
        map: RelationFile,
        pages: Range<u64>,
    ) -> impl Iterator<Item = u64> {
        let table = self.changes.of(map.relation, Fork::Main);
        // Two bits for each block of the table.
        let span = u64::from(self.block_size - PAGE_HEADER) * 4;
        pages.filter(move |page| {
            let blocks = page * span..(page + 1) * span;
            table.is_some_and(|table| {
                table.limit().is_some_and(|limit| u64::from(limit) < blocks.end)
                    || (self.misses_cleared_bits && table.blocks(blocks).next().is_some())
            })
        })
    }

    fn may_concern(&self, file: RelationFile) -> bool {
        let limit = self.changes.of(file.relation, file.fork).and_then(ForkChanges::limit);
        limit.is_some() || file.fork == Fork::Visibility
    }
}

enum State {
    Passing,
    /// The member is held back, since its new size depends on its header.
    Header {
        member: Member,
        file: RelationFile,
        bytes: Vec<u8>,
    },
    /// Each block of zeros is due after so many bytes of the server's blocks.
    Blocks {
        passed: u64,
        zeros_at: VecDeque<u64>,
    },
}

struct Mender {
    rules: Arc<Rules>,
    prefix: String,
    state: State,
    next: Box<dyn MemberSink>,
}

impl Mender {
    fn new(rules: Arc<Rules>, archive: Archive, next: Box<dyn MemberSink>) -> Self {
        Self { rules, prefix: archive.path_prefix(), state: State::Passing, next }
    }

    /// Takes what belongs to the header from `input`, and sends the new header once it is whole.
    fn take_header(&mut self, input: &mut &[u8]) -> Result<()> {
        let State::Header { member, file, bytes } = &mut self.state else { return Ok(()) };
        let Rules { block_size, blocks_per_segment, .. } = *self.rules;
        let mut fill_to = |bytes: &mut Vec<u8>, length: usize| {
            let wanted = length.saturating_sub(bytes.len()).min(input.len());
            bytes.extend_from_slice(input.split_off(..wanted).unwrap_or_default());
            bytes.len() >= length
        };
        let unusable = |cause| cannot_mend(&self.prefix, member, cause);
        let malformed = |cause: pgbase_format::Error| unusable(cause.to_string());
        if !fill_to(bytes, IncrementalHeader::PREFIX_SIZE) {
            return Ok(());
        }
        let size = IncrementalHeader::size_from_prefix(bytes, block_size, blocks_per_segment);
        if !fill_to(bytes, size.map_err(malformed)? as usize) {
            return Ok(());
        }
        let old =
            IncrementalHeader::parse(bytes, block_size, blocks_per_segment).map_err(malformed)?;
        if old.file_size() != member.size() {
            return Err(unusable("its size does not fit its header".into()));
        }
        let stale = self.rules.stale_blocks(*file, &old).map_err(|why| unusable(why.into()))?;
        let place = |block: &u32| old.blocks().partition_point(|sent| sent < block) as u64;
        let zeros_at = stale.iter().map(|block| place(block) * u64::from(block_size)).collect();
        let mut blocks = [old.blocks(), &stale].concat();
        blocks.sort();
        let new =
            IncrementalHeader::new(blocks, old.truncation_length(), block_size, blocks_per_segment)
                .map_err(malformed)?;
        self.next.begin(&member.clone().with_size(new.file_size()))?;
        self.state = State::Blocks { passed: 0, zeros_at };
        self.next.data(&new.encode())
    }
}

fn cannot_mend(prefix: &str, member: &Member, cause: String) -> Error {
    ClientError::refused(format_args!(
        "cannot mend \"{prefix}{}\": {cause}; take a full backup, or a local incremental one",
        member.path().escape_ascii()
    ))
}

impl MemberSink for Mender {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let path = [self.prefix.as_bytes(), member.path()].concat();
        match RelationFile::parse_incremental(&path) {
            Some(file) if member.kind() == MemberKind::File && self.rules.may_concern(file) => {
                self.state = State::Header { member: member.clone(), file, bytes: Vec::new() };
                Ok(())
            }
            _ => self.next.begin(member),
        }
    }

    fn data(&mut self, mut input: &[u8]) -> Result<()> {
        self.take_header(&mut input)?;
        if let State::Blocks { passed, zeros_at } = &mut self.state {
            let end = *passed + input.len() as u64;
            while let Some(due) = zeros_at.pop_front_if(|due| *due <= end) {
                let before = input.split_off(..(due - *passed) as usize).unwrap_or_default();
                self.next.data(before)?;
                self.next.data(&ZEROS[..self.rules.block_size as usize])?;
                *passed = due;
            }
            *passed = end;
        }
        if input.is_empty() { Ok(()) } else { self.next.data(input) }
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        match self.state {
            State::Passing => self.next.data_from(file, range),
            _ => read_range(file, range, |bytes| self.data(bytes)),
        }
    }

    fn end(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.state, State::Passing) {
            State::Header { member, .. } => {
                Err(cannot_mend(&self.prefix, &member, "it ends inside its header".into()))
            }
            _ => self.next.end(),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.next.finish()
    }
}

#[cfg(test)]
mod tests;
