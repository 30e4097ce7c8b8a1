//! A store that encrypts another.

use std::io::{ErrorKind, Read};

use astreamer::{ByteSink, Tee};
use pgbase_core::{
    BackupInfo, CancelToken, Cipher, Context, Error, NewObject, Receipt, Result, Store, names,
};

use crate::AgeKeys;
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

fn encrypted(name: &str) -> String {
    format!("{name}{}", names::ENCRYPTED_SUFFIX)
}

fn is_absent(error: &Error) -> bool {
    matches!(error, Error::Io { cause, .. } if cause.kind() == ErrorKind::NotFound)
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
        // A tag of 16 bytes follows each 64 KiB.
        let estimate = object.estimated_bytes().map(|bytes| bytes.saturating_add(bytes >> 12));
        let create =
            |name: &str| self.inner.create(&NewObject::new(name).with_estimated_bytes(estimate));
        let encrypt = || self.keys.encrypt(create(&encrypted(object.name()))?, &self.cancel);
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
        let mut plain: Vec<String> = stored
            .iter()
            .filter(|name| *name != names::MANIFEST_OUTLINE)
            .map(|name| name.strip_suffix(names::ENCRYPTED_SUFFIX).unwrap_or(name).to_owned())
            .collect();
        plain.sort();
        plain.dedup();
        Ok(plain)
    }

    fn open(&self, name: &str, cancel: &CancelToken) -> Result<Box<dyn Read + Send>> {
        let stored = encrypted(name);
        match self.inner.open(&stored, cancel) {
            Err(error) if is_absent(&error) => self.inner.open(name, cancel),
            input => {
                let name = format!("{}/{stored}", self.location().trim_end_matches('/'));
                self.keys.decrypt(input?, &name, cancel)
            }
        }
    }
}
