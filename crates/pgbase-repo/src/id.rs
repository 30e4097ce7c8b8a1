//! The names of backups.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use pgbase_core::{Error, Result};

use crate::RepositoryError;

/// Where the objects of all backups are.
pub(crate) const BACKUPS: &str = "backups/";
const MAX_LENGTH: usize = 64;

/// The name of a backup, such as `20260114T020000Z-5f3a9c1e`: when it was begun, and a random part.
///
/// It is made by parsing that text, and displays as it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BackupId(String);

impl BackupId {
    /// A name that no other host will choose.
    pub(crate) fn generate(now: Timestamp) -> Result<Self> {
        let random = getrandom::u32()
            .map_err(|cause| Error::other(format!("could not get a random number: {cause}")))?;
        Ok(Self(format!("{}-{random:08x}", Self::before(now))))
    }

    /// Sorts before the ids that are made at `time`, and after earlier ones.
    pub(crate) fn before(time: Timestamp) -> Self {
        Self(time.strftime("%Y%m%dT%H%M%SZ").to_string())
    }

    /// The backup that the object `name` belongs to, and the rest of the name.
    pub(crate) fn of_object(name: &str) -> Option<(Self, &str)> {
        let (id, rest) = name.strip_prefix(BACKUPS)?.split_once('/')?;
        Some((id.parse().ok()?, rest))
    }

    /// The whole name of one of this backup's objects. An empty `name` gives the prefix of all.
    pub(crate) fn object(&self, name: &str) -> String {
        format!("{BACKUPS}{self}/{name}")
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Takes only letters, digits and `-`, so that an id is safe in any path.
impl FromStr for BackupId {
    type Err = RepositoryError;

    fn from_str(text: &str) -> Result<Self, RepositoryError> {
        let is_safe = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        if !is_safe || text.is_empty() || text.len() > MAX_LENGTH {
            return Err(RepositoryError::InvalidId(text.chars().take(MAX_LENGTH).collect()));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for BackupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
