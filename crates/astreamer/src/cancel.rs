//! A flag that stops work that is waiting.

use std::convert::Infallible;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded, select_biased};

use crate::{Error, Result};

/// Asks an operation to stop. Clones share one flag, and it is never cleared.
///
/// Every stage that waits takes one, and returns [`Error::Cancelled`] soon after it is set.
#[derive(Clone)]
pub struct CancelToken(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Disconnects when the flag is set, which wakes all who wait on it.
    signal: Receiver<Infallible>,
    /// Kept alive so that a cancellation passes through a token whose handles are all dropped.
    parent: Option<Arc<Shared>>,
}

/// A loop, because recursion would overflow the stack on a long line of ancestors.
impl Drop for Shared {
    fn drop(&mut self) {
        let mut parent = self.parent.take();
        while let Some(mut unshared) = parent.and_then(Arc::into_inner) {
            parent = unshared.parent.take();
        }
    }
}

struct State {
    /// The other end of the signal, until the token is cancelled.
    live: Option<Sender<Infallible>>,
    children: Vec<Weak<Shared>>,
}

impl Default for CancelToken {
    fn default() -> Self {
        Self::with_parent(None)
    }
}

impl CancelToken {
    fn with_parent(parent: Option<Arc<Shared>>) -> Self {
        let (live, signal) = bounded(1);
        let state = Mutex::new(State { live: Some(live), children: Vec::new() });
        Self(Arc::new(Shared { state, signal, parent }))
    }

    /// A token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// A token that is cancelled when this one or any of its ancestors is, even if this one has been
    /// dropped by then. It can also be cancelled alone.
    pub fn child(&self) -> Self {
        let child = Self::with_parent(Some(Arc::clone(&self.0)));
        let mut state = self.state();
        if state.live.is_none() {
            child.cancel();
        }
        state.children.retain(|child| child.strong_count() > 0);
        state.children.push(Arc::downgrade(&child.0));
        child
    }

    /// Sets the flag and wakes all who wait on it. Does not wait for them to stop.
    pub fn cancel(&self) {
        let mut pending = vec![self.clone()];
        while let Some(token) = pending.pop() {
            let children = {
                let mut state = token.state();
                state.live = None;
                std::mem::take(&mut state.children)
            };
            pending.extend(children.iter().filter_map(Weak::upgrade).map(Self));
        }
    }

    /// Whether the flag is set.
    pub fn is_cancelled(&self) -> bool {
        self.state().live.is_none()
    }

    /// Fails with [`Error::Cancelled`] if the flag is set.
    pub fn check(&self) -> Result<()> {
        if self.is_cancelled() { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Blocks for `duration`, or fails with [`Error::Cancelled`] as soon as the flag is set.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let _ = self.0.signal.recv_timeout(duration);
        self.check()
    }

    /// Blocks for the next message, or until the flag is set. `None` means that the sender is gone.
    pub(crate) fn receive<T>(&self, receiver: &Receiver<T>) -> Result<Option<T>> {
        select_biased! {
            recv(receiver) -> message => Ok(message.ok()),
            recv(self.signal()) -> _ => Err(Error::Cancelled),
        }
    }

    pub(crate) fn signal(&self) -> &Receiver<Infallible> {
        &self.0.signal
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.0.state)
    }
}

impl fmt::Debug for CancelToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CancelToken").field("cancelled", &self.is_cancelled()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cancellation_passes_through_dropped_tokens() {
        for depth in [2, 200_000] {
            let root = CancelToken::new();
            let leaf = (0..depth).fold(root.clone(), |token, _| token.child());
            assert!(!leaf.is_cancelled());
            root.cancel();
            assert!(leaf.is_cancelled());
        }
    }

    #[test]
    fn a_parent_does_not_collect_dead_children() {
        let root = CancelToken::new();
        for _ in 0..1000 {
            drop(root.child().child());
        }
        assert_eq!(root.state().children.len(), 1);
        assert_eq!(Arc::strong_count(&root.0), 1);
    }
}
