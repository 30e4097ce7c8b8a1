//! What a lease says.

use std::collections::BTreeSet;

use pgbase_format::Lsn;
use serde::{Deserialize, Serialize};

use crate::BackupId;
use crate::document::optional_text;

/// What a [`Lease`](crate::Lease) keeps from expiring.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Needs {
    #[serde(with = "ids")]
    pub(crate) backups: BTreeSet<BackupId>,
    #[serde(with = "optional_text")]
    pub(crate) wal_from: Option<Lsn>,
}

impl Needs {
    /// Nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a backup, finished or not, and with it its parents and the WAL that follows it.
    pub fn backup(mut self, id: BackupId) -> Self {
        self.backups.insert(id);
        self
    }

    /// Adds the WAL from `lsn` on, of every timeline.
    pub fn wal_from(self, lsn: Lsn) -> Self {
        Self { wal_from: Some(self.wal_from.map_or(lsn, |earlier| earlier.min(lsn))), ..self }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.backups.extend(other.backups);
        self.wal_from = self.wal_from.into_iter().chain(other.wal_from).min();
    }
}

/// The most that a running expiry may remove.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Removal {
    /// With each backup, all that build on it.
    #[serde(with = "ids")]
    pub backups: BTreeSet<BackupId>,
    #[serde(with = "optional_text")]
    pub wal_before: Option<Lsn>,
}

impl Removal {
    pub fn touches(&self, needs: &Needs) -> bool {
        let takes_wal = needs.wal_from.zip(self.wal_before).is_some_and(|(from, end)| from < end);
        takes_wal || !self.backups.is_disjoint(&needs.backups)
    }
}

mod ids {
    use serde::{Deserializer, Serializer, de};

    use super::*;

    pub fn serialize<S: Serializer>(
        ids: &BTreeSet<BackupId>,
        output: S,
    ) -> Result<S::Ok, S::Error> {
        output.collect_seq(ids.iter().map(BackupId::as_str))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<BTreeSet<BackupId>, D::Error> {
        let texts = Vec::<String>::deserialize(input)?;
        texts.iter().map(|text| text.parse().map_err(de::Error::custom)).collect()
    }
}
