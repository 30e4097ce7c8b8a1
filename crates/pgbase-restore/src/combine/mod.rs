//! Rebuilds a full backup from a chain of incremental ones.

mod archive;
mod assemble;
mod chain;
mod contents;
mod dry_run;
mod error;
mod file_plan;
mod file_reader;
mod geometry;
mod hints;
mod in_place;
mod input;
mod layout;
mod links;
mod listed;
mod listing;
mod metadata;
mod meter;
mod pages;
mod pending;
mod plain;
mod report;
mod skeleton;
mod source;
mod stream;
mod tree;
mod visibility;
mod wal;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use pgbase_core::{
    CancelToken, Context, DiskOptions, Event, ManifestOptions, Result, TablespaceMapping, Task,
};

pub use error::CombineError;
#[cfg(any(fuzzing, clippy))]
pub use in_place::fuzzing;
pub(crate) use in_place::is_under_way;
pub use report::{CombineReport, CombinedBytes, CombinedFile};
pub use source::{ChainPlan, ChainSource};

use crate::StoredBackup;

/// How a [`Combine`] gets the inputs' bytes into the output. A chain with a tar backup is always
/// copied, and fails with a method that asks for anything else.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CopyMethod {
    /// Clones where the file systems can, and copies elsewhere. Never links.
    #[default]
    Automatic,
    /// Clones, or fails where the file systems cannot.
    Clone,
    /// Uses `copy_file_range`, or fails where it does not work.
    CopyFileRange,
    /// Reads and writes, so that the output shares nothing with the inputs.
    ReadWrite,
    /// Makes hard links to unchanged files, or fails where it cannot, and treats the others as
    /// [`Automatic`](Self::Automatic) does. **A server started in the output damages the inputs.**
    HardLink,
}

type OnFile = dyn Fn(CombinedFile<'_>) + Send + Sync;

/// Makes one full backup out of a full backup and the incrementals taken on top of it.
///
/// The inputs are only read. Every byte of the output is checked against their manifests, and the
/// newest backup's WAL as [`Verify`](crate::Verify) checks it, unless that is
/// [skipped](Self::skip_checks). Where files can be cloned, only what changed is written.
///
/// Bits of a visibility map that a newer page of its table contradicts are cleared, and the empty
/// directories that a server needs are made if the newest backup has lost them.
///
/// Any of the backups may be a tar backup, in a directory or a store. The chain is then read from
/// the newest backup to the oldest, each archive in one pass and checked on the way, and nothing is
/// staged or cloned. If none is plain, the smallest incremental one is first searched for its control
/// file. A full tar backup alone is simply restored.
///
/// It takes about 32 MiB of write buffers, 5 MiB for each job, and 150 bytes for each file. The
/// lists of files of the backups between the first and the last wait in a nameless, encrypted file in
/// the [spool directory](Self::spool_directory) if they are long, so a longer chain takes no more.
#[must_use = "a combine does nothing until it is run or spawned"]
pub struct Combine {
    backups: Vec<StoredBackup>,
    output: PathBuf,
    mappings: Vec<TablespaceMapping>,
    method: CopyMethod,
    manifest: Option<ManifestOptions>,
    disk: DiskOptions,
    jobs: Option<NonZeroUsize>,
    skip_checks: bool,
    wal_directory: Option<PathBuf>,
    spool_directory: PathBuf,
    dry_run: bool,
    in_place: bool,
    context: Context,
    on_file: Option<Arc<OnFile>>,
}

impl Combine {
    /// Describes a combine of `backups`, oldest first, into the directory `output`, which
    /// must be absent or empty. A full backup alone is a chain too. Nothing is opened yet.
    pub fn new(
        backups: impl IntoIterator<Item = impl Into<StoredBackup>>,
        output: impl Into<PathBuf>,
    ) -> Self {
        Self {
            backups: backups.into_iter().map(Into::into).collect(),
            output: output.into(),
            mappings: Vec::new(),
            method: CopyMethod::default(),
            manifest: Some(ManifestOptions::default()),
            disk: DiskOptions::new(),
            jobs: None,
            skip_checks: false,
            wal_directory: None,
            spool_directory: pgbase_core::spool::default_directory(),
            dry_run: false,
            in_place: false,
            context: Context::new(),
            on_file: None,
        }
    }

    /// Describes a combine that turns the first of the plain `backups`, a full one, into the result,
    /// writing only what changed. All need manifests. Nothing is opened yet.
    ///
    /// All is checked before the first write, and a newest backup without WAL is refused unless
    /// that is [shown](Self::wal_directory). From the first write on the old backup is gone, and
    /// the directory neither starts nor verifies until the end.
    /// After a failure, cancellation, kill or power loss, the same combine finishes the job, with the
    /// manifest and the tablespace locations that the first attempt chose.
    ///
    /// Nothing outside the directory is changed unless a mapping names it, so each tablespace needs
    /// one. A tablespace that is mapped to where the full backup has it is changed there, and one
    /// that is mapped to an empty directory is first copied. So is a file with other hard links.
    /// Writes go through the page cache.
    pub fn in_place(backups: impl IntoIterator<Item = impl Into<StoredBackup>>) -> Self {
        let combine = Self::new(backups, "");
        let output = combine.backups.first().map(|full| full.name().into()).unwrap_or_default();
        Self { output, in_place: true, ..combine }
    }

    /// Says where a tablespace goes. The old location is the target of its link in the newest
    /// backup, or for a tar backup what its `tablespace_map` says. Every such tablespace needs a
    /// mapping; one that matches nothing is a warning.
    pub fn map_tablespace(mut self, mapping: TablespaceMapping) -> Self {
        self.mappings.push(mapping);
        self
    }

    /// Forces a method.
    pub fn method(self, method: CopyMethod) -> Self {
        Self { method, ..self }
    }

    /// Sets how the output's manifest is written, or with `None` writes none. The default
    /// is CRC-32C, whatever the inputs have.
    pub fn manifest(self, manifest: Option<ManifestOptions>) -> Self {
        Self { manifest, ..self }
    }

    /// Reads only what changed, where files are cloned, linked or kept in place. The full backup's
    /// CRC-32C checksums are then carried over by arithmetic, so damage in it gives an output that
    /// fails verification. An input whose checksum cannot be carried over is still read and checked.
    ///
    /// The WAL is left unchecked too. A combine in place still checks what WAL the newest backup
    /// has, but accepts one that has none.
    pub fn skip_checks(self, skip: bool) -> Self {
        Self { skip_checks: skip, ..self }
    }

    /// Names a directory of segments, such as a WAL archive, in which the newest backup's WAL is
    /// checked if the backup has none of its own. The segments are not copied.
    pub fn wal_directory(self, path: impl Into<PathBuf>) -> Self {
        Self { wal_directory: Some(path.into()), ..self }
    }

    /// Sets where long lists of files wait, in place of `$TMPDIR` or `/var/tmp`.
    pub fn spool_directory(mut self, directory: impl Into<PathBuf>) -> Self {
        self.spool_directory = directory.into();
        self
    }

    /// Sets how files are written and synced.
    pub fn disk(self, disk: DiskOptions) -> Self {
        Self { disk, ..self }
    }

    /// Sets how many files are worked on at once: by default one for each core, from 8 to 16, and
    /// fewer if the limit on open files is too low for the chain's length. Of a tar backup, at most
    /// 2 archives are read at once by default.
    ///
    /// More than 256 count as 256.
    pub fn jobs(self, jobs: NonZeroUsize) -> Self {
        Self { jobs: Some(jobs), ..self }
    }

    /// Checks the chain and plans every file, but makes no output, so that the report says what a
    /// real run would do. The WAL is checked. Files are checked only in place or in a chain with a
    /// tar backup.
    ///
    /// To learn which methods work, it briefly creates a file in or above each destination.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Sets the function that receives progress and warnings. It is called from several of the
    /// combine's threads at once, which wait for it. It must not panic or wait for the combine.
    ///
    /// The [`Phase`](pgbase_core::Phase)s are `Transfer` and `Commit`, in place after `Check`.
    pub fn observer(mut self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        self.context = self.context.with_observer(observer);
        self
    }

    /// Sets a function that is told how each file was made. It is called as the observer is.
    pub fn on_file(self, on_file: impl Fn(CombinedFile<'_>) + Send + Sync + 'static) -> Self {
        Self { on_file: Some(Arc::new(on_file)), ..self }
    }

    /// Makes `cancel` stop the combine. Once the final names are being given, it has no effect.
    pub fn cancel_token(mut self, cancel: &CancelToken) -> Self {
        self.context = self.context.with_cancel_token(cancel);
        self
    }

    /// Combines, blocking until the output is durable or has been removed. Needs no runtime.
    ///
    /// Fails with a [`CombineError`], a [`ManifestError`](crate::ManifestError), a
    /// [`TargetError`](pgbase_core::TargetError), an I/O error or
    /// [`Error::Cancelled`](pgbase_core::Error::Cancelled). Whether the backups fit together is
    /// checked before anything is created, except that an archive's label and control file are
    /// checked as they pass.
    pub fn run(self) -> Result<CombineReport> {
        if self.in_place { in_place::run(&self) } else { plain::run(self) }
    }

    /// Starts [`run`](Self::run) on a thread of its own, and returns it as a future. Does not block.
    pub fn spawn(self) -> Task<CombineReport> {
        Task::spawn(self.context.cancel_token().clone(), move || self.run())
    }
}

impl fmt::Debug for Combine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Combine")
            .field("backups", &self.backups)
            .field("output", &self.output)
            .field("method", &self.method)
            .field("manifest", &self.manifest)
            .field("skip_checks", &self.skip_checks)
            .field("in_place", &self.in_place)
            .field("dry_run", &self.dry_run)
            .finish_non_exhaustive()
    }
}
