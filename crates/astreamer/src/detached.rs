//! Waits for a call that cannot be interrupted, without missing a cancellation.

use std::time::Instant;

use crossbeam_channel::{Receiver, at, bounded, never, select_biased};

use crate::{CancelToken, Error, Result};

/// The result of work that goes on elsewhere, and is left behind if the caller stops waiting.
#[derive(Debug)]
pub struct Detached<T>(Receiver<T>);

impl<T> Detached<T> {
    /// For work that you start yourself, which is to give its result to the function.
    pub fn pending() -> (impl FnOnce(T), Self) {
        let (sender, receiver) = bounded(1);
        (move |result| drop(sender.send(result)), Self(receiver))
    }

    /// Starts `call` on a thread called `name`.
    pub fn spawn(name: &str, call: impl FnOnce() -> T + Send + 'static) -> Result<Self>
    where
        T: Send + 'static,
    {
        let (deliver, detached) = Self::pending();
        let started = std::thread::Builder::new().name(name.into()).spawn(move || deliver(call()));
        started.map(|_| detached).map_err(|cause| Error::io("start a thread", cause))
    }

    /// Blocks for the result, or gives `None` at the deadline. Fails if `cancel` is set, if
    /// the work panicked, or if its result was already taken.
    pub fn wait(&self, cancel: &CancelToken, deadline: Option<Instant>) -> Result<Option<T>> {
        let deadline = deadline.map_or_else(never, at);
        select_biased! {
            recv(self.0) -> result => match result {
                Ok(result) => Ok(Some(result)),
                Err(_) => Err(Error::other("a background task panicked")),
            },
            recv(cancel.signal()) -> _ => Err(Error::Cancelled),
            recv(deadline) -> _ => Ok(None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_ends_at_the_deadline_on_cancellation_or_with_the_result() {
        let (release, released) = bounded(0);
        let call = Detached::spawn("test", move || released.recv().unwrap()).unwrap();
        let parent = CancelToken::new();
        let child = parent.child();
        assert_eq!(call.wait(&child, Some(Instant::now())).unwrap(), None);
        std::thread::spawn(move || parent.cancel());
        assert!(call.wait(&child, None).unwrap_err().is_cancelled());
        assert!(call.wait(&child.child(), None).unwrap_err().is_cancelled());
        release.send(7).unwrap();
        assert_eq!(call.wait(&CancelToken::new(), None).unwrap(), Some(7));
        assert!(call.wait(&CancelToken::new(), None).is_err());
    }
}
