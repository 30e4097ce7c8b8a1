//! The stage that encrypts.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, Weak};

use age::stream::StreamWriter;
use age::{EncryptError, Encryptor};
use astreamer::{ByteSink, Flush, SinkWriter, lock};
use pgbase_core::{Error, Result};

use crate::{AgeError, Recipient};

/// Keeps the header, at 1.6 kB for each post-quantum key, within what we agree to read.
const MAX_RECIPIENTS: usize = 64;

pub(crate) fn encryptor(recipients: &[Recipient]) -> Result<Encryptor> {
    let unusable = |reason: String| Error::from(AgeError::UnusableRecipients { reason });
    if recipients.len() > MAX_RECIPIENTS {
        return Err(unusable(format!("there are more than {MAX_RECIPIENTS} recipients")));
    }
    Encryptor::with_recipients(recipients.iter().map(Recipient::key)).map_err(|error| {
        unusable(match error {
            EncryptError::MissingRecipients => "there is no recipient".into(),
            EncryptError::IncompatibleRecipients { .. } => {
                "post-quantum recipients cannot be mixed with others".into()
            }
            other => other.to_string(),
        })
    })
}

/// Only ending it writes the last chunk, without which no reader reaches the end.
pub(crate) struct Encrypt(StreamWriter<Output>);

impl Encrypt {
    pub fn new(recipients: &[Recipient], next: Box<dyn ByteSink>) -> Result<Self> {
        Self::with(encryptor(recipients)?, next)
    }

    pub fn with(encryptor: Encryptor, next: Box<dyn ByteSink>) -> Result<Self> {
        let failure = Arc::default();
        let output = Output { next: SinkWriter::new(next), failure: Arc::downgrade(&failure) };
        let stream = encryptor.wrap_output(output);
        stream.map(Self).map_err(|cause| failed(lock(&failure).take().unwrap_or(cause)))
    }

    /// Writes the last chunk, and gives the rest of the chain back unfinished.
    pub fn end(self) -> Result<SinkWriter> {
        self.0.finish().map(|output| output.next).map_err(failed)
    }
}

/// The age crate turns an error in writing the header into text. So while that is written, the
/// error itself goes to `failure`, with its kind.
struct Output {
    next: SinkWriter,
    failure: Weak<Mutex<Option<io::Error>>>,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.next.write(bytes).map_err(|cause| {
            let Some(failure) = self.failure.upgrade() else { return cause };
            *lock(&failure) = Some(cause);
            io::ErrorKind::Other.into()
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.next.flush()
    }
}

fn failed(cause: io::Error) -> Error {
    Error::io("encrypt", cause)
}

impl ByteSink for Encrypt {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).map_err(failed)
    }

    /// The format has no short chunk but the last, so up to 64 KiB stay here.
    fn flush(&mut self, how: Flush) -> Result<()> {
        match how {
            Flush::PassOn => self.0.flush().map_err(failed),
            _ => Err(Error::io("sync part of an encrypted stream", io::ErrorKind::Unsupported)),
        }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.end()?.finish()
    }
}
