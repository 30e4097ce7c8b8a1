//! What an operation shares with its parts: cancellation, and a way to tell the user things.

use std::fmt;
use std::panic::resume_unwind;
use std::sync::Arc;

use astreamer::{CancelToken, Result};

use crate::Event;

type Observer = dyn Fn(Event<'_>) + Send + Sync;

/// The cancel token and the observer of one operation. Clones share both.
#[derive(Clone, Default)]
pub struct Context {
    cancel: CancelToken,
    observer: Option<Arc<Observer>>,
}

impl Context {
    /// A context that nobody observes, with a token of its own.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the token with a child of `cancel`, so that a failing operation can stop its own
    /// threads without cancelling others that share `cancel`.
    pub fn with_cancel_token(self, cancel: &CancelToken) -> Self {
        Self { cancel: cancel.child(), ..self }
    }

    /// Sets the function that receives events. It is called from several of the operation's threads
    /// at once, which wait for it. It must not panic or wait for the operation.
    pub fn with_observer(self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }

    /// The token that everything which waits must watch.
    pub fn cancel_token(&self) -> &CancelToken {
        &self.cancel
    }

    /// Gives `event` to the observer.
    pub fn emit(&self, event: Event<'_>) {
        if let Some(observer) = &self.observer {
            observer(event);
        }
    }

    /// Gives the observer a [warning](Event::Warning), and blocks as that does.
    pub fn warn(&self, message: impl fmt::Display) {
        self.emit(Event::Warning { message: &message.to_string() });
    }

    /// Gives the observer a [notice](Event::Notice).
    pub fn notice(&self, message: &str) {
        self.emit(Event::Notice { message });
    }

    /// Ends an operation whose `outcome` came from [`catch_unwind`](std::panic::catch_unwind). After
    /// an error or a panic, `abort` runs before that goes on. If `abort` fails too, that is a warning.
    pub fn abort_on_failure<T>(
        &self,
        outcome: std::thread::Result<Result<T>>,
        abort: impl FnOnce() -> Result<()>,
    ) -> Result<T> {
        if !matches!(outcome, Ok(Ok(_)))
            && let Err(error) = abort()
        {
            self.warn(format_args!("the clean-up is incomplete: {error}"));
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("cancel", &self.cancel).finish_non_exhaustive()
    }
}
