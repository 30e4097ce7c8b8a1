//! The backups of a repository, as one listing found them.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::time::SystemTime;

use pgbase_core::{CancelToken, Error, ErrorKind, Result, workers};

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
        backups.sort_by(|a, b| (a.end_time, &a.id).cmp(&(b.end_time, &b.id)));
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
        chain.reverse();
        Ok(chain)
    }
}

impl Repository {
    /// Lists the backups and reads their records. It needs no key, and fails if it cannot see them all.
    pub fn catalog(&self, cancel: &CancelToken) -> Result<Catalog> {
        let cancel = cancel.child();
        let mut last_written = BTreeMap::new();
        let recorded = self.storage().list(BACKUPS, &cancel)?.filter_map(|entry| {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => return Some(Err(error)),
            };
            let (id, name) = BackupId::of_object(&entry.name)?;
            let modified = last_written.entry(id.clone()).or_insert(entry.modified);
            *modified = entry.modified.max(*modified);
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

        let (mut backups, mut unreadable) = (Vec::new(), Vec::new());
        for record in crate::lock(&found).drain(..) {
            match record {
                Ok(record) => backups.push(record),
                Err(backup) => unreadable.push(backup),
            }
        }
        unreadable.sort_by(|a, b| a.id.cmp(&b.id));
        for id in backups.iter().map(|it| &it.id).chain(unreadable.iter().map(|it| &it.id)) {
            last_written.remove(id);
        }
        let unfinished =
            last_written.into_iter().map(|(id, modified)| UnfinishedBackup { id, modified });
        Ok(Catalog { unreadable, unfinished: unfinished.collect(), ..Catalog::new(backups) })
    }
}
