//! What a verification of a repository found.

use std::fmt;

use pgbase_core::{Error, ErrorKind};

use crate::{BackupId, WalVerification};

/// How many backups a message names, of the unrestorable and of the good.
const MOST_NAMED: usize = 10;

/// What was found of one backup.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackupVerdict {
    /// The backup.
    pub id: BackupId,
    /// What is wrong with its own objects. It may restore all the same, as it does without its index.
    pub problems: Vec<String>,
    /// Why it cannot be restored, which may be for a parent's damage. `None` if it can.
    pub unrestorable: Option<String>,
}

/// What a [`RepositoryVerify`](crate::RepositoryVerify) found.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct RepositoryReport {
    /// The backups that were checked, oldest first, and then those whose records cannot be read.
    pub backups: Vec<BackupVerdict>,
    /// What was found in the WAL archive, unless only one chain was checked. Its problems limit
    /// recovery to a point in time, but no backup needs it to be restored.
    pub wal: Option<WalVerification>,
    /// What else is wrong.
    pub problems: Vec<String>,
    /// The stored bytes of the backups, before encryption.
    pub stored_bytes: u64,
}

impl RepositoryReport {
    /// Whether nothing at all is wrong.
    pub fn is_sound(&self) -> bool {
        let is_sound = |it: &BackupVerdict| it.problems.is_empty() && it.unrestorable.is_none();
        self.problems.is_empty()
            && self.wal.iter().all(|wal| wal.problems().is_empty())
            && self.backups.iter().all(is_sound)
    }

    /// The backups that can be restored.
    pub fn restorable(&self) -> impl Iterator<Item = &BackupId> {
        self.backups.iter().filter(|it| it.unrestorable.is_none()).map(|it| &it.id)
    }

    /// The backups that cannot.
    pub fn unrestorable(&self) -> impl Iterator<Item = &BackupId> {
        self.backups.iter().filter(|it| it.unrestorable.is_some()).map(|it| &it.id)
    }
}

/// A repository is damaged. Get it with [`Error::downcast_ref`].
#[derive(Debug, Clone)]
pub struct DamagedRepository(pub(super) RepositoryReport);

impl DamagedRepository {
    /// All that was found.
    pub fn report(&self) -> &RepositoryReport {
        &self.0
    }
}

fn name<'a>(ids: impl Iterator<Item = &'a BackupId>) -> String {
    let ids: Vec<_> = ids.map(BackupId::as_str).collect();
    match ids.len() {
        0 => "none".into(),
        1..=MOST_NAMED => ids.join(", "),
        count => format!("{} and {} more", ids[..MOST_NAMED].join(", "), count - MOST_NAMED),
    }
}

impl fmt::Display for DamagedRepository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (lost, good) = (name(self.0.unrestorable()), name(self.0.restorable()));
        write!(
            f,
            "the repository is damaged; backups that cannot be restored: {lost}; still good: {good}"
        )
    }
}

impl std::error::Error for DamagedRepository {}

impl From<DamagedRepository> for Error {
    fn from(error: DamagedRepository) -> Self {
        Self::new(ErrorKind::Corrupt, error)
    }
}
