//! Sends the files of a chain whose incremental backups can be read in any order. A file that needs
//! blocks from an archive of the full backup waits until that archive passes.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{Member, MemberKind, MemberSink, ReadBuffer, read_range};
use pgbase_core::{CancelToken, Result};
use pgbase_format::manifest::ChecksumAlgorithm;

use super::output::Output;
use crate::combine::chain::Chain;
use crate::combine::file_plan::{FilePlan, Reader};
use crate::combine::plan::BlockRun;
use crate::combine::spool::SpoolWriter;
use crate::combine::tree::incremental_name;
use crate::combine::{pages, visibility};
use crate::{lock, now};

/// Small enough to stay in the CPU's cache on its way through the stages.
const READ_SIZE: usize = 256 << 10;

/// The paths of the files that wait for the full backup.
pub(super) type Waiting = Arc<Mutex<BTreeSet<Vec<u8>>>>;

pub(super) struct Merger {
    chain: Arc<Chain>,
    output: Output,
    waiting: Waiting,
    cancel: CancelToken,
    buffer: ReadBuffer,
    current: Current,
}

#[expect(clippy::large_enum_variant, reason = "there is only one at a time")]
enum Current {
    Unused,
    /// `runs` are what is still to be taken from the member, of which `passed` bytes have come.
    Merging {
        changes: Reader,
        runs: VecDeque<BlockRun>,
        passed: u64,
    },
    /// A visibility map is kept whole, since mending reads it before it is sent.
    Spooling {
        path: Vec<u8>,
        writer: SpoolWriter,
    },
}

impl Merger {
    pub fn new(
        chain: &Arc<Chain>,
        output: &Output,
        waiting: &Waiting,
        cancel: &CancelToken,
    ) -> Self {
        Self {
            chain: Arc::clone(chain),
            output: output.clone(),
            waiting: Arc::clone(waiting),
            cancel: cancel.clone(),
            buffer: ReadBuffer::new(READ_SIZE),
            current: Current::Unused,
        }
    }

    /// Sends the file that the newest backup has at `stored`, or lets it wait.
    pub fn send(&mut self, stored: &[u8]) -> Result<()> {
        let plan = FilePlan::new(&self.chain, stored, &self.cancel)?;
        if plan.unsettled.is_some() {
            lock(&self.waiting).insert(plan.path);
            return Ok(());
        }
        if self.chain.has_page_checksums && !plan.is_vouched_for() {
            pages::check(&plan.path, &plan, &self.chain.metadata, &mut self.buffer)?;
        }
        let reader = self.begin_output(stored, plan)?;
        self.end_output(reader)
    }

    fn begin_output(&mut self, stored: &[u8], plan: FilePlan) -> Result<Reader> {
        let mtime = self.chain.newest().listed(stored).map_or_else(now, |listed| listed.mtime());
        let member = Member::file(&*plan.path, plan.size).with_mode(plan.mode).with_mtime(mtime);
        self.output.begin(&member)?;
        Ok(plan.into_reader(ChecksumAlgorithm::None))
    }

    fn end_output(&mut self, mut reader: Reader) -> Result<()> {
        copy_until(u64::MAX, &mut reader, &mut self.buffer, &mut self.output)?;
        reader.finish()?;
        self.output.end()
    }
}

/// Sends what `reader` has before the offset `end`.
fn copy_until(end: u64, reader: &mut Reader, buffer: &mut [u8], output: &mut Output) -> Result<()> {
    while !reader.is_done() && reader.position() < end {
        let room = (end - reader.position()).min(buffer.len() as u64) as usize;
        let count = reader.read(&mut buffer[..room])?;
        output.data(&buffer[..count])?;
    }
    Ok(())
}

/// Takes the full backup's members.
impl MemberSink for Merger {
    fn begin(&mut self, member: &Member) -> Result<()> {
        self.current = Current::Unused;
        if member.kind() != MemberKind::File || !lock(&self.waiting).remove(member.path()) {
            return Ok(());
        }
        let spool = self.chain.backups[0].spool.as_ref();
        if let Some(spool) = spool.filter(|_| visibility::is_map(member.path())) {
            let mut writer = spool.writer();
            writer.begin(member)?;
            self.current = Current::Spooling { path: member.path().into(), writer };
            return Ok(());
        }
        let stored = incremental_name(member.path());
        let mut plan = FilePlan::new(&self.chain, &stored, &self.cancel)?;
        let block_size = self.chain.metadata.control.block_size();
        let runs = plan.unsettled.take().map(|mut it| it.take_whole(member.size(), block_size));
        let changes = self.begin_output(&stored, plan)?;
        self.current =
            Current::Merging { changes, runs: runs.unwrap_or_default().into(), passed: 0 };
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        let (changes, runs, passed) = match &mut self.current {
            Current::Unused => return Ok(()),
            Current::Spooling { writer, .. } => return writer.data(bytes),
            Current::Merging { changes, runs, passed } => (changes, runs, passed),
        };
        let passing = *passed..*passed + bytes.len() as u64;
        *passed = passing.end;
        while let Some(run) = runs.front()
            && let Some(part) = run.within(passing.clone())
        {
            copy_until(part.to, changes, &mut self.buffer, &mut self.output)?;
            self.output
                .data(&bytes[(part.from - passing.start) as usize..][..part.len as usize])?;
            changes.skip(part.len);
            if part.end() < run.end() {
                break;
            }
            runs.pop_front();
        }
        Ok(())
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.current, Current::Unused) {
            Current::Unused => Ok(()),
            Current::Spooling { path, .. } => self.send(&incremental_name(&path)),
            Current::Merging { changes, .. } => self.end_output(changes),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
