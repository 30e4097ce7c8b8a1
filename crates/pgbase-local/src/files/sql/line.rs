//! One connection, shared by several threads that each wait for the answer to a statement.
//!
//! The thread whose statement is the oldest has the connection. It reads its own answer, and
//! meanwhile sends the statements of those behind it. So an answer is always being read, and no
//! statement stays open on the server because a target is slow.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use pgbase_client::{CopyPipeline, CopyState};
use pgbase_core::{CancelToken, Result};

use crate::lock;

#[derive(Default)]
pub(super) struct Line {
    queue: Mutex<Queue>,
    queue_moved: Condvar,
    /// `None` before it is opened, after it has broken, and while a thread has it.
    link: Mutex<Option<Link>>,
}

#[derive(Default)]
struct Queue {
    statements: VecDeque<Arc<str>>,
    /// How many have left it.
    served: u64,
}

struct Link {
    pipeline: CopyPipeline,
    /// How many of the queue's statements this connection was given.
    sent: usize,
}

/// The right to the connection, which passes on when this is dropped.
struct Turn<'a>(&'a Line);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut queue = lock(&self.0.queue);
        queue.statements.pop_front();
        queue.served += 1;
        self.0.queue_moved.notify_all();
    }
}

impl Line {
    /// Runs `statement`, gives its data to `consume`, and returns the process that the server
    /// announced for the connection. If that breaks, the next in line calls `open` for another.
    ///
    /// `consume` returns how many more bytes it expects.
    pub fn run(
        &self,
        statement: &Arc<str>,
        cancel: &CancelToken,
        open: impl FnOnce() -> Result<CopyPipeline>,
        mut consume: impl FnMut(&[u8]) -> Result<usize>,
    ) -> Result<u32> {
        let _turn = self.wait_for_turn(statement);
        cancel.check()?;
        let link = lock(&self.link).take();
        let mut link = match link {
            Some(link) => link,
            None => Link { pipeline: open()?, sent: 0 },
        };
        let mut expected = 0;
        let outcome = loop {
            link.pipeline.expect_bytes(expected);
            for statement in lock(&self.queue).statements.iter().skip(link.sent) {
                link.pipeline.push(statement)?;
                link.sent += 1;
            }
            match link.pipeline.poll(|data| consume(data).map(|more| expected = more))? {
                CopyState::Running => cancel.check()?,
                CopyState::Done => break Ok(link.pipeline.backend_pid()),
                CopyState::Failed(error) => break Err(error),
            }
        };
        link.sent -= 1;
        *lock(&self.link) = Some(link);
        outcome
    }

    /// Those ahead watch the cancel token, so this wait ends soon after it is set.
    fn wait_for_turn(&self, statement: &Arc<str>) -> Turn<'_> {
        let mut queue = lock(&self.queue);
        let number = queue.served + queue.statements.len() as u64;
        queue.statements.push_back(Arc::clone(statement));
        let waited = self.queue_moved.wait_while(queue, |queue| queue.served < number);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
        Turn(self)
    }
}
