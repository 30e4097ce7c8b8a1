//! Waiting for another thread without missing a cancellation.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use crate::{CancelToken, Result};

/// How often a blocked stage looks at its token. The event that it waits for wakes it at once.
pub(crate) const CANCEL_POLL: Duration = Duration::from_millis(20);

/// Blocks for the next message. `None` means that the sender is gone.
pub(crate) fn receive<T>(receiver: &Receiver<T>, cancel: &CancelToken) -> Result<Option<T>> {
    loop {
        match receiver.recv_timeout(CANCEL_POLL) {
            Ok(message) => return Ok(Some(message)),
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) => cancel.check()?,
        }
    }
}
