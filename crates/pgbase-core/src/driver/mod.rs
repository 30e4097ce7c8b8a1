//! The one driver: it assembles the chains, checks what passed, and commits or aborts.

mod clones;
mod guard;
mod intake;
mod manifest;
mod meter;
mod overlap;
mod parent;
pub(crate) mod spool;
mod stage;
mod survey;
mod tablespaces;
mod tracked;
mod wal;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use astreamer::{CancelToken, MemberSink, Result};

pub use clones::ClonedFile;
pub use intake::Intake;
pub(crate) use stage::SharedStage;
pub use stage::{StageContext, StageFactory};
pub use survey::{DryRun, FetchedFile, Survey};

use crate::stage::Excluder;
use crate::{
    Archive, BackupReport, Context, Event, Exclusion, ManifestOptions, Phase, Source,
    SourceRequest, StandbyConfig, Target, Task,
};

/// What the user chose, apart from the two ends.
struct Settings {
    context: Context,
    exclusions: Vec<Exclusion>,
    stages: Vec<Arc<StageFactory>>,
    standby: Option<StandbyConfig>,
    manifest: Option<ManifestOptions>,
    check: bool,
    /// Whether the source's links must become a tablespace map.
    writes_map: bool,
}

impl Settings {
    fn request(&self, target: &dyn Target) -> SourceRequest {
        SourceRequest {
            format: target.format(),
            manifest: self.manifest.clone().or(self.check.then(ManifestOptions::default)),
            has_stages: self.has_stages(),
            wants_upstream: self
                .standby
                .as_ref()
                .is_some_and(StandbyConfig::needs_sources_upstream),
            can_clone: target.can_clone() && self.stages.is_empty(),
            has_existing: target.has_existing(),
            checks: self.check,
            excluder: Excluder::new(&self.exclusions),
        }
    }

    fn has_stages(&self) -> bool {
        self.may_change(Archive::Base)
    }

    /// Our own stages change only the base archive: all that the others hold is needed.
    fn may_change(&self, archive: Archive) -> bool {
        let ours = !self.exclusions.is_empty() || self.standby.is_some() || self.writes_map;
        !self.stages.is_empty() || (ours && archive == Archive::Base)
    }
}

/// One backup, from a [`Source`] through the user's stages to a [`Target`].
///
/// By default, every file is digested as it arrives and compared with the source's manifest, and
/// the WAL that recovery needs is checked by its record CRCs. Only then does the target commit.
/// After any failure the target is aborted.
#[must_use = "a backup does nothing until it is run or spawned"]
pub struct Backup {
    source: Box<dyn Source>,
    target: Box<dyn Target>,
    settings: Settings,
}

impl Backup {
    /// Describes a backup. Nothing is opened or created yet.
    pub fn new(source: impl Source + 'static, target: impl Target + 'static) -> Self {
        let manifest = Some(ManifestOptions::default());
        let settings = Settings {
            context: Context::new(),
            exclusions: vec![],
            stages: vec![],
            standby: None,
            manifest,
            check: true,
            writes_map: false,
        };
        Self { source: Box::new(source), target: Box::new(target), settings }
    }

    /// Adds a stage after those added before. `factory` is called once for each archive, the WAL's
    /// too, with the rest of the chain; it returns that as it is to stay out of an archive.
    /// With a parallel source it is called again for each further sink of an archive, so a stage
    /// that adds members must ask [`StageContext::is_first_sink`].
    ///
    /// Paths are relative to the archive, so a WAL segment looks like a file at the top of the data
    /// directory; see [`Archive::path_prefix`].
    ///
    /// If a stage changes, adds or drops files, the stored manifest describes the result. The backup
    /// fails with a [`StageError`](crate::StageError) if a stage does not finish the rest of its
    /// chain, or drops `backup_label`, `global/pg_control` or `PG_VERSION`. The WAL is checked as it
    /// leaves the stages. [`skip_checks`](Self::skip_checks) lifts the last two rules.
    pub fn stage(
        mut self,
        factory: impl Fn(&StageContext<'_>, Box<dyn MemberSink>) -> Result<Box<dyn MemberSink>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.settings.stages.push(Arc::new(factory));
        self
    }

    /// Leaves out the files that `exclusion` matches, ahead of any [`stage`](Self::stage). A server's
    /// stream still brings them, and they are checked. The stored manifest does not list them.
    ///
    /// The backup fails with a [`StageError`](crate::StageError) as soon as the pattern matches
    /// something that a cluster needs. One that matches nothing is a warning.
    pub fn exclude(mut self, exclusion: Exclusion) -> Self {
        self.settings.exclusions.push(exclusion);
        self
    }

    /// Makes the backup start as a standby, after any [`stage`](Self::stage). The stored manifest
    /// describes the result.
    ///
    /// The backup fails with a [`StageError`](crate::StageError), before data moves, if neither
    /// `config` nor the source names a server to stream from.
    pub fn standby(mut self, config: StandbyConfig) -> Self {
        self.settings.standby = Some(config);
        self
    }

    /// Sets the function that receives progress, notices and warnings. It is called from several of
    /// the backup's threads at once, which wait for it. It must not panic or wait for the backup.
    ///
    /// The [`Phase`]s are `Checkpoint`, `Transfer`, `Check` and `Commit`.
    pub fn observer(mut self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        self.settings.context = self.settings.context.with_observer(observer);
        self
    }

    /// Makes `cancel` stop the backup. Once the final names are being given, it has no effect.
    pub fn cancel_token(mut self, cancel: &CancelToken) -> Self {
        self.settings.context = self.settings.context.with_cancel_token(cancel);
        self
    }

    /// Sets how the manifest is written, or with `None` stores none. Files are checked either way.
    pub fn manifest(mut self, manifest: Option<ManifestOptions>) -> Self {
        self.settings.manifest = manifest;
        self
    }

    /// Turns off the checks of files and WAL, so that damage in transit goes unnoticed, as does a
    /// [`stage`](Self::stage) that drops what a cluster needs.
    pub fn skip_checks(mut self, skip: bool) -> Self {
        self.settings.check = !skip;
        self
    }

    /// Takes the backup, blocking until it is committed or cleaned up. Needs no runtime.
    ///
    /// Fails with the first error of the source, a stage or the target, with a
    /// [`CheckError`](crate::CheckError), or with [`Error::Cancelled`](crate::Error::Cancelled).
    /// If one of the parts panics, the target is aborted before the panic goes on.
    pub fn run(self) -> Result<BackupReport> {
        let Self { source, mut target, mut settings } = self;
        let outcome = catch_unwind(AssertUnwindSafe(|| drive(source, &mut *target, &mut settings)));
        settings.context.abort_on_failure(outcome, || target.abort())
    }

    /// Starts [`run`](Self::run) on a thread of its own, and returns it as a future. Does not block.
    pub fn spawn(self) -> Task<BackupReport> {
        Task::spawn(self.settings.context.cancel_token().clone(), move || self.run())
    }
}

impl fmt::Debug for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Backup")
            .field("exclusions", &self.settings.exclusions)
            .field("stages", &self.settings.stages.len())
            .field("standby", &self.settings.standby)
            .field("manifest", &self.settings.manifest)
            .field("check", &self.settings.check)
            .finish_non_exhaustive()
    }
}

fn drive(
    mut source: Box<dyn Source>,
    target: &mut dyn Target,
    settings: &mut Settings,
) -> Result<BackupReport> {
    let context = &settings.context.clone();
    let enter = |phase| {
        context.cancel_token().check()?;
        context.emit(Event::Phase(phase));
        Result::<Instant>::Ok(Instant::now())
    };
    overlap::refuse(target, &source.directories())?;
    // First, so that a bad destination does not cost the server a checkpoint.
    target.prepare(context)?;

    let began = enter(Phase::Checkpoint)?;
    let request = settings.request(target);
    let mut info = source.start(&request, context)?;
    let standby = settings.standby.as_ref();
    standby.map_or(Ok(()), |standby| standby.validate(&info))?;
    settings.stages.splice(..0, info.stage.take().map(|stage| stage.0));
    settings.writes_map = info.links_for_map;
    let parent = info.parent.take();
    context.emit(Event::Started(&info));
    target.begin(&info)?;

    let transfer_began = enter(Phase::Transfer)?;
    let intake = Intake::new(&info, parent, target, settings, request.excluder);
    let end = source.send(&intake)?;
    let totals = intake.close()?;
    context.emit(Event::Received(&end));

    enter(Phase::Check)?;
    let verdict = intake.settle(&end)?;
    let mut side_effects = intake.take_side_effects();
    drop(intake);

    let commit_began = enter(Phase::Commit)?;
    side_effects.iter_mut().try_for_each(|effect| effect.apply())?;
    let receipt = target.commit()?;
    side_effects.into_iter().for_each(|effect| effect.keep());
    Ok(BackupReport {
        info,
        end,
        bytes: totals.bytes,
        wal_bytes: totals.wal_bytes,
        files: totals.files,
        fetched_bytes: totals.fetched_bytes,
        reused_bytes: totals.reused_bytes,
        checked: verdict.files,
        wal_checked: verdict.wal,
        receipt,
        checkpoint_time: transfer_began - began,
        transfer_time: commit_began - transfer_began,
        sync_time: commit_began.elapsed(),
    })
}
