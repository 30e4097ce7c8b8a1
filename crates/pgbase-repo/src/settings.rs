//! `repository.json`.

use astreamer::{Codec, Compression};
use serde::{Deserialize, Serialize};

use crate::document::optional_text;

pub(crate) const SETTINGS: &str = "repository.json";

/// How a repository stores all that is put in it. The default is zstd, and no encryption.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Settings {
    #[serde(with = "optional_text")]
    compression: Option<Compression>,
    recipients: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self::new()
    }
}

impl Settings {
    /// The default settings.
    pub fn new() -> Self {
        Self { compression: Some(Compression::new(Codec::Zstd)), recipients: Vec::new() }
    }

    /// Sets the codec and its level, or with `None` no compression.
    pub fn with_compression(self, compression: Option<Compression>) -> Self {
        Self { compression, ..self }
    }

    /// Adds a public key to encrypt to. Each recipient can decrypt alone.
    #[cfg(feature = "age")]
    pub fn with_recipient(mut self, recipient: &pgbase_age::Recipient) -> Self {
        self.recipients.push(recipient.to_string());
        self
    }

    /// The codec and its level.
    pub fn compression(&self) -> Option<&Compression> {
        self.compression.as_ref()
    }

    /// The public keys to which data is encrypted, as `age-keygen` prints them.
    pub fn recipients(&self) -> &[String] {
        &self.recipients
    }

    /// Whether data is encrypted.
    pub fn is_encrypted(&self) -> bool {
        !self.recipients.is_empty()
    }
}
