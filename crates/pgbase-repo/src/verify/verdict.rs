//! Decides which backups can be restored, from what is wrong with each.

use std::collections::{HashMap, HashSet};
use std::io;
use std::num::NonZeroUsize;

use pgbase_core::{Backup, BlackholeTarget, CancelToken, Context, ErrorKind, Result};

use super::audit::Findings;
use super::is_damage;
use crate::{BackupId, BackupRecord, Catalog, Repository};

pub(super) struct Judge<'a> {
    pub repository: &'a Repository,
    pub catalog: &'a Catalog,
    pub findings: &'a HashMap<BackupId, Findings>,
    pub jobs: NonZeroUsize,
    pub cancel: &'a CancelToken,
    /// The backups in chains that were found to fit. Ask about the newest first, to make use of it.
    pub fitting: HashSet<BackupId>,
}

impl Judge<'_> {
    /// Why the backup `id` cannot be restored, or `None` if it can. Fails if it cannot tell.
    pub fn unrestorable(&mut self, id: &BackupId) -> Result<Option<String>> {
        let chain = match self.catalog.chain(id) {
            Ok(chain) => chain,
            Err(error) => return Ok(Some(error.to_string())),
        };
        let findings = chain.iter().filter_map(|record| self.findings.get(&record.id));
        let dangers: Vec<_> = findings.filter(|it| it.endangers_restores).collect();
        let outcome = if dangers.is_empty() {
            self.check_fit(&chain)
        } else {
            self.rehearse(&chain, &dangers)
        };
        match outcome {
            Ok(()) => Ok(None),
            Err(error) if is_damage(&error) => Ok(Some(error.to_string())),
            Err(error) => Err(error),
        }
    }

    /// Fails unless each backup of `chain` builds on the one before it.
    fn check_fit(&mut self, chain: &[&BackupRecord]) -> Result<()> {
        let is_known = |record: &&BackupRecord| self.fitting.contains(&record.id);
        if matches!(chain, [only] if only.parent.is_none()) || chain.last().is_some_and(is_known) {
            return Ok(());
        }
        let context = Context::new().with_cancel_token(self.cancel);
        self.repository
            .source_of(chain.iter().copied(), &context)
            .jobs(self.jobs)
            .plan(&context)?;
        self.fitting.extend(chain.iter().map(|record| record.id.clone()));
        Ok(())
    }

    /// Restores `chain` to nowhere. Damage spares a backup that does not need the damaged part, such
    /// as a parent's WAL or a table that was dropped since, and only a restore knows what it needs.
    fn rehearse(&self, chain: &[&BackupRecord], dangers: &[&Findings]) -> Result<()> {
        let source =
            || self.repository.source_of(chain.iter().copied(), &Context::new()).jobs(self.jobs);
        // One file is enough to show most damage, and is far quicker to read than the cluster.
        for path in dangers.iter().filter_map(|findings| findings.damaged_file.as_ref()) {
            match source().read_file(path, io::sink(), self.cancel) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Backup::new(source(), BlackholeTarget).cancel_token(self.cancel).run().map(drop)
    }
}
