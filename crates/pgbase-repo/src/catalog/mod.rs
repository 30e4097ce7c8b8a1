//! The backups of a repository, as one listing found them.

mod listing;

use std::collections::HashMap;
use std::time::SystemTime;

use pgbase_core::{Error, Result};

use crate::{BackupId, BackupRecord, RepositoryError};

/// The backups of a repository, from [`Repository::catalog`](crate::Repository::catalog).
#[derive(Debug, Clone, Default)]
pub struct Catalog {
    backups: Vec<BackupRecord>,
    positions: HashMap<BackupId, usize>,
    unreadable: Vec<UnreadableBackup>,
    unfinished: Vec<UnfinishedBackup>,
    /// For each backup whose objects are not all there, the gravest loss and that object's name.
    losses: HashMap<BackupId, (Loss, String)>,
}

/// What a listing shows to be wrong with an object, the least first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Loss {
    /// Only a restore can tell whether it needs the end.
    CutShort,
    /// The backups that build on this one bring their own.
    MissingWal,
    Missing,
}

/// A backup whose record is damaged, or from a later release.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnreadableBackup {
    /// Its name.
    pub id: BackupId,
    /// What is wrong with its record.
    pub cause: RepositoryError,
}

/// Objects without a record: a backup that is running, was killed, or is being removed.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnfinishedBackup {
    /// Its name.
    pub id: BackupId,
    /// When its newest object was written, by the storage's clock.
    pub modified: SystemTime,
}

impl Catalog {
    pub(crate) fn new(mut backups: Vec<BackupRecord>) -> Self {
        // A merged backup ends when its chain does, and is the newer of the two.
        backups.sort_by_cached_key(|it| (it.order_time(), it.parent.is_none(), it.id.clone()));
        let positions = backups.iter().map(|record| record.id.clone()).zip(0..).collect();
        Self { backups, positions, ..Self::default() }
    }

    /// The finished backups, oldest first.
    pub fn backups(&self) -> &[BackupRecord] {
        &self.backups
    }

    /// The backups whose records cannot be read.
    pub fn unreadable(&self) -> &[UnreadableBackup] {
        &self.unreadable
    }

    /// The backups that have objects, but no record.
    pub fn unfinished(&self) -> &[UnfinishedBackup] {
        &self.unfinished
    }

    /// The backup `id`. Fails if it is absent or unreadable.
    pub fn get(&self, id: &BackupId) -> Result<&BackupRecord> {
        if let Some(&position) = self.positions.get(id) {
            return Ok(&self.backups[position]);
        }
        match self.unreadable.iter().find(|backup| backup.id == *id) {
            Some(backup) => Err(backup.cause.clone().into()),
            None => Err(RepositoryError::NoSuchBackup(id.clone()).into()),
        }
    }

    /// The backup `id`, or without one the newest.
    ///
    /// An older backup never stands in unasked: this fails if one that is unreadable may be newer.
    pub fn choose(&self, id: Option<&BackupId>) -> Result<&BackupRecord> {
        if let Some(id) = id {
            return self.get(id);
        }
        let newest = self.backups.last();
        // The id of a merged backup tells when it was merged, and not how old its data is.
        let begun = newest.map(|it| BackupId::before(it.start_time));
        let may_be_newer = |it: &&UnreadableBackup| {
            newest.is_none_or(|newest| it.id > newest.id || Some(&it.id) > begun.as_ref())
        };
        if let Some(backup) = self.unreadable.iter().rfind(may_be_newer) {
            let message = format!("{}; name an older backup to use that one", backup.cause);
            return Err(Error::new(Error::from(backup.cause.clone()).kind(), message));
        }
        newest.ok_or_else(|| RepositoryError::NoBackup.into())
    }

    /// The backups that restore `id`: a full one first, and `id` last.
    ///
    /// Fails if one of them is gone or unreadable, or lacks an object that the restore needs.
    pub fn chain(&self, id: &BackupId) -> Result<Vec<&BackupRecord>> {
        let broken =
            |reason| Err(RepositoryError::BrokenChain { backup: id.clone(), reason }.into());
        let mut link = self.get(id)?;
        let mut chain = vec![link];
        while let Some(parent) = &link.parent {
            link = match self.get(parent) {
                Ok(_) if chain.len() >= self.backups.len() => {
                    return broken("its parents form a loop".into());
                }
                Ok(record) => record,
                Err(cause) => return broken(format!("it needs backup {parent}, but {cause}")),
            };
            chain.push(link);
        }
        for record in &chain {
            let fatal = if record.id == *id { Loss::MissingWal } else { Loss::Missing };
            if let Some((_, name)) = self.losses.get(&record.id).filter(|it| it.0 >= fatal) {
                return broken(format!("{:?} is missing", record.id.object(name)));
            }
        }
        chain.reverse();
        Ok(chain)
    }

    /// Whether the listing shows nothing wrong with the chain of `id`, so that it is safe to build on.
    pub(crate) fn is_whole(&self, id: &BackupId) -> bool {
        self.chain(id).is_ok_and(|chain| chain.iter().all(|it| !self.losses.contains_key(&it.id)))
    }

    /// What the records and the listing alone show to be wrong, for people.
    pub fn problems(&self) -> Vec<String> {
        let problem = |record: &BackupRecord| match self.chain(&record.id) {
            Ok(_) => {
                let (_, name) = self.losses.get(&record.id)?;
                Some(format!("{:?} is cut short", record.id.object(name)))
            }
            Err(error) => Some(error.to_string()),
        };
        let unreadable = self.unreadable.iter().map(|backup| backup.cause.to_string());
        unreadable.chain(self.backups.iter().filter_map(problem)).collect()
    }
}

#[cfg(test)]
mod tests {
    use pgbase_core::ErrorKind;

    use super::*;

    fn backup(id: &str, parent: Option<&str>) -> BackupRecord {
        BackupRecord { parent: parent.map(|id| id.parse().unwrap()), ..BackupRecord::example(id) }
    }

    fn chain(catalog: &Catalog, id: &str) -> std::result::Result<String, String> {
        let chain = catalog.chain(&id.parse().unwrap()).map_err(|error| error.to_string())?;
        Ok(chain.iter().map(|record| record.id.as_str()).collect())
    }

    #[test]
    fn a_chain_is_whole_or_says_what_it_lacks() {
        let links = [("a", None), ("b", Some("a")), ("c", Some("b")), ("d", Some("gone"))];
        let looped = [("x", Some("y")), ("y", Some("x"))];
        let records = links.into_iter().chain(looped).map(|(id, parent)| backup(id, parent));
        let mut catalog = Catalog::new(records.collect());
        assert_eq!(chain(&catalog, "c").unwrap(), "abc");
        assert!(chain(&catalog, "d").unwrap_err().contains("no backup gone"));
        assert!(chain(&catalog, "x").unwrap_err().contains("loop"));
        catalog.losses.insert("b".parse().unwrap(), (Loss::MissingWal, "0002.tar".into()));
        assert!(chain(&catalog, "b").is_err() && chain(&catalog, "c").is_ok());
        catalog.losses.insert("b".parse().unwrap(), (Loss::Missing, "0001.tar".into()));
        assert!(chain(&catalog, "c").unwrap_err().contains("backups/b/0001.tar"));
        assert_eq!(chain(&catalog, "a").unwrap(), "a");
    }

    #[test]
    fn an_older_backup_does_not_stand_in_for_an_unreadable_one() {
        let mut catalog = Catalog::new(vec![backup("2", None)]);
        let cause = RepositoryError::Damaged { object: "record".into(), reason: "cut".into() };
        catalog
            .unreadable
            .push(UnreadableBackup { id: "1".parse().unwrap(), cause: cause.clone() });
        assert_eq!(catalog.choose(None).unwrap().id.as_str(), "2");
        catalog.unreadable.push(UnreadableBackup { id: "3".parse().unwrap(), cause });
        assert_eq!(catalog.choose(None).unwrap_err().kind(), ErrorKind::Corrupt);
        assert!(catalog.choose(Some(&"2".parse().unwrap())).is_ok());

        // Monday's chain was merged on Wednesday, and Tuesday's record is damaged.
        let mut merged = backup("20260107T000000Z-0", None);
        merged.start_time = "2026-01-05T00:00:00Z".parse().unwrap();
        catalog = Catalog { unreadable: catalog.unreadable, ..Catalog::new(vec![merged]) };
        catalog.unreadable[1].id = "20260106T000000Z-0".parse().unwrap();
        assert!(catalog.choose(None).is_err());
    }
}
