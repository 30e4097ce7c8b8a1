//! Which blocks changed between two backups, from a server's WAL summaries.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::{Error, Fork, Lsn, Relation, RelationFile, Result, WalRange};

/// Forks and groups of 64 blocks, at some 30 bytes each: a change in every group of 16 TB.
const MAX_ENTRIES: usize = if cfg!(test) { 1000 } else { 32 << 20 };

/// The summaries to merge for one range of WAL, oldest first; or else the first stretch of it that
/// none of `available` covers. A summary that only touches the range is not among them.
pub fn summaries_covering(
    range: &WalRange,
    available: &[WalRange],
) -> Result<Vec<WalRange>, WalRange> {
    let overlaps = |summary: &&WalRange| {
        summary.timeline == range.timeline
            && summary.start.max(range.start) < summary.end.min(range.end)
    };
    let mut summaries: Vec<_> = available.iter().filter(overlaps).copied().collect();
    summaries.sort_unstable_by_key(|summary| (summary.start, summary.end));
    let gap = |start: Lsn, end: Lsn| Err(WalRange::new(range.timeline, start, end));
    let mut covered = range.start;
    for summary in &summaries {
        if summary.start > covered && !is_segment_header(covered, summary.start) {
            return gap(covered, summary.start);
        }
        covered = covered.max(summary.end);
    }
    if covered < range.end { gap(covered, range.end) } else { Ok(summaries) }
}

/// A timeline that begins with a segment has no summary for that segment's header.
fn is_segment_header(start: Lsn, end: Lsn) -> bool {
    const SMALLEST_SEGMENT: u64 = 1 << 20;
    const HEADER_SIZE: u64 = 40;
    start.0.is_multiple_of(SMALLEST_SEGMENT) && end.0 - start.0 <= HEADER_SIZE
}

/// What happened to one fork of a relation. Blocks are counted from the start of the fork.
#[derive(Clone, Debug, Default)]
pub struct ForkChanges {
    limit: Option<u32>,
    limit_is_doubtful: bool,
    /// Bit `b % 64` of the word at `b / 64` stands for block `b`.
    words: BTreeMap<u32, u64>,
}

impl ForkChanges {
    /// The shortest length, in blocks, that the fork was cut to; 0 if it was created or dropped.
    /// Nothing from there on may come from an earlier backup, whether or not it is among the
    /// [`blocks`](Self::blocks): a server can add empty pages without any WAL.
    pub fn limit(&self) -> Option<u32> {
        self.limit
    }

    /// Whether a truncation may never have happened. See [`ChangedBlocks::doubt_limits`].
    pub fn limit_is_doubtful(&self) -> bool {
        self.limit_is_doubtful
    }

    /// The blocks in `range` that were written and not cut off afterwards, ascending.
    pub fn blocks(&self, range: Range<u64>) -> impl Iterator<Item = u32> + '_ {
        let first = u32::try_from(range.start / 64).unwrap_or(u32::MAX);
        let all = self.words.range(first..).flat_map(|(&index, &word)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| index * 64 + rest.trailing_zeros())
        });
        all.skip_while(move |&block| u64::from(block) < range.start)
            .take_while(move |&block| u64::from(block) < range.end)
    }

    fn forget_from(&mut self, limit: u32) {
        self.words.split_off(&limit.div_ceil(64));
        if let Some(word) = self.words.get_mut(&(limit / 64)) {
            *word &= (1 << (limit % 64)) - 1;
        }
    }
}

/// The contents of one WAL summary, or of several that were [merged](Self::merge).
///
/// It takes about 1 GiB at most, and fails with [`Error::Invalid`] beyond that.
#[derive(Clone, Debug, Default)]
pub struct ChangedBlocks {
    forks: BTreeMap<(Relation, Fork), ForkChanges>,
    entries: usize,
}

impl ChangedBlocks {
    /// No changes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Enters a written block of one summary. Blocks and limits may come in any order.
    pub fn add_block(&mut self, relation: Relation, fork: Fork, block: u32) -> Result<()> {
        self.edit(relation, fork, |changes| {
            *changes.words.entry(block / 64).or_default() |= 1 << (block % 64);
        })
    }

    /// Enters a limit block of one summary. That summary's own blocks came after it, and stay.
    pub fn add_limit(&mut self, relation: Relation, fork: Fork, limit: u32) -> Result<()> {
        self.edit(relation, fork, |changes| {
            changes.limit = Some(changes.limit.map_or(limit, |known| known.min(limit)));
        })
    }

    /// Marks a summary that reaches the point where its timeline was left. A standby summarizes
    /// ahead of its replay, so such a summary can hold truncations from beyond that point.
    pub fn doubt_limits(&mut self) {
        for changes in self.forks.values_mut() {
            changes.limit_is_doubtful = changes.limit.is_some();
        }
    }

    /// Adds the summary of `later` WAL, whose truncations cut off the blocks known so far.
    pub fn merge(&mut self, later: Self) -> Result<()> {
        later.forks.into_iter().try_for_each(|((relation, fork), later)| {
            self.edit(relation, fork, |changes| {
                if let Some(limit) = later.limit {
                    changes.forget_from(limit);
                    changes.limit = Some(changes.limit.map_or(limit, |known| known.min(limit)));
                    changes.limit_is_doubtful |= later.limit_is_doubtful;
                }
                for (index, word) in later.words {
                    *changes.words.entry(index).or_default() |= word;
                }
            })
        })
    }

    /// What happened to a fork, if anything did.
    pub fn of(&self, relation: Relation, fork: Fork) -> Option<&ForkChanges> {
        self.forks.get(&(relation, fork))
    }

    /// Whether a truncation may have reached `file`, or a file of the same fork before it.
    pub fn may_have_cut(&self, file: RelationFile, blocks_per_segment: u32) -> bool {
        let end = (u64::from(file.segment) + 1) * u64::from(blocks_per_segment);
        let limit = self.of(file.relation, file.fork).and_then(ForkChanges::limit);
        limit.is_some_and(|limit| u64::from(limit) < end)
    }

    /// Whether the directory that holds `relation` was made or removed as a whole, which WAL does
    /// not record block by block.
    pub fn replaced_database_of(&self, relation: Relation) -> bool {
        self.of(Relation { number: 0, ..relation }, Fork::Main).is_some()
    }

    fn edit(
        &mut self,
        relation: Relation,
        fork: Fork,
        edit: impl FnOnce(&mut ForkChanges),
    ) -> Result<()> {
        /// A fork's first word costs it a whole node of a tree.
        const ENTRIES_PER_FORK: usize = 8;
        let changes = self.forks.entry((relation, fork)).or_insert_with(|| {
            self.entries += ENTRIES_PER_FORK;
            ForkChanges::default()
        });
        self.entries -= changes.words.len();
        edit(changes);
        self.entries += changes.words.len();
        if self.entries > MAX_ENTRIES {
            let reason = "they list more changes than fit in 1 GiB; take a full backup";
            return Err(Error::invalid("WAL summaries", reason));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_segments_header_may_lack_a_summary() {
        let covers = |start, first| {
            let range = |start| WalRange::new(2, Lsn(start), Lsn(9 << 20));
            summaries_covering(&range(start), &[range(first)]).is_ok()
        };
        assert!(covers(1 << 20, (1 << 20) + 40));
        assert!(!covers(1 << 20, (1 << 20) + 64) && !covers(4096, 4096 + 40));
    }

    #[test]
    fn changes_past_the_limit_are_refused() {
        let relation = crate::RelationFile::parse(b"base/1/2").unwrap().relation;
        let mut changes = ChangedBlocks::new();
        let mut add = |group: usize| changes.add_block(relation, Fork::Main, 64 * group as u32);
        (0..MAX_ENTRIES / 2).try_for_each(&mut add).unwrap();
        let error = (0..MAX_ENTRIES).try_for_each(add).unwrap_err();
        assert!(error.to_string().contains("more changes than fit"), "{error}");
    }
}
