//! A chain of stored backups as a [`Source`].

mod dry_run;
mod merge;
mod open_chain;
mod output;
mod plans;
mod running;
mod send;

use std::fmt;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pgbase_core::{
    Archive, BackupEnd, BackupFormat, BackupInfo, CancelToken, Context, Error, Intake, Result,
    Source, SourceRequest, Survey, Tablespace, TablespaceMapping,
};

pub use self::dry_run::ChainPlan;
use self::open_chain::OpenChain;
use self::output::{Cluster, FileContents, Output};
use self::running::Running;
use self::send::Sender;
use super::archive::Wanted;
use super::layout::{input_directories, warn_of_unused};
use super::plain::{default_jobs, within_descriptor_limit};
use super::tree::{link_of, output_name};
use super::{CombineError, visibility};
use crate::StoredBackup;
use crate::reader::path_in_backup;

/// For the directories and the file of its sink, and the frames that are fetched for it.
const DESCRIPTORS_PER_JOB: usize = 12;

/// A full backup and the incrementals on top of it, read as the one full backup that they stand for.
///
/// With it a restore is a [`Backup`](pgbase_core::Backup) like any other: it takes stages,
/// exclusions and a standby's settings, and goes to any [`Target`](pgbase_core::Target). It checks
/// and mends what a [`Combine`](crate::Combine) does, which is the faster way to a plain directory.
///
/// The backups may be of any layout. Incremental tar backups are first copied to a nameless,
/// encrypted temporary file. The full backup never is. The newest needs a manifest.
///
/// Of a [`SeekableBackup`](crate::SeekableBackup) it fetches only the frames that the output needs,
/// many at a time and ahead of their turn, in about 150 MiB of memory. Pieces that the target
/// [holds already](Intake::existing) are not fetched.
///
/// ```no_run
/// use pgbase_core::{Backup, DirectoryStore, Exclusion, TarTarget};
/// use pgbase_restore::ChainSource;
///
/// let chain = ChainSource::new(["/backups/sunday", "/backups/monday"]);
/// Backup::new(chain, TarTarget::new(DirectoryStore::new("/backups/merged")))
///     .exclude(Exclusion::new("log/*")?)
///     .run()?;
/// # Ok::<(), pgbase_core::Error>(())
/// ```
#[must_use]
pub struct ChainSource {
    backups: Vec<StoredBackup>,
    mappings: Vec<TablespaceMapping>,
    requires_mappings: bool,
    spool_directory: PathBuf,
    wal_directory: Option<PathBuf>,
    jobs: NonZeroUsize,
    running: Option<Running>,
}

impl ChainSource {
    /// A source for `backups`, oldest first. A full backup alone is a chain too. Nothing is opened yet.
    pub fn new(backups: impl IntoIterator<Item = impl Into<StoredBackup>>) -> Self {
        Self {
            backups: backups.into_iter().map(Into::into).collect(),
            mappings: Vec::new(),
            requires_mappings: false,
            spool_directory: pgbase_core::spool::default_directory(),
            wal_directory: None,
            jobs: default_jobs(),
            running: None,
        }
    }

    /// Gives a tablespace another location, to which a directory target then writes and which a tar
    /// target's map then names. The old one is as for [`Combine::map_tablespace`](crate::Combine::map_tablespace).
    pub fn map_tablespace(mut self, mapping: TablespaceMapping) -> Self {
        self.mappings.push(mapping);
        self
    }

    /// Refuses a plain target while a tablespace has no [mapping](Self::map_tablespace) here.
    /// Otherwise that is left to the target, which may have mappings of its own.
    pub fn require_mappings(self, requires_mappings: bool) -> Self {
        Self { requires_mappings, ..self }
    }

    /// Sets where incremental tar backups wait, and the frames and lists of files of a long chain that
    /// memory has no room for. The default is `$TMPDIR`, or `/var/tmp`.
    pub fn spool_directory(self, path: impl Into<PathBuf>) -> Self {
        Self { spool_directory: path.into(), ..self }
    }

    /// Names a directory of segments in which the newest backup's WAL is checked, if the backup has
    /// none of its own. The segments are not sent.
    pub fn wal_directory(self, path: impl Into<PathBuf>) -> Self {
        Self { wal_directory: Some(path.into()), ..self }
    }

    /// Sets how many files are sent at once, to a target that takes several. The default is one for
    /// each core, from 8 to 16. More than 256 count as 256.
    ///
    /// Frames are fetched by as many threads, and by at least 16, whatever the target.
    pub fn jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs, ..self }
    }

    /// Checks that the chain fits, and finds what it would send and read. Blocks, and needs no target.
    ///
    /// It reads the headers of incremental files, for which tar backups are spooled. A tar backup
    /// alone is refused. [`Backup::dry_run`](pgbase_core::Backup::dry_run) consults the target too.
    pub fn plan(&self, context: &Context) -> Result<ChainPlan> {
        let context = context.clone().with_cancel_token(context.cancel_token());
        let running = self.open(true, false, &context)?;
        let ((plans, tree), spaces) = (running.plans(None)?, running.info.tablespaces().into());
        running
            .open
            .while_fetching(self.jobs.get(), || dry_run::plan(plans, tree, spaces, self.jobs))
    }

    /// Writes one file of the combined backup to `output`. `path` is relative to the data directory.
    /// Blocks, and needs no target.
    ///
    /// Fails with [`ErrorKind::NotFound`](pgbase_core::ErrorKind::NotFound) if there is no such
    /// file. Damage may show only after the last byte.
    pub fn read_file(
        &self,
        path: impl AsRef<Path>,
        output: impl Write + Send + 'static,
        cancel: &CancelToken,
    ) -> Result<()> {
        let name = path_in_backup(path.as_ref())?;
        if let [full] = &self.backups[..] {
            let reader = full.open(cancel)?;
            if reader.is_incremental()? {
                return Err(CombineError::FirstIsIncremental { backup: full.name().into() }.into());
            }
            return reader.read_file(path, output);
        }
        // Mending a visibility map reads its table too.
        let stem = if visibility::is_map(&name) { visibility::stem(&name) } else { &name }.to_vec();
        let wanted: Wanted = Arc::new(move |stored| output_name(stored).starts_with(&stem));
        let context = Context::new().with_cancel_token(cancel);
        let open = &OpenChain::open(&self.backups, &wanted, &self.spool_directory, &context)?;
        let cluster = Cluster::of(open)?;
        let output = Output::for_files(&cluster, Archive::Base, Box::new(FileContents(output)));
        let sender =
            Sender { open, tree: None, existing: None, seen: None, reused: Arc::default() };
        open.while_fetching(self.jobs.get(), || sender.send_file(&name, &output))?;
        open.metadata()?;
        cluster.require_sound_pages()?;
        output.close()
    }

    fn open(&self, is_plain: bool, has_existing: bool, context: &Context) -> Result<Running> {
        let all: Wanted = Arc::new(|_| true);
        let open = OpenChain::open(&self.backups, &all, &self.spool_directory, context)?;
        let tree = open.tree()?;
        let info = open.info(tree.as_ref(), has_existing)?;
        let spaces =
            self.mapped(info.tablespaces(), is_plain && self.requires_mappings, context)?;
        let info = info.with_tablespaces(spaces).with_links_for_map(!is_plain);
        // A job may have a visibility map and its table open in every plain backup.
        let plain = open.backups.iter().filter(|it| it.reader.root().is_some()).count();
        let jobs = within_descriptor_limit(self.jobs, DESCRIPTORS_PER_JOB + 2 * plain);
        Ok(Running { open, tree, info, jobs })
    }

    fn open_for(&self, request: &SourceRequest, context: &Context) -> Result<Running> {
        self.open(request.format() == BackupFormat::Plain, request.has_existing(), context)
    }

    fn mapped(
        &self,
        spaces: &[Tablespace],
        needs_all: bool,
        context: &Context,
    ) -> Result<Vec<Tablespace>> {
        let is_used =
            |it: &TablespaceMapping| spaces.iter().any(|space| it.matches(space.location()));
        warn_of_unused(&self.mappings, is_used, context);
        let map = |space: &Tablespace| match self
            .mappings
            .iter()
            .find(|mapping| mapping.matches(space.location()))
        {
            Some(mapping) => Ok(Tablespace::new(space.oid(), mapping.new_location())),
            None if !needs_all => Ok(space.clone()),
            None => {
                let (link, location) = (link_of(space.oid()), space.location().into());
                Err(CombineError::UnmappedTablespace { link, location }.into())
            }
        };
        spaces.iter().map(map).collect()
    }
}

impl Source for ChainSource {
    fn directories(&self) -> Vec<PathBuf> {
        input_directories(&self.backups).collect()
    }

    fn start(&mut self, request: &SourceRequest, context: &Context) -> Result<BackupInfo> {
        let running = self.open_for(request, context)?;
        Ok(self.running.insert(running).info.clone())
    }

    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd> {
        let running = self.running.ok_or_else(|| Error::other("the source was not started"))?;
        let send = || running.send(intake, self.wal_directory.as_deref());
        running.open.while_fetching(self.jobs.get(), send)
    }

    fn survey(self: Box<Self>, request: &SourceRequest, survey: &mut Survey<'_>) -> Result<()> {
        let running = self.open_for(request, survey.context())?;
        survey.begin(&running.info)?;
        running
            .open
            .while_fetching(self.jobs.get(), || running.survey(survey, request.has_existing()))
    }
}

impl fmt::Debug for ChainSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChainSource").field("backups", &self.backups).finish_non_exhaustive()
    }
}
