//! Makes a backup start as a standby.

use std::fmt;

use astreamer::{MemberSink, Result};

use super::RecoveryConfig;
use super::configurer::{Changes, setting};
use super::inherited::{Inherited, SLOT};
use crate::{BackupInfo, StageError, names};

/// The server that a standby streams from. Its `Debug` form leaves out the connection string.
#[derive(Clone, PartialEq, Eq)]
pub struct Upstream {
    conninfo: Vec<u8>,
    slot: Option<String>,
}

impl Upstream {
    /// The server that libpq reaches with `conninfo`, which is not quoted for a configuration file.
    /// An empty one leaves `primary_conninfo` as the backup has it.
    pub fn new(conninfo: impl Into<Vec<u8>>) -> Self {
        Self { conninfo: conninfo.into(), slot: None }
    }

    /// Sets the replication slot that the standby uses there.
    pub fn with_slot(self, slot: Option<String>) -> Self {
        Self { slot, ..self }
    }

    /// The connection string, which may hold a password.
    pub fn conninfo(&self) -> &[u8] {
        &self.conninfo
    }

    /// The replication slot, if there is one.
    pub fn slot(&self) -> Option<&str> {
        self.slot.as_deref()
    }

    pub(super) fn settings(&self) -> Result<Vec<u8>, StageError> {
        let mut lines = Vec::new();
        if !self.conninfo.is_empty() {
            lines = setting("primary_conninfo", &self.conninfo)?;
        }
        if let Some(slot) = &self.slot {
            lines.extend(setting(SLOT, slot.as_bytes())?);
        }
        Ok(lines)
    }
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream").field("slot", &self.slot).finish_non_exhaustive()
    }
}

/// What makes a backup start as a standby. See [`Backup::standby`](crate::Backup::standby).
///
/// The backup gets an empty `standby.signal`, and `primary_conninfo` and perhaps
/// `primary_slot_name` at the end of `postgresql.auto.conf`, which may be 16 MiB at most. A slot
/// or a recovery target that the source's configuration names is put back to its default there.
#[derive(Debug, Clone, Default)]
pub struct StandbyConfig {
    upstream: Option<Upstream>,
    /// Set by [`Backup::recovery`](crate::Backup::recovery), which shares this stage.
    recovery: Option<RecoveryConfig>,
}

impl StandbyConfig {
    /// A standby of the server that is backed up, as the source reached it: with its password,
    /// and with its slot unless that is temporary.
    pub fn new() -> Self {
        Self::default()
    }

    /// Streams from `upstream` instead.
    pub fn upstream(self, upstream: Upstream) -> Self {
        Self { upstream: Some(upstream), ..self }
    }

    pub(super) fn recovering(recovery: RecoveryConfig) -> Self {
        Self { upstream: None, recovery: Some(recovery) }
    }

    pub(crate) fn needs_sources_upstream(&self) -> bool {
        self.upstream.is_none() && self.recovery.is_none()
    }

    /// The file that puts the server in recovery.
    pub(crate) fn signal(&self) -> &'static str {
        self.recovery.as_ref().map_or(names::STANDBY_SIGNAL, RecoveryConfig::signal)
    }

    fn changes(&self, info: &BackupInfo) -> Result<Changes, StageError> {
        if let Some(recovery) = &self.recovery {
            return recovery.changes(info);
        }
        let upstream = self.upstream.as_ref().or(info.upstream()).ok_or(StageError::NoUpstream)?;
        Ok(Changes { replaced: Vec::new(), lines: upstream.settings()?, signal: self.signal() })
    }

    /// Fails now if the stage would, since the base archive may come hours later.
    pub(crate) fn validate(&self, info: &BackupInfo) -> Result<(), StageError> {
        self.changes(info).map(drop)
    }

    /// The stage for the base archive.
    pub(crate) fn stage(
        &self,
        info: &BackupInfo,
        inherited: &Inherited,
        next: Box<dyn MemberSink>,
    ) -> Result<Box<dyn MemberSink>> {
        Ok(self.changes(info)?.stage(info, inherited, next))
    }
}
