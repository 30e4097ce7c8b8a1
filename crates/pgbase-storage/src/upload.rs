//! An object that is being written.

use std::fmt;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex};

use astreamer::{ByteSink, CancelToken, Error, Flush, Result};

use crate::lock;

/// An object that is being written: any number of [`write`](Self::write), perhaps
/// [`finish`](Self::finish), and then [`publish`](Self::publish).
///
/// Dropping it unpublished discards it. After an error, only [`abort`](Self::abort) may follow.
pub trait Upload: Send {
    /// Takes all of `bytes`.
    fn write(&mut self, bytes: &[u8]) -> Result<()>;

    /// Says that no more bytes will come but publishing may be far off, so that buffers can go.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Makes the object durable, and visible all at once.
    ///
    /// It never replaces one: if the name is taken, this or [`create`](crate::Storage::create)
    /// fails with the kind `AlreadyExists`. After any other error the object may exist, whole.
    fn publish(&mut self) -> Result<()>;

    /// Discards what was not published, as dropping does, but reports what it had to leave behind.
    /// It watches `cancel` and not the upload's own token, which may be set already.
    fn abort(&mut self, _cancel: &CancelToken) -> Result<()> {
        Ok(())
    }
}

/// Lets an upload end a chain of stages: one clone is the chain's sink, and another publishes.
#[derive(Clone)]
pub struct SharedUpload(Arc<Mutex<State>>);

struct State {
    upload: Box<dyn Upload>,
    is_finished: bool,
}

impl SharedUpload {
    /// Shares `upload`.
    pub fn new(upload: Box<dyn Upload>) -> Self {
        Self(Arc::new(Mutex::new(State { upload, is_finished: false })))
    }

    /// Whether the chain has finished its sink, and so was not cut short.
    pub fn is_finished(&self) -> bool {
        lock(&self.0).is_finished
    }

    /// Calls [`Upload::publish`].
    pub fn publish(&self) -> Result<()> {
        lock(&self.0).upload.publish()
    }

    /// Calls [`Upload::abort`].
    pub fn abort(&self, cancel: &CancelToken) -> Result<()> {
        lock(&self.0).upload.abort(cancel)
    }
}

impl ByteSink for SharedUpload {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        lock(&self.0).upload.write(bytes)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        match how {
            Flush::PassOn => Ok(()),
            _ => Err(Error::io("sync part of an object", ErrorKind::Unsupported)),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let mut state = lock(&self.0);
        state.upload.finish()?;
        state.is_finished = true;
        Ok(())
    }
}

impl fmt::Debug for SharedUpload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedUpload").finish_non_exhaustive()
    }
}
