//! The answer to a request for recovery.

use pgbase_core::{CancelToken, Error, Result};
use pgbase_format::{Lsn, WalSegment};

use super::planner::Planner;
use super::{Recovery, RecoveryTarget};
use crate::{BackupRecord, Repository, WalFile};

/// How often a plan is made, if the repository keeps changing under it.
const ATTEMPTS: usize = 3;

/// Something that was listed, and was gone when it was needed.
#[derive(Debug, thiserror::Error)]
#[error("{0} left the repository while the recovery was planned")]
pub(super) struct Vanished(pub String);

/// A segment that the planning read, and found damaged.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(super) struct DamagedSegment {
    pub segment: WalSegment,
    pub cause: Error,
}

pub(super) fn until_settled<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..ATTEMPTS {
        match attempt() {
            Err(error) if error.downcast_ref::<Vanished>().is_some() => {}
            outcome => return outcome,
        }
    }
    attempt()
}

/// Which backups, timeline and WAL reach a target. See [`Repository::plan_recovery`].
#[derive(Debug, Clone)]
pub struct RecoveryPlan {
    pub(super) chain: Vec<BackupRecord>,
    pub(super) timeline: u32,
    /// The same, or a descendant of which the archive has no segment yet.
    pub(super) asked_timeline: u32,
    /// Where the way to such a descendant leaves the timeline.
    pub(super) fork: Option<Lsn>,
    /// The value of `recovery_target_timeline`.
    pub(super) timeline_setting: String,
    pub(super) stop: RecoveryTarget,
    pub(super) wal: Vec<WalFile>,
    pub(super) has_archive: bool,
    /// Whether the archive's history of the backup's timeline is another server's.
    pub(super) has_other_history: bool,
    pub(super) warnings: Vec<String>,
}

impl RecoveryPlan {
    /// The backup to restore.
    pub fn backup(&self) -> &BackupRecord {
        self.chain.last().expect("a chain has a backup")
    }

    /// That backup, after those that it builds on.
    pub fn chain(&self) -> &[BackupRecord] {
        &self.chain
    }

    /// The timeline that the server follows.
    pub fn timeline(&self) -> u32 {
        self.timeline
    }

    /// Where the server is told to stop. This gives the state that was asked for, in other words
    /// where the server would not find the target, such as a time that no transaction follows.
    pub fn stop(&self) -> &RecoveryTarget {
        &self.stop
    }

    /// The archived WAL that follows the backup without a hole. The target lies within it.
    pub fn wal(&self) -> &[WalFile] {
        &self.wal
    }

    /// Whether the repository holds any WAL. If not, the server replays only the backup's own, and
    /// never calls the [fetch command](Recovery::fetch_command).
    pub fn uses_archive(&self) -> bool {
        self.has_archive
    }

    /// What the user should know before relying on the result.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Repository {
    /// Finds the chain, the timeline and the WAL that reach the target, and changes nothing.
    ///
    /// For a time or an LSN it reads the last segments. For a transaction or a name it reads the WAL
    /// until it finds it, from the newest backup backward. If the target cannot be reached, it fails
    /// with [`RepositoryError::Unreachable`](crate::RepositoryError::Unreachable).
    pub fn plan_recovery(&self, recovery: &Recovery, cancel: &CancelToken) -> Result<RecoveryPlan> {
        until_settled(|| {
            let (mut inventory, _) = self.inventory(cancel)?;
            loop {
                let outcome =
                    Planner { repository: self, inventory: &inventory, recovery, cancel }.plan();
                // A target before a damaged segment can still be reached.
                match outcome.as_ref().err().and_then(Error::downcast_ref::<DamagedSegment>) {
                    Some(it) if !inventory.damaged.contains_key(&it.segment) => {
                        inventory.damaged.insert(it.segment, it.to_string());
                    }
                    _ => return outcome,
                }
            }
        })
    }
}
