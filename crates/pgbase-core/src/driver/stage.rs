//! How the user's stages are made.

use std::fmt;
use std::sync::Arc;

use astreamer::{MemberSink, Result};

use crate::{Archive, BackupInfo, Context};

/// Puts a stage ahead of the rest of a chain. See [`Backup::stage`](crate::Backup::stage).
pub type StageFactory =
    dyn Fn(&StageContext<'_>, Box<dyn MemberSink>) -> Result<Box<dyn MemberSink>> + Send + Sync;

/// A stage in a value that can be cloned.
#[derive(Clone)]
pub(crate) struct SharedStage(pub Arc<StageFactory>);

impl fmt::Debug for SharedStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage").finish_non_exhaustive()
    }
}

/// Where a stage is about to be placed.
#[derive(Debug)]
pub struct StageContext<'a> {
    pub(super) archive: Archive,
    pub(super) first_sink: bool,
    pub(super) info: &'a BackupInfo,
    pub(super) context: &'a Context,
}

impl StageContext<'_> {
    /// The archive whose members the stage will see.
    pub fn archive(&self) -> Archive {
        self.archive
    }

    /// Whether this is the archive's first sink, or its only one. That gets the directories, the
    /// links, the control file and the files at the top of the data directory, and is finished last.
    /// A parallel source's further sinks get only other regular files.
    pub fn is_first_sink(&self) -> bool {
        self.first_sink
    }

    /// What the source said about the backup.
    pub fn info(&self) -> &BackupInfo {
        self.info
    }

    /// The backup's cancel token and observer.
    pub fn context(&self) -> &Context {
        self.context
    }
}
