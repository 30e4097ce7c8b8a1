//! The keys of one operation.

use std::io::{Cursor, Read, Seek};
use std::sync::Arc;

use astreamer::{ByteSink, Offload};
use pgbase_core::{CancelToken, Cipher, Error, Result};

use crate::header::{self, Header};
use crate::{Identity, Recipient, decrypt, encrypt};

/// The public keys to encrypt to, and the secret keys to decrypt with. Either set may be empty.
///
/// As a [`Cipher`], it encrypts each stream on a thread of its own.
#[derive(Debug, Clone, Default)]
pub struct AgeKeys {
    recipients: Vec<Recipient>,
    identities: Vec<Identity>,
}

impl AgeKeys {
    /// No keys.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a key to encrypt to. Each recipient can decrypt alone.
    pub fn recipient(mut self, recipient: Recipient) -> Self {
        self.recipients.push(recipient);
        self
    }

    /// Adds a key to decrypt with.
    pub fn identity(mut self, identity: Identity) -> Self {
        self.identities.push(identity);
        self
    }

    /// Fails as encrypting would: unless there are 1 to 64 recipients, all or none of them
    /// post-quantum.
    pub fn check_recipients(&self) -> Result<()> {
        encrypt::encryptor(&self.recipients).map(drop)
    }

    /// Does as [`Cipher::decrypt`] if `input` starts as an age file does, and otherwise gives it
    /// back unchanged. Blocks to read its start.
    pub fn decrypt_if_encrypted(
        &self,
        mut input: Box<dyn Read + Send>,
        name: &str,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Read + Send>> {
        let mut start = Vec::new();
        let read = input.by_ref().take(header::SNIFF_LENGTH).read_to_end(&mut start);
        read.map_err(|cause| Error::io("read the input", cause))?;
        let is_encrypted = header::looks_encrypted(&start);
        let input = Box::new(Cursor::new(start).chain(input));
        if is_encrypted { self.decrypt(input, name, cancel) } else { Ok(input) }
    }

    pub(crate) fn recipients(&self) -> &[Recipient] {
        &self.recipients
    }

    /// A stage that encrypts on its caller's thread.
    pub(crate) fn stage(&self, next: Box<dyn ByteSink>) -> Result<encrypt::Encrypt> {
        encrypt::Encrypt::new(&self.recipients, next)
    }

    /// Decrypts the object `name` at `location`.
    pub(crate) fn decrypt_seekable<R: Read + Seek>(
        &self,
        header: Option<Arc<Header>>,
        input: R,
        location: &str,
        name: &str,
    ) -> Result<decrypt::Seekable<R>> {
        let name = format!("{}/{name}", location.trim_end_matches('/'));
        decrypt::Seekable::new(&self.identities, header, input, &name)
    }
}

impl Cipher for AgeKeys {
    fn encrypt(&self, next: Box<dyn ByteSink>, cancel: &CancelToken) -> Result<Box<dyn ByteSink>> {
        Ok(Box::new(Offload::bytes(cancel, Box::new(self.stage(next)?))?))
    }

    fn decrypt(
        &self,
        input: Box<dyn Read + Send>,
        name: &str,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Read + Send>> {
        cancel.check()?;
        Ok(Box::new(decrypt::Decrypt::new(&self.identities, input, name)?))
    }

    fn ephemeral(&self) -> Result<Box<dyn Cipher>> {
        let identity = Identity::generate();
        Ok(Box::new(Self::new().recipient(identity.recipient()).identity(identity)))
    }
}
