//! Makes a full backup from a chain, without the server.

use std::num::NonZeroUsize;

use pgbase_core::{Backup, CancelToken, Context, ErrorKind, Event, Phase, Result};

use crate::stored::index::Index;
use crate::volume::INDEX;
use crate::{BackupId, BackupRecord, Repository, RepositoryTarget};

/// Adds to a repository the full backup that one of its incremental backups and its parents stand for.
///
/// The new backup has the incremental one's label, times and positions, and later backups can build on
/// it. The chain stays until it expires.
#[derive(Debug)]
#[must_use = "a merge does nothing until it is run"]
pub struct RepositoryMerge {
    repository: Repository,
    backup: Option<BackupId>,
    jobs: Option<NonZeroUsize>,
    context: Context,
}

/// What a [`RepositoryMerge`] did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct MergeReport {
    /// The full backup.
    pub record: BackupRecord,
    /// The backups that it was made from, oldest first. None if it was there already.
    pub merged: Vec<BackupId>,
}

impl RepositoryMerge {
    /// Describes the merge of the newest backup's chain. Nothing is opened yet.
    pub fn new(repository: &Repository) -> Self {
        Self { repository: repository.clone(), backup: None, jobs: None, context: Context::new() }
    }

    /// Merges the chain that ends in this backup.
    pub fn backup(self, id: BackupId) -> Self {
        Self { backup: Some(id), ..self }
    }

    /// Sets how many threads read, and the target's [`jobs`](RepositoryTarget::jobs).
    pub fn jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs: Some(jobs), ..self }
    }

    /// Sets the function that receives progress and warnings, as [`Backup::observer`] does.
    ///
    /// The [`Phase`]s are `Transfer`, `Check` and `Commit`.
    pub fn observer(self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { context: self.context.with_observer(observer), ..self }
    }

    /// Makes `cancel` stop the merge.
    pub fn cancel_token(self, cancel: &CancelToken) -> Self {
        Self { context: self.context.with_cancel_token(cancel), ..self }
    }

    /// Merges, blocking until the new backup is durable or cleaned up.
    ///
    /// A backup that is full already is left alone. But if its index is lost, it is copied, so that
    /// the repository has it with an index again.
    pub fn run(self) -> Result<MergeReport> {
        let Self { repository, backup, jobs, context } = self;
        let cancel = context.cancel_token();
        let (_lease, parents, record) = repository.lease_chain(backup.as_ref(), cancel)?;
        if parents.is_empty() {
            let index = repository.open_hashed(&record, INDEX, cancel);
            match index.and_then(|input| Index::read(input, &record.objects, cancel)) {
                Ok(_) => return Ok(MergeReport { record, merged: Vec::new() }),
                Err(error) if error.kind() == ErrorKind::Corrupt => {}
                Err(error) => return Err(error),
            }
        }
        let chain = || parents.iter().chain([&record]);
        let mut source = repository.source_of(chain(), &context);
        let mut target = RepositoryTarget::new(&repository)?.merging(&record);
        if let Some(jobs) = jobs {
            (source, target) = (source.jobs(jobs), target.jobs(jobs));
        }
        let (committed, observed) = (target.committed_record(), context.clone());
        let show = move |event: Event<'_>| {
            // A chain has no checkpoint to wait for.
            if !matches!(event, Event::Phase(Phase::Checkpoint) | Event::Started(_)) {
                observed.emit(event);
            }
        };
        Backup::new(source, target).cancel_token(cancel).observer(show).run()?;
        let merged = chain().map(|record| record.id.clone()).collect();
        Ok(MergeReport { record: committed()?, merged })
    }
}
