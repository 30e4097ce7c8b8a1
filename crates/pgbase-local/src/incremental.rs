//! Decides, for each file of an incremental backup, which of its blocks go in.

use std::sync::{Arc, Mutex};

use pgbase_core::{BackupInfo, ParentBackup, Result};
use pgbase_format::{ChangedBlocks, ControlFile, Fork, IncrementalHeader, RelationFile, WalRange};

use crate::data_dir::DataDir;
use crate::lock;
use crate::server::Server;

pub(crate) struct Increment {
    parent: Arc<ParentBackup>,
    changes: ChangedBlocks,
    block_size: u32,
    blocks_per_segment: u32,
}

impl Increment {
    /// Waits for the summarizer, and learns what changed until the start of the new backup.
    pub fn new(
        parent: Arc<ParentBackup>,
        server: &Mutex<Server>,
        data_dir: &DataDir,
        control: &ControlFile,
        info: &BackupInfo,
    ) -> Result<Self> {
        let history = data_dir.history(info.start_timeline(), parent.first_range().timeline)?;
        Ok(Self {
            changes: lock(server).connection.changes_since(&parent, &history, info.start_lsn())?,
            parent,
            block_size: control.block_size(),
            blocks_per_segment: control.blocks_per_segment(),
        })
    }

    /// What the label gains.
    pub fn label_lines(&self) -> String {
        let WalRange { timeline, start, .. } = self.parent.first_range();
        format!("INCREMENTAL FROM LSN: {start}\nINCREMENTAL FROM TLI: {timeline}\n")
    }

    /// Whether the parent has blocks for `path`. A combiner would ignore a partial last block.
    fn is_in_parent(&self, path: &[u8]) -> bool {
        self.parent.file(path).is_some_and(|file| {
            file.path() != path || file.size().is_multiple_of(self.block_size.into())
        })
    }

    /// The blocks to take from the file at `path`, now `size` bytes long; `None` to take all of it.
    ///
    /// Maps go whole, because WAL misses changes to both kinds, and they are small. So does a
    /// segment that a truncation may have reached. That leaves no older page for a combiner to put
    /// where the table has since grown by empty ones, now or in a later backup, and it makes the
    /// order of summaries, and a truncation that never happened, harmless.
    pub fn blocks_of(&self, path: &[u8], size: u64) -> Option<IncrementalHeader> {
        let file = RelationFile::parse(path).filter(|file| file.fork == Fork::Main)?;
        let (length, per_segment) = (size / u64::from(self.block_size), self.blocks_per_segment);
        let first = u64::from(file.segment) * u64::from(per_segment);
        let changes = self.changes.of(file.relation, file.fork);
        if !(1..=per_segment.into()).contains(&length)
            || !size.is_multiple_of(self.block_size.into())
            || self.changes.may_have_cut(file, per_segment)
            || self.changes.replaced_database_of(file.relation)
            || !self.is_in_parent(path)
        {
            return None;
        }
        let changed = changes.into_iter().flat_map(|changes| changes.blocks(first..first + length));
        let blocks: Vec<u32> = changed.map(|block| (u64::from(block) - first) as u32).collect();
        if blocks.len() as u64 * 10 > length * 9 {
            return None;
        }
        IncrementalHeader::new(blocks, length as u32, self.block_size, per_segment).ok()
    }
}
