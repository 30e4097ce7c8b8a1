//! Fetches neighbouring frames with one request, long before they are decoded.
//!
//! A frame that compresses well is far too small to be worth a round trip, and its stored bytes are
//! the cheaper form in which to hold what is read ahead.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use pgbase_core::{CancelToken, Result};

use super::deferred::{Deferred, Queue};
use super::{Frame, FrameRun, FramedFile};

/// The most stored bytes in a run of several frames.
const RUN_BYTES: u64 = 4 << 20;
/// How far runs are fetched before their frames are asked for, in all files together.
const AHEAD: Extent = Extent { stored: 32 << 20, decoded: 256 << 20 };

/// An amount of frames, in bytes.
#[derive(Clone, Copy, Default)]
struct Extent {
    stored: u64,
    decoded: u64,
}

/// Its bytes are freed with the last clone, of which each of its frames has one.
#[derive(Clone)]
pub(super) struct Run {
    frames: Arc<dyn FrameRun>,
    fetch: Arc<Deferred<()>>,
    /// The file's runs up to and with this one.
    end: Extent,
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
    /// Those that have not been started, each with the runs before it.
    waiting: VecDeque<(Extent, Weak<Deferred<()>>)>,
    planned: Extent,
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
        let run: Arc<dyn FrameRun> = file.backup.layout.run(frames)?.into();
        let (fetched, cancel) = (Arc::clone(&run), file.backup.cancel.clone());
        let fetch = Deferred::new(0, move || cancel.check().map(|()| fetched.fetch(&cancel)));
        self.waiting.push_back((self.planned, Arc::downgrade(&fetch)));
        for frame in frames {
            self.planned.stored += u64::from(frame.stored_size);
            self.planned.decoded += u64::from(frame.size);
        }
        Some(Run { frames: run, fetch, end: self.planned })
    }

    /// Starts on `run` and on what follows it, as far as one of this many `readers` may.
    pub fn fetch_beyond(&mut self, run: &Run, readers: u64, queue: &Queue) {
        let is_near = |start: &Extent| {
            start.stored < run.end.stored + AHEAD.stored / readers
                && start.decoded < run.end.decoded + AHEAD.decoded / readers
        };
        while let Some((_, fetch)) = self.waiting.pop_front_if(|(start, _)| is_near(start)) {
            fetch.upgrade().iter().for_each(|fetch| fetch.submit(queue));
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
