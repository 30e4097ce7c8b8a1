//! Encryption, in a build that has it.

use std::io::Read;
use std::path::{Path, PathBuf};

use pgbase::age::{AgeKeys, AgeStore, Identity, Recipient};
use pgbase::repo::Settings;
use pgbase::{CancelToken, Error, Repository, Result, Store, StreamTarget};

pub struct Keys(AgeKeys);

fn parse(recipients: &[String]) -> Result<Vec<Recipient>> {
    let parse_one = |(text, number): (&String, u32)| {
        text.parse().map_err(|error| Error::other(format!("--encrypt-to number {number}: {error}")))
    };
    recipients.iter().zip(1..).map(parse_one).collect()
}

impl Keys {
    pub fn public(recipients: &[String]) -> Result<Self> {
        let keys = parse(recipients)?.into_iter().fold(AgeKeys::new(), AgeKeys::recipient);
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

    /// Adds the public keys in `recipients` to the settings of a new repository.
    pub fn encrypt_to(settings: Settings, recipients: &[String]) -> Result<Settings> {
        Ok(parse(recipients)?.iter().fold(settings, Settings::with_recipient))
    }

    /// Gives `repository` the secret keys in `files`.
    pub fn unlock(mut repository: Repository, files: &[PathBuf]) -> Result<Repository> {
        for file in files {
            repository =
                Identity::read_file(file)?.into_iter().fold(repository, Repository::with_identity);
        }
        Ok(repository)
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
