//! What a restore tells its caller.

use pgbase_core::{BackupReport, DryRun};
use pgbase_restore::ChainPlan;

use crate::{BackupRecord, RecoveryPlan};

/// The result of a [`RepositoryRestore`](crate::RepositoryRestore).
#[derive(Debug, Clone)]
pub struct Restored {
    pub(super) recovery: RecoveryPlan,
    pub(super) report: BackupReport,
}

impl Restored {
    /// The backups that were read: a full one first, and the one that was restored last.
    pub fn chain(&self) -> &[BackupRecord] {
        self.recovery.chain()
    }

    /// How the server recovers.
    pub fn recovery(&self) -> &RecoveryPlan {
        &self.recovery
    }

    /// What was written and checked, and how long it took.
    pub fn report(&self) -> &BackupReport {
        &self.report
    }
}

/// What [`RepositoryRestore::dry_run`](crate::RepositoryRestore::dry_run) found.
#[derive(Debug, Clone)]
pub struct RestorePreview {
    pub(super) recovery: RecoveryPlan,
    pub(super) plan: ChainPlan,
    pub(super) changes: Option<DryRun>,
}

impl RestorePreview {
    /// The backups that would be read: a full one first, and the one to restore last.
    pub fn chain(&self) -> &[BackupRecord] {
        self.recovery.chain()
    }

    /// How the server recovers.
    pub fn recovery(&self) -> &RecoveryPlan {
        &self.recovery
    }

    /// The files of the result, and what a restore into an empty directory reads of each backup.
    pub fn plan(&self) -> &ChainPlan {
        &self.plan
    }

    /// What a delta restore would fetch and remove.
    pub fn changes(&self) -> Option<&DryRun> {
        self.changes.as_ref()
    }
}
