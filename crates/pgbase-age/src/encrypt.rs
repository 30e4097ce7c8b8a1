//! The stage that encrypts.

use std::io::{self, Write};

use age::stream::StreamWriter;
use age::{EncryptError, Encryptor};
use astreamer::{ByteSink, Flush, SinkWriter};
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
pub(crate) struct Encrypt(StreamWriter<SinkWriter>);

impl Encrypt {
    pub fn new(recipients: &[Recipient], next: Box<dyn ByteSink>) -> Result<Self> {
        Self::with(encryptor(recipients)?, next)
    }

    pub fn with(encryptor: Encryptor, next: Box<dyn ByteSink>) -> Result<Self> {
        encryptor.wrap_output(SinkWriter::new(next)).map(Self).map_err(failed)
    }

    /// Writes the last chunk, and gives the rest of the chain back unfinished.
    pub fn end(self) -> Result<SinkWriter> {
        self.0.finish().map_err(failed)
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
