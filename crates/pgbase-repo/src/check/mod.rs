//! A quick look at whether a repository is doing its job.

mod switch;

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use pgbase_client::Config;
use pgbase_core::{Context, Result};
use pgbase_format::WalSegment;

use crate::recovery::inventory::Inventory;
use crate::{BackupId, BackupRecord, Repository, WalListing, format_time};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Checks that the backups are recent and have their chains, that the archive has no hole, and
/// that a server's WAL arrives. It reads no data, and needs no key.
#[derive(Debug)]
#[must_use = "a check does nothing until it is run"]
pub struct Check {
    repository: Repository,
    max_age: Option<Duration>,
    server: Option<Config>,
    timeout: Duration,
    context: Context,
}

/// Something that a [`Check`] found wrong.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CheckProblem {
    /// Nothing can be restored.
    #[error("the repository has no backup that can be restored")]
    NoBackup,
    /// The newest backup is too old.
    #[error("the newest backup is too old: {backup} ended at {}", format_time(*end_time))]
    #[non_exhaustive]
    TooOld {
        /// The backup.
        backup: BackupId,
        /// When it ended.
        end_time: Timestamp,
    },
    /// A backup lacks its record, a parent or a volume.
    #[error("{0}")]
    BrokenBackup(String),
    /// This segment is missing, and later ones are there.
    #[error("the archive has a hole: segment {0} is missing, and no recovery can pass it")]
    Hole(WalSegment),
    /// No backup is known to be an ancestor of the timeline that the server writes.
    #[error("no backup leads to timeline {0}, which the server is on; take one")]
    NoAncestor(u32),
    /// The server ended a segment, and the repository did not get it.
    #[error("segment {segment} did not arrive: {reason}")]
    #[non_exhaustive]
    NotArchived {
        /// The segment.
        segment: WalSegment,
        /// What the server says of its archiving.
        reason: String,
    },
    /// The server could not be made to end a segment, or is another cluster.
    #[error("could not test the server's archiving: {0}")]
    Server(String),
}

/// What a [`Check`] found.
#[derive(Debug, Clone)]
#[must_use = "the check has passed only if there are no problems"]
pub struct CheckReport {
    problems: Vec<CheckProblem>,
    newest_backup: Option<BackupRecord>,
    archived: Option<WalSegment>,
}

impl CheckReport {
    /// Empty if all is well.
    pub fn problems(&self) -> &[CheckProblem] {
        &self.problems
    }

    /// The newest backup whose chain is whole.
    pub fn newest_backup(&self) -> Option<&BackupRecord> {
        self.newest_backup.as_ref()
    }

    /// The segment that the server was made to end, if it arrived.
    pub fn archived(&self) -> Option<WalSegment> {
        self.archived
    }
}

impl Check {
    /// Describes a check of the repository alone.
    pub fn new(repository: &Repository) -> Self {
        let (repository, context) = (repository.clone(), Context::new());
        Self { repository, max_age: None, server: None, timeout: DEFAULT_TIMEOUT, context }
    }

    /// Sets how long ago the newest backup may have ended.
    pub fn max_age(self, max_age: Option<Duration>) -> Self {
        Self { max_age, ..self }
    }

    /// Makes this primary end a segment, and waits for that to arrive. The login needs the right to
    /// call `pg_switch_wal`. Without a [`max_age`](Self::max_age), this may precede the first backup.
    pub fn server(self, server: Option<Config>) -> Self {
        Self { server, ..self }
    }

    /// Sets how long the segment may take. The default is a minute.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Makes `cancel` stop it.
    pub fn cancel_token(self, cancel: &pgbase_core::CancelToken) -> Self {
        Self { context: self.context.with_cancel_token(cancel), ..self }
    }

    /// Fails only if it cannot read the repository. All else is in the report.
    pub fn run(self) -> Result<CheckReport> {
        let switched = self.server.as_ref().map(|config| self.switch(config)).transpose()?;
        let (inventory, listing) = self.repository.inventory(self.context.cancel_token())?;
        let mut problems = self.backup_problems(&inventory, Timestamp::now());
        problems.extend(holes(&inventory, &listing).into_iter().map(CheckProblem::Hole));
        let newest_backup = inventory.usable().next_back().cloned();
        let archived = switched.and_then(|it| it.map_err(|problem| problems.push(problem)).ok());
        if let Some(timeline) = archived.map(|segment| segment.timeline())
            && newest_backup.is_some()
            && inventory.usable_for(timeline).next().is_none()
        {
            problems.push(CheckProblem::NoAncestor(timeline));
        }
        Ok(CheckReport { problems, newest_backup, archived })
    }

    fn backup_problems(&self, inventory: &Inventory, now: Timestamp) -> Vec<CheckProblem> {
        let catalog = &inventory.catalog;
        let unreadable = catalog.unreadable().iter().map(|backup| backup.cause.to_string());
        let broken = catalog.backups().iter().filter_map(|it| catalog.chain(&it.id).err());
        let broken = unreadable.chain(broken.map(|error| error.to_string()));
        let mut problems: Vec<_> = broken.map(CheckProblem::BrokenBackup).collect();
        let since = self.max_age.and_then(|age| now.checked_sub(age).ok());
        match inventory.usable().next_back() {
            Some(newest) if since.is_some_and(|since| newest.end_time < since) => {
                let (backup, end_time) = (newest.id.clone(), newest.end_time);
                problems.push(CheckProblem::TooOld { backup, end_time });
            }
            None if self.server.is_none() || self.max_age.is_some() => {
                problems.push(CheckProblem::NoBackup);
            }
            _ => {}
        }
        problems
    }
}

/// The first missing segment of each hole.
fn holes(inventory: &Inventory, listing: &WalListing) -> BTreeSet<WalSegment> {
    // What precedes every backup is of no use, and an expiry removes it in no strict order.
    let oldest = inventory.usable().map(|backup| backup.start_lsn).min();
    let gaps = listing.gaps().into_iter().filter(|(_, last)| Some(last.end()) > oldest);
    let mut holes: BTreeSet<_> = gaps.map(|(first, _)| first).collect();
    let archive_start = inventory.segments.keys().map(WalSegment::start).min();
    for timeline in inventory.timelines() {
        let spans = inventory.spans(timeline);
        for (index, span) in spans.iter().enumerate().filter(|(_, span)| span.route.has_hole) {
            // A backup from before archiving began is no fault, once there is a later one.
            if index + 1 == spans.len() || archive_start < Some(span.route.next.start()) {
                holes.insert(span.route.next);
            }
        }
    }
    holes
}
