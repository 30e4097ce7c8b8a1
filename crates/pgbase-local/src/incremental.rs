//! Decides, for each file of an incremental backup, which of its blocks go in.

use pgbase_client::{Connection, PriorManifest};
use pgbase_core::{BackupInfo, Error, Result};
use pgbase_format::manifest::{Checksum, FileList};
use pgbase_format::{ChangedBlocks, ControlFile, Fork, IncrementalHeader, RelationFile, WalRange};

use crate::data_dir::DataDir;

/// Enough for some thirty million files.
const MANIFEST_MEMORY_LIMIT: usize = 2 << 30;

/// The backup to build on.
pub(crate) struct Prior {
    /// Its relation files, whole or not, each under the name that it has in a cluster.
    files: FileList,
    wal: Vec<WalRange>,
}

impl Prior {
    pub fn read(
        manifest: PriorManifest,
        sql: &mut Connection,
        control: &ControlFile,
    ) -> Result<Self> {
        let mut files = FileList::new();
        let wal = manifest.read(sql, control.system_identifier(), |entry| {
            let (directory, name) = split(entry.path());
            if RelationFile::parse_incremental(entry.path()).is_some() {
                let name = &name[IncrementalHeader::NAME_PREFIX.len()..];
                files.push(&[directory, name].concat(), 0, 0, &Checksum::NONE);
            } else if entry.size().is_multiple_of(control.block_size().into()) {
                // A combiner would ignore the partial last block of any other.
                files.push(entry.path(), 0, 0, &Checksum::NONE);
            }
            if files.memory() > MANIFEST_MEMORY_LIMIT {
                let problem = "its files take more than 2 GiB of memory";
                return Err(pgbase_format::Error::invalid("backup manifest", problem));
            }
            Ok(())
        })?;
        files.sort().map_err(|path| {
            Error::other(format!("the prior manifest lists \"{}\" twice", path.escape_ascii()))
        })?;
        Ok(Self { files, wal })
    }

    /// Waits for the summarizer, and learns what changed until the start of the new backup.
    pub fn compare(
        self,
        sql: &mut Connection,
        data_dir: &DataDir,
        control: &ControlFile,
        info: &BackupInfo,
    ) -> Result<Increment> {
        let from = self.wal.iter().min_by_key(|range| (range.timeline, range.start));
        let history =
            data_dir.history(info.start_timeline(), from.map_or(1, |from| from.timeline))?;
        let changes = sql.changes_since(&self.wal, &history, info.start_lsn())?;
        let label_lines = from.map(|WalRange { timeline, start, .. }| {
            format!("INCREMENTAL FROM LSN: {start}\nINCREMENTAL FROM TLI: {timeline}\n")
        });
        Ok(Increment {
            prior_files: self.files,
            changes,
            block_size: control.block_size(),
            blocks_per_segment: control.blocks_per_segment(),
            label_lines: label_lines.unwrap_or_default(),
        })
    }
}

/// The directory with its slash, and the name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1))
}

/// The name under which some of the blocks of the file at `path` are stored.
pub(crate) fn incremental_name(path: &[u8]) -> Vec<u8> {
    let (directory, name) = split(path);
    [directory, IncrementalHeader::NAME_PREFIX.as_bytes(), name].concat()
}

pub(crate) struct Increment {
    prior_files: FileList,
    changes: ChangedBlocks,
    block_size: u32,
    blocks_per_segment: u32,
    /// What the label gains.
    pub label_lines: String,
}

impl Increment {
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
        let limit = changes.and_then(|changes| changes.limit());
        if !(1..=per_segment.into()).contains(&length)
            || !size.is_multiple_of(self.block_size.into())
            || limit.is_some_and(|limit| u64::from(limit) < first + u64::from(per_segment))
            || self.changes.replaced_database_of(file.relation)
            || self.prior_files.find(path).is_none()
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
