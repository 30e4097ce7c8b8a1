//! A dry run: what a backup would fetch, and what it would remove from its target.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use astreamer::{Member, MemberKind, Result};

use super::{Backup, overlap};
use crate::stage::Excluder;
use crate::{Archive, BackupInfo, Context, Target, lock, names};

impl Backup {
    /// Finds what [`run`](Self::run) would fetch and remove, and refuses the destinations that it
    /// would. It changes nothing, fetches no file's contents and makes no checkpoint.
    ///
    /// WAL, the label and what a [`stage`](Self::stage) would do are not foreseen. Fails as
    /// [unsupported](crate::ErrorKind::Unsupported) unless the source can
    /// [`survey`](crate::Source::survey) and the target give an [`inventory`](Target::inventory).
    pub fn dry_run(self) -> Result<DryRun> {
        let Self { source, mut target, settings } = self;
        overlap::refuse(&*target, &source.directories())?;
        let request = settings.request(&*target);
        let mut survey = Survey {
            target: &mut *target,
            context: &settings.context,
            excluder: Excluder::new(&settings.exclusions),
            strays: Mutex::default(),
            found: Mutex::default(),
        };
        source.survey(&request, &mut survey)?;
        let mut strays = std::mem::take(&mut *lock(&survey.strays));
        let mut found = std::mem::take(&mut *lock(&survey.found));
        strays.remove(Path::new(names::LABEL));
        strays.remove(Path::new(names::CONTROL_FILE));
        if settings.manifest.is_some() {
            strays.remove(Path::new(names::MANIFEST));
        }
        if let Some(standby) = &settings.standby {
            strays.remove(Path::new(standby.signal()));
            strays.remove(Path::new(names::AUTO_CONFIGURATION));
        }
        found.removed = strays.into_iter().collect();
        found.fetched.sort_by(|left, right| left.path.cmp(&right.path));
        Ok(found)
    }
}

/// The driver's side of [`Source::survey`](crate::Source::survey). Once it is begun, several threads
/// may use it at once.
pub struct Survey<'a> {
    target: &'a mut dyn Target,
    context: &'a Context,
    excluder: Excluder,
    /// What the target holds and the source has not named so far.
    strays: Mutex<BTreeSet<PathBuf>>,
    found: Mutex<DryRun>,
}

impl Survey<'_> {
    /// The dry run's cancel token and observer.
    pub fn context(&self) -> &Context {
        self.context
    }

    /// Describes the backup to the target, which may refuse it. Call this first. The positions in
    /// `info` are not looked at.
    pub fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        *lock(&self.strays) = self.target.inventory(info, self.context)?.into_iter().collect();
        Ok(())
    }

    /// As [`Intake::existing`](crate::Intake::existing).
    pub fn existing(&self, archive: Archive, path: &Path) -> Result<Option<File>> {
        self.target.existing(archive, path)
    }

    /// Notes a member of any kind that the backup would send, and how many of its bytes it would
    /// fetch. The label and the control file may be left out.
    pub fn member(&self, archive: Archive, member: &Member, fetched_bytes: u64) -> Result<()> {
        self.context.cancel_token().check()?;
        let path = Path::new(&archive.path_prefix()).join(member.as_path());
        if self.excluder.drops(&path.to_string_lossy(), member.kind() == MemberKind::Directory)? {
            return Ok(());
        }
        let mut strays = lock(&self.strays);
        path.ancestors().for_each(|kept| _ = strays.remove(kept));
        drop(strays);
        let (mut found, size) = (lock(&self.found), member.size());
        found.fetched_bytes = found.fetched_bytes.saturating_add(fetched_bytes);
        found.reused_bytes = found.reused_bytes.saturating_add(size.saturating_sub(fetched_bytes));
        if fetched_bytes > 0 {
            found.fetched.push(FetchedFile { path, size, fetched_bytes });
        }
        Ok(())
    }
}

impl fmt::Debug for Survey<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Survey").finish_non_exhaustive()
    }
}

/// What [`Backup::dry_run`] found. Paths start at the data directory, and are sorted.
#[derive(Debug, Clone, Default)]
pub struct DryRun {
    fetched: Vec<FetchedFile>,
    removed: Vec<PathBuf>,
    fetched_bytes: u64,
    reused_bytes: u64,
}

impl DryRun {
    /// The files of which some or all would be fetched.
    pub fn fetched(&self) -> &[FetchedFile] {
        &self.fetched
    }

    /// The files, links and directories that would be removed.
    pub fn removed(&self) -> &[PathBuf] {
        &self.removed
    }

    /// The bytes of files that would be fetched.
    pub fn fetched_bytes(&self) -> u64 {
        self.fetched_bytes
    }

    /// The bytes of files that the target holds already.
    pub fn reused_bytes(&self) -> u64 {
        self.reused_bytes
    }
}

/// A file that differs from what the target holds.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FetchedFile {
    /// Its path from the data directory on.
    pub path: PathBuf,
    /// Its size on the source.
    pub size: u64,
    /// How much of it would be fetched.
    pub fetched_bytes: u64,
}
