//! Encryption, in a build that has it.

use std::io::Read;
use std::path::{Path, PathBuf};

use pgbase::age::{AgeKeys, AgeStore, Identity};
use pgbase::{CancelToken, Error, Result, Store, StreamTarget};

pub struct Keys(AgeKeys);

impl Keys {
    pub fn public(recipients: &[String]) -> Result<Self> {
        let mut keys = AgeKeys::new();
        for (text, number) in recipients.iter().zip(1..) {
            let invalid = |error| Error::other(format!("--encrypt-to number {number}: {error}"));
            keys = keys.recipient(text.parse().map_err(invalid)?);
        }
        keys.check_recipients()?;
        Ok(Self(keys))
    }

    pub fn secret(files: &[PathBuf]) -> Result<Self> {
        let mut keys = AgeKeys::new();
        for file in files {
            keys = Identity::read_file(file)?.into_iter().fold(keys, AgeKeys::identity);
        }
        Ok(Self(keys))
    }

    pub fn wrap(&self, store: Box<dyn Store>) -> Box<dyn Store> {
        Box::new(AgeStore::new(store, self.0.clone()))
    }

    pub fn seal(self, target: StreamTarget) -> StreamTarget {
        target.encryption(self.0)
    }

    /// Decrypts `input` if it is encrypted.
    pub fn decrypt(
        &self,
        input: Box<dyn Read + Send>,
        name: &Path,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Read + Send>> {
        self.0.decrypt_if_encrypted(input, &name.to_string_lossy(), cancel)
    }
}
