//! A flag that stops work that is waiting.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::Duration;

use crate::{Error, Result};

/// Asks an operation to stop. Clones share one flag, and it is never cleared.
///
/// Every stage that waits takes one, and returns [`Error::Cancelled`] soon after it is set.
#[derive(Debug, Clone, Default)]
pub struct CancelToken(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    cancelled: bool,
    children: Vec<Weak<Shared>>,
}

impl CancelToken {
    /// A token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// A token that is cancelled when this one is, and can also be cancelled alone.
    pub fn child(&self) -> Self {
        let child = Self::new();
        let mut state = self.state();
        child.state().cancelled = state.cancelled;
        state.children.retain(|child| child.strong_count() > 0);
        state.children.push(Arc::downgrade(&child.0));
        child
    }

    /// Sets the flag and wakes all who wait on it. Does not wait for them to stop.
    pub fn cancel(&self) {
        let children = {
            let mut state = self.state();
            state.cancelled = true;
            std::mem::take(&mut state.children)
        };
        self.0.changed.notify_all();
        children.iter().filter_map(Weak::upgrade).for_each(|child| Self(child).cancel());
    }

    /// Whether the flag is set.
    pub fn is_cancelled(&self) -> bool {
        self.state().cancelled
    }

    /// Fails with [`Error::Cancelled`] if the flag is set.
    pub fn check(&self) -> Result<()> {
        if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Blocks for `duration`, or fails with [`Error::Cancelled`] as soon as the flag is set.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        drop(self.0.changed.wait_timeout_while(self.state(), duration, |state| !state.cancelled));
        self.check()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.0.state)
    }
}
