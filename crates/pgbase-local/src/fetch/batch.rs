//! Cuts files into batches, each of which is one call's worth of ranges for one sink.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use astreamer::Member;
use pgbase_format::RelationFile;

use crate::copy::Layout;

/// What a thread holds at once. Three of these and a connection's buffers stay under 8 MiB.
pub(super) const BATCH_SIZE: usize = 2 << 20;
pub(super) const BATCH_PARTS: usize = 512;
/// A server copies each range three times, and ranges of this size stay in its CPU's cache.
const RANGE_SIZE: u64 = 128 << 10;

/// Up to what size the file at `path` is read in one piece, because it may be replaced or removed
/// between two reads. A server does not start with a damaged setting or prepared transaction.
pub(super) fn snapshot_limit(path: &[u8]) -> usize {
    if RelationFile::parse(path).is_some() {
        0
    } else if path.starts_with(b"pg_twophase/") || path.ends_with(b".conf") {
        16 << 20
    } else {
        1 << 20
    }
}

pub(super) struct PlannedFile<'a> {
    /// Its place in its listing.
    pub index: usize,
    pub path: &'a [u8],
    pub member: Member,
    pub header: Vec<u8>,
    /// WAL does not mend a file such as `postgresql.conf`, so it must come from one read, with the
    /// size that it then has. That read asks for a byte more than was listed.
    pub is_snapshot: bool,
    /// What the target had, kept open if the file is in several batches.
    pub existing: OnceLock<Option<Arc<File>>>,
}

/// A range of a file. A file of which nothing is read has one empty part.
pub(super) struct Part<'a> {
    pub file: Arc<PlannedFile<'a>>,
    pub offset: u64,
    /// Where its bytes go in the batch's buffer.
    pub place: Range<usize>,
    pub is_first: bool,
    pub is_last: bool,
}

pub(super) struct Batch<'a> {
    pub lane: usize,
    /// Counts the batches of its lane.
    pub number: u64,
    pub parts: Vec<Part<'a>>,
}

/// What is left of a file.
pub(super) struct Cursor<'a> {
    file: Arc<PlannedFile<'a>>,
    runs: VecDeque<Range<u64>>,
    is_begun: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(index: usize, path: &'a [u8], layout: Layout) -> Self {
        let Layout { member, header, mut runs } = layout;
        // A file of size zero may be a FIFO, and opening that would block.
        let is_snapshot = (1..=snapshot_limit(path) as u64).contains(&member.size());
        if is_snapshot {
            runs.iter_mut().for_each(|run| run.end += 1);
        }
        let file = Arc::new(PlannedFile {
            index,
            path,
            member,
            header,
            is_snapshot,
            existing: OnceLock::new(),
        });
        Self { file, runs: runs.into(), is_begun: false }
    }

    fn next_length(&self) -> usize {
        let left = self.runs.front().map_or(0, |run| run.end - run.start);
        if self.file.is_snapshot { left as usize } else { left.min(RANGE_SIZE) as usize }
    }

    fn next_part(&mut self, start: usize) -> Part<'a> {
        let (length, mut offset) = (self.next_length(), 0);
        if let Some(run) = self.runs.front_mut() {
            offset = run.start;
            run.start += length as u64;
        }
        self.runs.pop_front_if(|run| run.is_empty());
        Part {
            file: Arc::clone(&self.file),
            offset,
            place: start..start + length,
            is_first: !std::mem::replace(&mut self.is_begun, true),
            is_last: self.runs.is_empty(),
        }
    }
}

pub(super) type Files<'a> = Box<dyn Iterator<Item = Cursor<'a>> + Send + 'a>;

/// The sequence of files that one sink gets.
struct Lane<'a> {
    index: usize,
    current: Option<Cursor<'a>>,
    batches: u64,
}

/// Yields the lanes' batches in turns, so that all sinks work at once, and so that a file which is
/// alone gets all threads.
pub(super) struct Batches<'a> {
    /// The files of lane 0, and those that the other lanes share.
    files: [Files<'a>; 2],
    lanes: VecDeque<Lane<'a>>,
    size: usize,
}

impl<'a> Batches<'a> {
    /// A batch has at most `size` bytes, unless it has only one part.
    pub fn new(files: [Files<'a>; 2], lanes: usize, size: usize) -> Self {
        let lanes = (0..lanes).map(|index| Lane { index, current: None, batches: 0 }).collect();
        Self { files, lanes, size }
    }

    fn parts_for(&mut self, lane: &mut Lane<'a>) -> Vec<Part<'a>> {
        let (files, mut parts, mut size) = (&mut self.files[lane.index.min(1)], Vec::new(), 0);
        while parts.len() < BATCH_PARTS
            && let Some(mut cursor) = lane.current.take().or_else(|| files.next())
        {
            if size > 0 && size + cursor.next_length() > self.size {
                lane.current = Some(cursor);
                break;
            }
            let part = cursor.next_part(size);
            size = part.place.end;
            lane.current = (!part.is_last).then_some(cursor);
            parts.push(part);
        }
        parts
    }
}

impl<'a> Iterator for Batches<'a> {
    type Item = Batch<'a>;

    fn next(&mut self) -> Option<Batch<'a>> {
        loop {
            let mut lane = self.lanes.pop_front()?;
            let parts = self.parts_for(&mut lane);
            if !parts.is_empty() {
                let batch = Batch { lane: lane.index, number: lane.batches, parts };
                lane.batches += 1;
                self.lanes.push_back(lane);
                return Some(batch);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::whole;

    #[test]
    fn each_lane_gets_whole_files_in_order_and_every_byte_once() {
        for seed in 0..200 {
            let mut dice = fastrand::Rng::with_seed(seed);
            let mut size = || dice.u64(..1 << 24) >> dice.u32(..25);
            let sizes: Vec<u64> = (0..seed * 5).map(|_| size()).collect();
            let cursors = sizes.iter().enumerate().map(|(index, &size)| {
                let member = Member::file("file", size);
                let layout = Layout { member, header: Vec::new(), runs: whole(size) };
                Cursor::new(index, [&b"base/1/2"[..], b"file"][index % 2], layout)
            });
            let files: [Files<'_>; 2] = [Box::new(std::iter::empty()), Box::new(cursors)];
            let (mut lanes, mut ended) = ([(0, None); 4], Vec::new());
            for batch in Batches::new(files, 4, dice.usize(..=BATCH_SIZE)) {
                let (number, open) = &mut lanes[batch.lane];
                assert_eq!(std::mem::replace(number, batch.number + 1), batch.number);
                assert!(batch.parts.len() <= BATCH_PARTS);
                assert!(batch.parts.last().unwrap().place.end <= BATCH_SIZE);
                for Part { file, offset, place, is_first, is_last } in batch.parts {
                    assert_eq!(is_first, open.is_none());
                    assert_eq!(open.unwrap_or((file.index, 0)), (file.index, offset));
                    let end = offset + place.len() as u64;
                    *open = (!is_last).then_some((file.index, end));
                    assert!(!file.is_snapshot || (is_first && is_last));
                    ended.extend(is_last.then(|| (file.index, end - u64::from(file.is_snapshot))));
                }
            }
            ended.sort();
            assert_eq!(ended, Vec::from_iter(sizes.iter().copied().enumerate()));
        }
    }
}
