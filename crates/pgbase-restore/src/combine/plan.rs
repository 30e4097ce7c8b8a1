//! Which backup each byte of one output file comes from. No I/O happens here.

use std::ops::Range;

use pgbase_format::IncrementalHeader;

/// Bytes that are adjacent both in the output and in the input that supplies them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Run {
    /// The offset in the output.
    pub to: u64,
    /// The offset in the input.
    pub from: u64,
    pub len: u64,
}

impl Run {
    pub fn in_place(range: Range<u64>) -> Self {
        Self { to: range.start, from: range.start, len: range.end - range.start }
    }

    pub fn source(&self) -> Range<u64> {
        self.from..self.from + self.len
    }

    pub fn end(&self) -> u64 {
        self.to + self.len
    }

    /// The part of the run that is read from within `source`, if there is one.
    pub fn within(&self, source: Range<u64>) -> Option<Self> {
        let (from, end) = (source.start.max(self.from), source.end.min(self.source().end));
        (from < end).then(|| Self { to: self.to + (from - self.from), from, len: end - from })
    }
}

/// Settles the blocks of one file as its versions are shown to it, newest first.
///
/// Each version is asked for ascending offsets and no block twice, so it can be a stream.
#[derive(Debug)]
pub(super) struct Planner {
    block_size: u64,
    /// The blocks that an older version may yet supply, ascending. Those never supplied are zeros.
    open: Vec<Range<u32>>,
}

impl Planner {
    pub fn new(blocks: u32, block_size: u32) -> Self {
        let open = (blocks > 0).then_some(0..blocks).into_iter().collect();
        Self { block_size: block_size.into(), open }
    }

    /// Whether no older version can matter.
    pub fn is_settled(&self) -> bool {
        self.open.is_empty()
    }

    /// What an incremental file supplies.
    ///
    /// Its truncation length binds all older versions, wherever in the chain it stands. Otherwise
    /// rows that were deleted and cut off would return when the file has grown again.
    pub fn take_incremental(&mut self, header: &IncrementalHeader) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        let mut held = header.offsets().peekable();
        let mut still_open = Vec::new();
        let mut leave_open = |start: u32, end: u32| {
            let end = end.min(header.truncation_length());
            still_open.extend((start < end).then_some(start..end));
        };
        for Range { mut start, end } in self.open.drain(..) {
            while let Some((block, from)) = held.next_if(|&(block, _)| block < end) {
                if block < start {
                    continue;
                }
                leave_open(start, block);
                start = block + 1;
                let to = u64::from(block) * self.block_size;
                match runs.last_mut() {
                    // Adjacent blocks are adjacent in the incremental file too.
                    Some(run) if run.end() == to => run.len += self.block_size,
                    _ => runs.push(Run { to, from, len: self.block_size }),
                }
            }
            leave_open(start, end);
        }
        self.open = still_open;
        runs
    }

    /// What a whole file of `size` bytes supplies. A partial last block counts for nothing.
    pub fn take_whole(self, size: u64) -> Vec<Run> {
        let whole_blocks = 0..size - size % self.block_size;
        let bytes = |block: u32| u64::from(block) * self.block_size;
        let runs = self.open.iter().map(|open| Run::in_place(bytes(open.start)..bytes(open.end)));
        runs.filter_map(|run| run.within(whole_blocks.clone())).collect()
    }
}
