//! A store that encrypts another.

use std::io::Read;

use astreamer::{ByteSink, ErrorKind, Tee};
use pgbase_core::{
    BackupInfo, CancelToken, Cipher, Context, NewObject, Receipt, Result, Store, names,
};
use pgbase_storage::ReadSeek;

use crate::AgeKeys;
use crate::layout::{encrypted_name, encrypted_size};
use crate::outline::Outline;

/// Keeps each object in another store, encrypted and with `.age` added to its name.
///
/// Writing needs a recipient. Beside the encrypted manifest it leaves
/// [`names::MANIFEST_OUTLINE`] readable, on which a host without the secret key can base the next
/// incremental backup.
///
/// Reading shows the objects under their plain names and hides the outline. Objects that are not
/// encrypted are read as they are. Its own failures are [`AgeError`](crate::AgeError)s.
#[derive(Debug)]
pub struct AgeStore<S> {
    inner: S,
    keys: AgeKeys,
    cancel: CancelToken,
}

impl<S: Store> AgeStore<S> {
    /// Wraps `inner`. Nothing is opened or created yet.
    pub fn new(inner: S, keys: AgeKeys) -> Self {
        Self { inner, keys, cancel: CancelToken::new() }
    }
}

impl<S: Store> Store for AgeStore<S> {
    fn location(&self) -> String {
        self.inner.location()
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        self.keys.check_recipients()?;
        self.cancel = context.cancel_token().clone();
        self.inner.prepare(context)
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        self.inner.begin(info)
    }

    fn create(&self, object: &NewObject<'_>) -> Result<Box<dyn ByteSink>> {
        let estimate = object.estimated_bytes().map(encrypted_size);
        let create =
            |name: &str| self.inner.create(&NewObject::new(name).with_estimated_bytes(estimate));
        let encrypt = || self.keys.encrypt(create(&encrypted_name(object.name()))?, &self.cancel);
        if object.name() != names::MANIFEST {
            return encrypt();
        }
        // The outline first, so that the manifest is still the last to appear.
        let outline: Box<dyn ByteSink> =
            Box::new(Outline::new(create(names::MANIFEST_OUTLINE)?, &self.cancel)?);
        Ok(Box::new(Tee::new(outline, encrypt()?)))
    }

    fn commit(&mut self) -> Result<Receipt> {
        self.inner.commit()
    }

    fn abort(&mut self) -> Result<()> {
        self.inner.abort()
    }

    fn directories(&self) -> Vec<std::path::PathBuf> {
        self.inner.directories()
    }

    fn list(&self, cancel: &CancelToken) -> Result<Vec<String>> {
        let stored = self.inner.list(cancel)?;
        let shown = stored.iter().filter(|name| *name != names::MANIFEST_OUTLINE);
        let mut plain: Vec<String> = shown
            .map(|name| name.strip_suffix(names::ENCRYPTED_SUFFIX).unwrap_or(name).into())
            .collect();
        plain.sort();
        plain.dedup();
        Ok(plain)
    }

    fn open(&self, name: &str, cancel: &CancelToken) -> Result<Box<dyn Read + Send>> {
        let stored = encrypted_name(name);
        match self.inner.open(&stored, cancel) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.inner.open(name, cancel),
            input => {
                let name = format!("{}/{stored}", self.location().trim_end_matches('/'));
                self.keys.decrypt(input?, &name, cancel)
            }
        }
    }

    fn open_seekable(&self, name: &str, cancel: &CancelToken) -> Result<Option<Box<dyn ReadSeek>>> {
        let stored = encrypted_name(name);
        match self.inner.open_seekable(&stored, cancel) {
            Ok(Some(input)) => Ok(Some(Box::new(self.keys.decrypt_seekable(
                None,
                input,
                &self.location(),
                &stored,
            )?))),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.inner.open_seekable(name, cancel)
            }
            outcome => outcome,
        }
    }
}
