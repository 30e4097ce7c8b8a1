//! The backups of a repository, as one listing found them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::time::SystemTime;

use pgbase_core::{CancelToken, Error, ErrorKind, Result, names, workers};

use crate::id::BACKUPS;
use crate::record::RECORD;
use crate::{BackupId, BackupRecord, Repository, RepositoryError};

/// Records are small, so the time to fetch many from a bucket is all round trips.
const FETCHES: NonZeroUsize = NonZeroUsize::new(48).unwrap();

/// The backups of a repository, from [`Repository::catalog`].
#[derive(Debug, Clone, Default)]
pub struct Catalog {
    backups: Vec<BackupRecord>,
    positions: HashMap<BackupId, usize>,
    unreadable: Vec<UnreadableBackup>,
    unfinished: Vec<UnfinishedBackup>,
    /// For each backup that lacks volumes, one of them.
    missing: HashMap<BackupId, String>,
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
        backups.sort_by_cached_key(|it| (it.end_time, it.parent.is_none(), it.id.clone()));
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
        let may_be_newer = |it: &&UnreadableBackup| newest.is_none_or(|newest| it.id > newest.id);
        if let Some(backup) = self.unreadable.iter().rfind(may_be_newer) {
            let message = format!("{}; name an older backup to use that one", backup.cause);
            return Err(Error::new(Error::from(backup.cause.clone()).kind(), message));
        }
        newest.ok_or_else(|| RepositoryError::NoBackup.into())
    }

    /// The backups that restore `id`: a full one first, and `id` last.
    ///
    /// Fails if one of them is gone or unreadable, or lacks a volume.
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
            if let Some(name) = self.missing.get(&record.id) {
                return broken(format!("{:?} is missing", record.id.object(name)));
            }
        }
        chain.reverse();
        Ok(chain)
    }
}

/// The objects that a listing found under one backup's prefix.
struct Listed {
    /// Without `.age`.
    names: HashSet<String>,
    newest: SystemTime,
}

impl Listed {
    fn new() -> Self {
        Self { names: HashSet::new(), newest: SystemTime::UNIX_EPOCH }
    }

    fn add(&mut self, name: &str, modified: SystemTime) {
        self.names.insert(name.strip_suffix(names::ENCRYPTED_SUFFIX).unwrap_or(name).into());
        self.newest = self.newest.max(modified);
    }

    /// A volume of `record` that is not here. Its other objects can be done without.
    fn missing_volume<'a>(&self, record: &'a BackupRecord) -> Option<&'a str> {
        let mut names = record.objects.iter().map(|object| object.name.as_str());
        names.find(|name| name.contains(".tar") && !self.names.contains(*name))
    }
}

type Found = std::result::Result<BackupRecord, UnreadableBackup>;

impl Repository {
    /// Lists the backups and reads their records. It needs no key, and fails if it cannot see them all.
    pub fn catalog(&self, cancel: &CancelToken) -> Result<Catalog> {
        let mut listed = BTreeMap::new();
        let (mut backups, mut unreadable, mut missing) = (Vec::new(), Vec::new(), HashMap::new());
        for found in self.find_records(&mut listed, cancel)? {
            let id = found.as_ref().map_or_else(|backup| &backup.id, |record| &record.id);
            let objects = listed.remove(id).unwrap_or_else(Listed::new);
            let record = match found {
                Ok(record) => record,
                Err(backup) => {
                    unreadable.push(backup);
                    continue;
                }
            };
            if objects.missing_volume(&record).is_some() {
                // A listing is no snapshot, and the backup may have been committed or removed meanwhile.
                let objects = self.list_backup(&record.id, cancel)?;
                if !objects.names.contains(RECORD) {
                    continue;
                }
                if let Some(name) = objects.missing_volume(&record) {
                    missing.insert(record.id.clone(), name.into());
                }
            }
            backups.push(record);
        }
        unreadable.sort_by(|a, b| a.id.cmp(&b.id));
        let unfinished =
            listed.into_iter().map(|(id, it)| UnfinishedBackup { id, modified: it.newest });
        Ok(Catalog {
            unreadable,
            unfinished: unfinished.collect(),
            missing,
            ..Catalog::new(backups)
        })
    }

    /// Fetches the records while the listing goes on, and notes all objects in `listed`.
    fn find_records(
        &self,
        listed: &mut BTreeMap<BackupId, Listed>,
        cancel: &CancelToken,
    ) -> Result<Vec<Found>> {
        let cancel = cancel.child();
        let recorded = self.storage().list(BACKUPS, &cancel)?.filter_map(|entry| {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => return Some(Err(error)),
            };
            let (id, name) = BackupId::of_object(&entry.name)?;
            listed.entry(id.clone()).or_insert_with(Listed::new).add(name, entry.modified);
            (name == RECORD).then_some(Ok(id))
        });
        let found = Mutex::new(Vec::new());
        let fetch = |(): &mut (), id: Result<BackupId>| {
            let id = id?;
            let record = match self.record(&id, &cancel) {
                Ok(record) => Ok(record),
                // It has expired since the listing.
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                Err(error) => match error.downcast_ref::<RepositoryError>() {
                    Some(cause) => Err(UnreadableBackup { id, cause: cause.clone() }),
                    None => return Err(error),
                },
            };
            crate::lock(&found).push(record);
            Ok(())
        };
        workers::for_each(FETCHES, &cancel, recorded, || (), fetch)?;
        Ok(std::mem::take(&mut crate::lock(&found)))
    }

    fn list_backup(&self, id: &BackupId, cancel: &CancelToken) -> Result<Listed> {
        let mut listed = Listed::new();
        for entry in self.storage().list(&id.object(""), cancel)? {
            let entry = entry?;
            if let Some((_, name)) = BackupId::of_object(&entry.name) {
                listed.add(name, entry.modified);
            }
        }
        Ok(listed)
    }
}

#[cfg(test)]
mod tests {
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
        catalog.missing.insert("b".parse().unwrap(), "0001.tar".into());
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
    }
}
