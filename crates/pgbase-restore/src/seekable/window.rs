//! Starts on the files that come next, so that none waits for a round trip of its own.

use std::collections::{HashMap, VecDeque};
use std::iter::Peekable;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::fetcher::Fetch;
use super::prefetch::LEAD_BYTES;
use super::{Fetcher, FramedFile};
use crate::lock;

/// What the files that wait and those that are being read may hold. One file alone may take more.
const WINDOW_BYTES: u64 = 48 << 20;
/// These keep the window to some 6,000 files and 100 open descriptors.
const FILE_COST: u64 = 8 << 10;
const DESCRIPTOR_COST: u64 = 512 << 10;

/// What one output file holds from when it is started until it is done.
#[derive(Default)]
pub(crate) struct Needs {
    /// The first frame of each stored version, and whether the file's plan waits for it.
    frames: Vec<(Fetch, bool)>,
    /// The further frames that are fetched before its turn.
    lead_bytes: u64,
    pub descriptors: u64,
}

impl Needs {
    /// Adds a stored version. If it `has_header`, that is fetched before the file is started.
    pub fn add(&mut self, file: &FramedFile, has_header: bool) {
        if !file.pieces.is_empty() {
            self.frames.push((file.fetch(0), has_header));
            self.lead_bytes = LEAD_BYTES.min(self.lead_bytes + file.lead_bytes());
        }
    }

    fn own_bytes(&self) -> u64 {
        FILE_COST + self.descriptors * DESCRIPTOR_COST + self.lead_bytes
    }

    fn headers(&self) -> impl Iterator<Item = &Fetch> {
        self.frames.iter().filter(|(_, is_header)| *is_header).map(|(frame, _)| frame)
    }
}

#[derive(Default)]
struct Usage {
    own_bytes: u64,
    frame_bytes: u64,
    /// How many files hold each frame, by its address.
    holders: HashMap<usize, usize>,
}

#[derive(Default)]
struct Shared {
    usage: Mutex<Usage>,
    freed: Condvar,
}

/// A file's part of the window, which is given back when this is dropped.
pub(crate) struct Room(Arc<Shared>, Needs);

impl Drop for Room {
    fn drop(&mut self) {
        let mut usage = lock(&self.0.usage);
        usage.own_bytes -= self.1.own_bytes();
        for (frame, _) in &self.1.frames {
            let address = Arc::as_ptr(frame).addr();
            match usage.holders.remove(&address) {
                Some(holders @ 2..) => drop(usage.holders.insert(address, holders - 1)),
                _ => usage.frame_bytes -= frame.size,
            }
        }
        self.0.freed.notify_one();
    }
}

/// Gives each job in order, with what `start` made of it if that was called ahead of its turn.
///
/// It may wait for a [`Room`] to be dropped, so a thread drops its own before it asks for more.
pub(crate) struct Window<'a, J, T, I: Iterator> {
    fetcher: &'a Fetcher,
    jobs: Peekable<I>,
    start: &'a (dyn Fn(&J) -> T + Sync),
    /// The first `started` have been seen to.
    waiting: VecDeque<(J, Option<T>, Room)>,
    started: usize,
    shared: Arc<Shared>,
}

impl<'a, J, T, I: Iterator<Item = (J, Needs)>> Window<'a, J, T, I> {
    pub fn new(fetcher: &'a Fetcher, jobs: I, start: &'a (dyn Fn(&J) -> T + Sync)) -> Self {
        let (waiting, started, shared) = Default::default();
        Self { fetcher, jobs: jobs.peekable(), start, waiting, started, shared }
    }

    /// Lets the next job in if there is room. With none waiting, it blocks until there is.
    fn admit(&mut self) -> Option<()> {
        let (_, needs) = self.jobs.peek()?;
        let mut usage = lock(&self.shared.usage);
        loop {
            let is_new = |frame: &&Fetch| !usage.holders.contains_key(&Arc::as_ptr(frame).addr());
            let new: u64 =
                needs.frames.iter().map(|it| &it.0).filter(is_new).map(|it| it.size).sum();
            let own = usage.own_bytes + needs.own_bytes();
            // The frames of a long chain may overfill the window. Files that add none still go in.
            let frames = if new + needs.lead_bytes == 0 { 0 } else { usage.frame_bytes + new };
            if own + frames <= WINDOW_BYTES || usage.own_bytes == 0 {
                break;
            } else if !self.waiting.is_empty() {
                return None;
            }
            // Those who hold the room watch the cancel token.
            usage = self.shared.freed.wait(usage).unwrap_or_else(PoisonError::into_inner);
        }
        let (job, needs) = self.jobs.next()?;
        usage.own_bytes += needs.own_bytes();
        for (frame, _) in &needs.frames {
            let holders = usage.holders.entry(Arc::as_ptr(frame).addr()).or_default();
            *holders += 1;
            if *holders == 1 {
                usage.frame_bytes += frame.size;
            }
        }
        needs.headers().for_each(|frame| frame.submit(&self.fetcher.queue));
        self.waiting.push_back((job, None, Room(Arc::clone(&self.shared), needs)));
        Some(())
    }
}

impl<J, T, I: Iterator<Item = (J, Needs)>> Iterator for Window<'_, J, T, I> {
    type Item = (J, Option<T>, Room);

    fn next(&mut self) -> Option<Self::Item> {
        while self.admit().is_some() {}
        while let Some((job, started, Room(_, needs))) = self.waiting.get_mut(self.started)
            && needs.headers().all(|frame| frame.is_ready())
        {
            // Local files are left to the thread that reads them, since opening them may block.
            *started = (!needs.frames.is_empty()).then(|| (self.start)(job));
            self.started += 1;
        }
        let next = self.waiting.pop_front()?;
        self.started = self.started.saturating_sub(1);
        Some(next)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (0, self.jobs.size_hint().1.and_then(|left| left.checked_add(self.waiting.len())))
    }
}
