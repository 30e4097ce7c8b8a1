//! Puts right what a server's incremental backup gets wrong after a truncation.
//!
//! A truncated relation can grow again by pages that no WAL mentions. The server sends neither them
//! nor the fact of the truncation, so a combiner fills them from the older backup. It can also leave
//! out blocks that were written since. So a file that is known to be truncated before the backup
//! starts is asked for whole, and one that shows only afterwards gets its empty pages as it passes.

mod mender;

use std::sync::Arc;

use astreamer::ErrorKind;
use pgbase_core::{Archive, BackupInfo, Error, ParentBackup, Result, StageFactory};
use pgbase_format::{ChangedBlocks, IncrementalHeader, RelationFile, TimelineHistory};

use super::incremental::main_forks;
use crate::summaries::{Summaries, lies_before};
use crate::{ClientError, Connection, Mode};
use mender::Mender;

const PURPOSE: &str = "the server's incremental backup can restore wrong rows, and mending it \
                       needs an SQL login";
const OPT_OUT: &str = "To take it unmended, use --no-mend-incremental (in a program, \
                       `mend_incremental(false)`).";

/// What is known of a backup that has not started yet.
pub(super) struct Mending {
    /// Where the role may log in. A session that stayed there would hold up `CREATE DATABASE` or
    /// `DROP DATABASE` for as long as the checkpoint takes.
    database: Vec<u8>,
    summaries: Summaries,
    block_size: u32,
    blocks_per_segment: u32,
}

impl Mending {
    /// Reads the summaries up to the last checkpoint. Call this before the backup's own, so that a
    /// role without SQL access does not cost one.
    pub fn prepare(peer: &Connection, parent: &mut ParentBackup) -> Result<Self> {
        let (mut sql, database) = peer.open_in_any_database(PURPOSE, OPT_OUT)?;
        sql.lift_timeouts()?;
        sql.compare_recovery_with(parent)?;
        let row = sql.query_one(
            "SELECT timeline_id, redo_lsn, database_block_size, blocks_per_segment
             FROM pg_catalog.pg_control_checkpoint(), pg_catalog.pg_control_init()",
        )?;
        let (history, redo) = (history(peer, parent, row.get(0)?)?, row.get(1)?);
        let mut summaries = Summaries::default();
        // The last checkpoint may be the parent's own.
        if lies_before(parent, &history, redo) {
            summaries.read_until(&mut sql, parent, &history, redo)?;
        }
        let (block_size, blocks_per_segment) = (row.get(2)?, row.get(3)?);
        Ok(Self { database, summaries, block_size, blocks_per_segment })
    }

    /// Whether the server may be left to send only part of `file`.
    pub fn may_build_on(&self, file: RelationFile) -> bool {
        !self.summaries.changes().may_have_cut(file, self.blocks_per_segment)
    }

    /// Reads the rest of the summaries, and returns the stage, if any file needs it.
    pub fn into_stage(
        mut self,
        peer: &Connection,
        parent: &ParentBackup,
        info: &BackupInfo,
    ) -> Result<Option<Box<StageFactory>>> {
        let files = main_forks(parent).map(|(file, _)| file);
        let partial: Vec<_> = files.filter(|file| self.may_build_on(*file)).collect();
        let history = history(peer, parent, info.start_timeline())?;
        let mut sql = peer.open_in_database(&self.database)?;
        sql.lift_timeouts()?;
        self.summaries.read_until(&mut sql, parent, &history, info.start_lsn())?;
        let rules = Arc::new(Rules {
            changes: self.summaries.into_changes(),
            block_size: self.block_size,
            blocks_per_segment: self.blocks_per_segment,
        });
        if !partial.into_iter().any(|file| rules.was_cut_inside(file)) {
            return Ok(None);
        }
        Ok(Some(Box::new(move |place, next| {
            Ok(match place.archive() {
                Archive::Wal => next,
                archive => Box::new(Mender::new(Arc::clone(&rules), archive, next)),
            })
        })))
    }
}

/// The history of `timeline`, as far back as `parent`. `peer` may be busy with the backup.
fn history(peer: &Connection, parent: &ParentBackup, timeline: u32) -> Result<TimelineHistory> {
    let mut text = Vec::new();
    if parent.first_range().timeline < timeline {
        text = peer.open_sibling(Mode::Replication)?.timeline_history(timeline)?;
    }
    TimelineHistory::parse(timeline, &text).map_err(Error::other)
}

/// For a backup that needs the stage, but whose files never come here.
pub(super) fn out_of_reach() -> Error {
    ClientError::refused_as(
        ErrorKind::Transient,
        "a table was truncated just before this backup, which the server gets wrong, and a backup \
         that the server keeps cannot be mended; remove what it wrote, and take the backup again",
    )
}

struct Rules {
    changes: ChangedBlocks,
    block_size: u32,
    blocks_per_segment: u32,
}

impl Rules {
    /// Whether a truncation left part of `file`. The server itself sends any other that was cut whole.
    fn was_cut_inside(&self, file: RelationFile) -> bool {
        let first = u64::from(file.segment) * u64::from(self.blocks_per_segment);
        let limit = self.changes.of(file.relation, file.fork).and_then(|changes| changes.limit());
        self.changes.may_have_cut(file, self.blocks_per_segment)
            && limit.is_some_and(|limit| u64::from(limit) > first)
    }

    /// The blocks, ascending, that `header` leaves to an older backup although they must be empty.
    fn stale_blocks(
        &self,
        file: RelationFile,
        header: &IncrementalHeader,
    ) -> Result<Vec<u32>, &'static str> {
        let Some(changes) = self.changes.of(file.relation, file.fork) else {
            return Ok(Vec::new());
        };
        let first = u64::from(file.segment) * u64::from(self.blocks_per_segment);
        let end = first + u64::from(header.truncation_length());
        let is_absent = |block: &u64| header.offset_of((block - first) as u32).is_none();
        let limit = changes.limit().map_or(end, |limit| first.max(limit.into()));
        let stale: Vec<u64> = (limit..end).filter(is_absent).collect();
        if !stale.is_empty() && changes.limit_is_doubtful() {
            return Err("its truncation lies so near a promotion that it may not have happened");
        }
        if changes.blocks(limit..end).any(|block| is_absent(&block.into())) {
            return Err("the server left out blocks that were written after a truncation");
        }
        Ok(stale.into_iter().map(|block| (block - first) as u32).collect())
    }
}

#[cfg(test)]
mod tests;
