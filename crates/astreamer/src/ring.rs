//! Lets a `dio_writer` ring end a chain.

use std::fs::File;
use std::path::Path;

use dio_writer::{Ring, Writer};

use crate::{ByteSink, Error, Flush, OpenWriter, Result};

/// Finishing a sink only queues the rest of its file. The ring's owner must call `drain` before
/// trusting the files.
impl OpenWriter for Ring {
    fn open(&self, file: File, name: &Path, size: Option<u64>) -> Result<Box<dyn ByteSink>> {
        Ok(Box::new(RingSink(self.writer(file, name, size)?)))
    }

    fn close(&self, file: File, name: &Path) -> Result<()> {
        Ok(self.positional(file, name, None)?.close_in_background()?)
    }

    fn drain(&self) -> Result<()> {
        Ok(Ring::drain(self)?)
    }
}

struct RingSink(Writer);

impl ByteSink for RingSink {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.append(bytes)?)
    }

    fn flush(&mut self, how: Flush) -> Result<()> {
        match how {
            // This is the last stage, so there is nobody to pass the bytes on to.
            Flush::PassOn => Ok(()),
            Flush::Durable => Ok(self.0.sync()?),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.0.close_in_background()?)
    }
}

/// Gives [`Error::Cancelled`], or an [`Error::Io`] with the same path, kind and message.
impl From<dio_writer::Error> for Error {
    fn from(error: dio_writer::Error) -> Self {
        if error.is_cancelled() {
            return Self::Cancelled;
        }
        Self::Io { action: "write", path: error.path().map(Path::to_owned), cause: error.into() }
    }
}
