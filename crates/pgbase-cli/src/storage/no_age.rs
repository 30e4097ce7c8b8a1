//! Stands in for `age.rs` in a build without encryption: whatever needs a key is refused.

use std::io::Read;
use std::path::{Path, PathBuf};

use pgbase::repo::Settings;
use pgbase::{CancelToken, Error, Repository, Result, Store, StreamTarget};

/// Always an empty set.
pub struct Keys;

impl Keys {
    pub fn public(_: &[String]) -> Result<Self> {
        Err(Error::other("this build has no encryption (its \"age\" feature is off)"))
    }

    pub fn secret(files: &[PathBuf]) -> Result<Self> {
        if files.is_empty() { Ok(Self) } else { Self::public(&[]) }
    }

    pub fn encrypt_to(settings: Settings, recipients: &[String]) -> Result<Settings> {
        if recipients.is_empty() { Ok(settings) } else { Self::public(&[]).map(|_| settings) }
    }

    pub fn unlock(repository: Repository, files: &[PathBuf]) -> Result<Repository> {
        Self::secret(files).map(|_| repository)
    }

    pub fn wrap(&self, store: Box<dyn Store>) -> Box<dyn Store> {
        store
    }

    pub fn seal(self, _: StreamTarget) -> StreamTarget {
        unreachable!("there are no public keys to seal with")
    }

    pub fn decrypt(
        &self,
        input: Box<dyn Read + Send>,
        _: &Path,
        _: &CancelToken,
    ) -> Result<Box<dyn Read + Send>> {
        Ok(input)
    }
}
