//! The sinks of one archive, and the volumes that they share.

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use astreamer::{Member, MemberSink, lock, read_range};
use pgbase_core::{Archive, Error, Result};

use super::packer::Packer;
use super::pipeline::Pipeline;

/// How often a sink that waits for a volume looks at the cancel token.
const PATIENCE: Duration = Duration::from_millis(100);

/// The open volumes of one archive. A sink borrows one for each member, so that memory follows the
/// number of jobs, however many sinks a source asks for.
pub(super) struct Volumes {
    pipeline: Arc<Pipeline>,
    archive: Archive,
    most: usize,
    state: Mutex<State>,
    returned: Condvar,
}

#[derive(Default)]
struct State {
    idle: Vec<Packer>,
    lent: usize,
}

impl Volumes {
    pub fn new(pipeline: &Arc<Pipeline>, archive: Archive, most: usize) -> Arc<Self> {
        let (state, returned) = Default::default();
        Arc::new(Self { pipeline: Arc::clone(pipeline), archive, most, state, returned })
    }

    /// Finishing the first sink ends the archive.
    pub fn sink(self: &Arc<Self>, is_first: bool) -> Box<dyn MemberSink> {
        Box::new(Sink { volumes: Arc::clone(self), is_first, packer: None })
    }

    fn borrow(&self) -> Result<Packer> {
        let mut state = lock(&self.state);
        while state.lent >= self.most {
            self.pipeline.check()?;
            let woken = self.returned.wait_timeout(state, PATIENCE);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.lent += 1;
        Ok(state.idle.pop().unwrap_or_else(|| Packer::new(&self.pipeline, self.archive)))
    }

    /// Takes back a volume, or with `None` the right to open one.
    fn give_back(&self, packer: Option<Packer>) {
        let mut state = lock(&self.state);
        state.lent -= 1;
        state.idle.extend(packer);
        self.returned.notify_one();
    }
}

struct Sink {
    volumes: Arc<Volumes>,
    is_first: bool,
    /// The volume of the member that has begun.
    packer: Option<Packer>,
}

const NO_MEMBER: Error = Error::OutOfOrder("no member has begun");
const OPEN_MEMBER: Error = Error::OutOfOrder("a member has not ended");

impl MemberSink for Sink {
    fn begin(&mut self, member: &Member) -> Result<()> {
        if self.packer.is_some() {
            return Err(OPEN_MEMBER);
        }
        self.packer.insert(self.volumes.borrow()?).begin(member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        self.packer.as_mut().ok_or(NO_MEMBER)?.data(bytes)
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        self.packer.as_mut().ok_or(NO_MEMBER)?.end()?;
        let finished =
            self.packer.take_if(|packer| packer.is_full()).map_or(Ok(()), Packer::finish);
        self.volumes.give_back(self.packer.take());
        finished
    }

    fn finish(self: Box<Self>) -> Result<()> {
        if self.packer.is_some() {
            return Err(OPEN_MEMBER);
        }
        if self.is_first {
            let idle = std::mem::take(&mut lock(&self.volumes.state).idle);
            idle.into_iter().try_for_each(Packer::finish)?;
        }
        self.volumes.pipeline.check()
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        if self.packer.take().is_some() {
            self.volumes.give_back(None);
        }
    }
}
