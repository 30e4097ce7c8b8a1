//! Asks for the pieces of one output file ahead of its reader, in the order in which it needs them.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use pgbase_core::Result;

use super::file::Request;
use super::runs::{Run, Runs};
use super::{Fetcher, FramedFile};
use crate::plan::BlockRun;

/// What is asked for ahead in all the files that are being read.
const AHEAD_BYTES: u64 = 48 << 20;
/// The same for frames in runs, which only have to keep the cores busy with decoding.
static DECODED_AHEAD_BYTES: LazyLock<u64> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    AHEAD_BYTES.min(cores * (8 << 20))
});
/// The most that is asked for of a file before its turn, beside the first frame of each version.
pub(super) const LEAD_BYTES: u64 = 16 << 20;

/// One stored version of the output's file, and what it supplies.
pub(crate) type Version<'a> = (&'a Arc<FramedFile>, &'a [BlockRun]);

/// The default asks for nothing.
#[derive(Default)]
pub(crate) struct Prefetch {
    /// The pieces that the reader has not reached, of which the first `requested` are under way.
    wanted: VecDeque<Wanted>,
    requested: usize,
    runs: Runs,
    existing: Option<Arc<File>>,
    fetches: bool,
    /// Set while this counts as one of the fetcher's readers, with its bytes that count there.
    share: Option<(Arc<Fetcher>, u64)>,
    reused: u64,
}

struct Wanted {
    file: Arc<FramedFile>,
    index: usize,
    /// Where the output first needs the piece, and how much of it in all.
    to: u64,
    len: u64,
    /// Where an existing file would have its bytes.
    in_existing: Vec<Range<u64>>,
    run: Option<Run>,
    request: Option<Request>,
    counted: u64,
}

impl Wanted {
    fn frame_size(&self) -> u64 {
        self.file.pieces[self.index].frame.size.into()
    }
}

impl Prefetch {
    /// Starts on all of `file`.
    pub fn of_whole(file: &Arc<FramedFile>) -> Self {
        let runs = [BlockRun::in_place(0..file.entry.size)];
        Self::start(Some((file, &runs)), [].into_iter(), None, true)
    }

    /// Starts on the file that is made of a `base` and `changes`. Pieces are taken from `existing`
    /// where it has them. Unless it `fetches`, it only finds out which those are.
    pub fn start<'a>(
        base: Option<Version<'a>>,
        changes: impl Iterator<Item = Version<'a>>,
        existing: Option<File>,
        fetches: bool,
    ) -> Self {
        let mut wanted: Vec<_> = base.into_iter().flat_map(wanted_of).collect();
        // An existing file may be as old as the base, and so have its blocks that are replaced too.
        wanted.iter_mut().for_each(|it| it.in_existing = vec![it.file.range_of(it.index)]);
        let mut prefetch = Self::default();
        // Only the base has runs, or a long chain would hold one for each of its backups.
        if let Some((file, _)) = base.filter(|_| fetches && existing.is_none()) {
            let pieces: Vec<_> = wanted.iter().map(|it| it.index).collect();
            let runs = prefetch.runs.plan(file, &pieces);
            wanted.iter_mut().zip(runs).for_each(|(wanted, run)| wanted.run = run);
        }
        wanted.extend(changes.flat_map(wanted_of));
        wanted.sort_by_key(|it| it.to);

        (prefetch.wanted, prefetch.existing) = (wanted.into(), existing.map(Arc::new));
        prefetch.fetches = fetches;
        let mut lead = 0;
        while let Some(next) = prefetch.wanted.get(prefetch.requested) {
            lead += if next.index == 0 { 0 } else { next.frame_size() };
            if lead > LEAD_BYTES || (next.index > 0 && next.file.lead_bytes() == 0) {
                break;
            }
            prefetch.request_next(0);
        }
        prefetch
    }

    /// Says that the reader is about to read up to `end`, and asks for more where there is room.
    pub fn reach(&mut self, end: u64) -> Result<()> {
        self.top_up();
        while self.wanted.front().is_some_and(|next| next.to < end) {
            if self.requested == 0 {
                self.request_next(0);
            }
            let Some(reached) = self.wanted.pop_front() else { break };
            self.requested -= 1;
            if let Some((fetcher, counted)) = &mut self.share {
                fetcher.ahead.fetch_sub(reached.counted, Relaxed);
                *counted -= reached.counted;
            }
            self.top_up();
            if let Some(request) = reached.request
                && request.reused()?.is_some()
            {
                self.reused += reached.len;
            }
        }
        Ok(())
    }

    /// How many bytes of the output the existing file has supplied so far.
    pub fn reused(&self) -> u64 {
        self.reused
    }

    /// The file and index of each piece that is still wanted.
    pub fn pieces(&self) -> impl Iterator<Item = (&FramedFile, usize)> {
        self.wanted.iter().map(|it| (&*it.file, it.index))
    }

    fn top_up(&mut self) {
        while let Some(next) = self.wanted.get(self.requested) {
            let size = next.frame_size();
            let (fetcher, counted) = self.share.get_or_insert_with(|| {
                next.file.backup.fetcher.readers.fetch_add(1, Relaxed);
                (Arc::clone(&next.file.backup.fetcher), 0)
            });
            let add = |all| Some(all + size).filter(|&all| all <= AHEAD_BYTES);
            let readers = fetcher.readers.load(Relaxed);
            let mut limit = AHEAD_BYTES;
            if let Some(run) = &next.run {
                self.runs.fetch_beyond(run, readers, &fetcher.queue);
                limit = *DECODED_AHEAD_BYTES;
            }
            if *counted >= limit / readers
                || fetcher.ahead.fetch_update(Relaxed, Relaxed, add).is_err()
            {
                return;
            }
            *counted += size;
            self.request_next(size);
        }
    }

    fn request_next(&mut self, counted: u64) {
        let next = &mut self.wanted[self.requested];
        let ranges = std::mem::take(&mut next.in_existing);
        // A digest covers a whole piece, so one with a header or an unused block is not looked for.
        let len: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let existing =
            self.existing.clone().filter(|_| len == u64::from(next.file.pieces[next.index].len));
        let existing = existing.map(|file| (file, ranges));
        next.request = Some(next.file.request(next.index, existing, next.run.take(), self.fetches));
        next.counted = counted;
        self.requested += 1;
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        if let Some((fetcher, counted)) = &self.share {
            fetcher.ahead.fetch_sub(*counted, Relaxed);
            fetcher.readers.fetch_sub(1, Relaxed);
        }
    }
}

fn wanted_of((file, runs): Version<'_>) -> Vec<Wanted> {
    let mut wanted = Vec::<Wanted>::new();
    for run in runs {
        for index in file.piece_at(run.from)..file.pieces.len() {
            let Some(part) = run.within(file.range_of(index)) else { break };
            if wanted.last().is_none_or(|last| last.index != index) {
                let (file, in_existing) = (Arc::clone(file), Vec::new());
                let (to, len, run, request) = (part.to, 0, None, None);
                wanted.push(Wanted { file, index, to, len, in_existing, run, request, counted: 0 });
            }
            if let Some(last) = wanted.last_mut() {
                last.len += part.len;
                last.in_existing.push(part.to..part.end());
            }
        }
    }
    wanted
}
