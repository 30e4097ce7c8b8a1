//! Fetches neighbouring frames with one request, long before they are decoded.
//!
//! A frame that compresses well is far too small to be worth a round trip, and its stored bytes are
//! the cheaper form in which to hold what is read ahead.

use std::sync::{Arc, Weak};

use pgbase_core::{CancelToken, Result};

use super::deferred::{Deferred, Queue};
use super::{Frame, FrameRun, FramedFile};

/// The most stored bytes in a run of several frames.
const RUN_BYTES: u64 = 4 << 20;
/// How many runs are fetched before any of their frames is asked for, in all files together.
const RUNS_AHEAD: u64 = 8;

/// Its bytes are freed with the last clone, of which each of its frames has one.
#[derive(Clone)]
pub(super) struct Run {
    frames: Arc<dyn FrameRun>,
    fetch: Arc<Deferred<()>>,
    /// Its place among the file's runs.
    number: usize,
}

impl Run {
    pub fn read_frame(&self, frame: Frame, buffer: &mut [u8], cancel: &CancelToken) -> Result<()> {
        self.fetch.get()?;
        self.frames.read_frame(frame, buffer, cancel)
    }
}

/// The runs of one file.
#[derive(Default)]
pub(super) struct Runs {
    fetches: Vec<Weak<Deferred<()>>>,
    submitted: usize,
}

impl Runs {
    /// Gives the run, if any, of each of the `pieces` of `file`, which ascend and will all be read.
    pub fn plan(&mut self, file: &FramedFile, pieces: &[usize]) -> Vec<Option<Run>> {
        // A shared frame may already be in memory for another file.
        let joins = |a: usize, b: usize| a + 1 == b && !file.is_shared(a) && !file.is_shared(b);
        let mut runs = Vec::with_capacity(pieces.len());
        for neighbours in pieces.chunk_by(|&a, &b| joins(a, b)) {
            let frames: Vec<_> = neighbours.iter().map(|&it| file.pieces[it].frame).collect();
            let mut rest = &frames[..];
            while !rest.is_empty() {
                let (run, after) = rest.split_at(fitting(rest));
                let planned =
                    if file.is_shared(neighbours[0]) { None } else { self.add(file, run) };
                runs.extend(std::iter::repeat_n(planned, run.len()));
                rest = after;
            }
        }
        runs
    }

    fn add(&mut self, file: &FramedFile, frames: &[Frame]) -> Option<Run> {
        let frames: Arc<dyn FrameRun> = file.backup.layout.run(frames)?.into();
        let (fetched, cancel) = (Arc::clone(&frames), file.backup.cancel.clone());
        let fetch = Deferred::new(0, move || cancel.check().and_then(|()| fetched.fetch(&cancel)));
        self.fetches.push(Arc::downgrade(&fetch));
        Some(Run { frames, fetch, number: self.fetches.len() - 1 })
    }

    /// Starts on what follows `run`, as far as one of this many `readers` may.
    pub fn fetch_beyond(&mut self, run: &Run, readers: u64, queue: &Queue) {
        let end = self.fetches.len().min(run.number + 1 + (RUNS_AHEAD / readers) as usize);
        while self.submitted < end {
            self.fetches[self.submitted].upgrade().iter().for_each(|fetch| fetch.submit(queue));
            self.submitted += 1;
        }
    }
}

/// How many of `frames` make the next run. It has at least one.
fn fitting(frames: &[Frame]) -> usize {
    let mut bytes = 0;
    let fits = |frame: &&Frame| {
        bytes += u64::from(frame.stored_size);
        bytes <= RUN_BYTES
    };
    frames.iter().take_while(fits).count().max(1)
}
