//! A live data directory as a [`Source`].

use std::collections::HashSet;
use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Instant;

use astreamer::RateLimit;
use pgbase_client::{BackupWal, Checkpoint, Config, PriorManifest, WalMethod};
use pgbase_core::names::as_path;
use pgbase_core::{
    Archive, BackupEnd, BackupFormat, BackupInfo, Context, Intake, Result, Source, SourceRequest,
};
use pgbase_format::ControlFile;

use crate::LocalError;
use crate::copy::Copier;
use crate::data_dir::DataDir;
use crate::incremental::Increment;
use crate::listing::{self, Lister, Listing};
use crate::options::Options;
use crate::server::Server;
use crate::transfer::Transfer;

/// A running primary or standby on this host, PostgreSQL 13 to 18, backed up from its files.
///
/// The defaults are those of [`ServerSource`](pgbase_client::ServerSource), with a job for each core
/// up to 8, or 8 when cloning. It never writes in the data directory, and holds about 100 bytes for each file there.
/// Its failures are [`LocalError`]s and [`ClientError`](pgbase_client::ClientError)s, and a bad setting
/// fails the backup, not its setter.
#[must_use]
pub struct LocalSource {
    config: Config,
    data_dir: DataDir,
    options: Options,
    prior_manifest: Option<PriorManifest>,
    running: Option<Running>,
}

struct Running {
    server: Server,
    wal: Option<BackupWal>,
    control: ControlFile,
    increment: Option<Increment>,
    listings: Vec<Listing>,
    info: BackupInfo,
    format: BackupFormat,
    began: Instant,
}

impl LocalSource {
    /// A source for the server that `config` names, which must run in `data_dir`. `config` is used
    /// for SQL, and so must lead to a database. Does not connect yet.
    pub fn new(config: Config, data_dir: impl Into<PathBuf>) -> Self {
        let data_dir = DataDir(data_dir.into());
        Self { config, data_dir, options: Options::default(), prior_manifest: None, running: None }
    }

    /// Sets the text in `backup_label`: one line of at most 1024 bytes, in the database's encoding.
    pub fn label(mut self, label: impl Into<Vec<u8>>) -> Self {
        self.options.label = label.into();
        self
    }

    /// Sets how fast the starting checkpoint is made.
    pub fn checkpoint(mut self, checkpoint: Checkpoint) -> Self {
        self.options.checkpoint = checkpoint;
        self
    }

    /// Sets how the backup gets its WAL. Only streaming needs a replication connection.
    pub fn wal(mut self, method: WalMethod) -> Self {
        self.options.wal = method;
        self
    }

    /// Limits the rate at which all jobs together read. Streamed WAL is not covered, and cloning
    /// reads nothing.
    pub fn max_bytes_per_second(mut self, bytes: u64) -> Self {
        self.options.max_bytes_per_second = Some(bytes);
        self
    }

    /// Says whether progress has a total, which costs nothing here. On by default.
    pub fn estimate_size(mut self, estimate_size: bool) -> Self {
        self.options.estimate_size = estimate_size;
        self
    }

    /// Says whether page checksums are verified, and a bad one fails the backup. On by default.
    pub fn verify_page_checksums(mut self, verify: bool) -> Self {
        self.options.verify_page_checksums = verify;
        self
    }

    /// Sets how many files are read at once, up to 256. A tar archive takes them one after another.
    pub fn jobs(mut self, jobs: NonZeroUsize) -> Self {
        self.options.jobs = Some(jobs.get());
        self
    }

    /// Sets the size of each job's reads, from 8 KiB to 16 MiB. The default is 256 KiB, which stays
    /// in the CPU's cache while it is checked and passed on.
    pub fn read_size(mut self, bytes: usize) -> Self {
        self.options.read_size = bytes;
        self
    }

    /// Clones the files of tables and indexes, stops the backup, and only then reads the clones for
    /// their checksums. **Such a backup shares its blocks with the database**: it is a fast snapshot,
    /// and not an independent copy.
    ///
    /// Fails unless the target is a [`DirectoryTarget`](pgbase_core::DirectoryTarget) itself, not a
    /// wrapper, on the same file system, one that has reflinks, and the backup has no stage of your own.
    pub fn clone_files(mut self, clone: bool) -> Self {
        self.options.clone_files = clone;
        self
    }

    /// Takes only what changed since the backup `prior`: its directory, the path of its manifest, or
    /// another [`PriorManifest`]. Needs PostgreSQL 17 with `summarize_wal` on.
    pub fn incremental(self, prior: impl Into<PriorManifest>) -> Self {
        Self { prior_manifest: Some(prior.into()), ..self }
    }

    /// Lists the archives, the base last, and adds them to `info`. Whatever appears later is in WAL.
    fn list(&self, mut lister: Lister<'_>, info: BackupInfo) -> Result<(Vec<Listing>, BackupInfo)> {
        let estimate = |listing: &Listing| self.options.estimate_size.then(|| listing.estimate());
        let (mut listings, mut tablespaces) = (Vec::new(), Vec::new());
        for space in listing::tablespaces(&self.data_dir.0)? {
            let listing = lister.list(Archive::Tablespace(space.oid()))?;
            if listing.directories.is_empty() && !space.is_in_place() {
                // It was dropped meanwhile.
                continue;
            }
            lister.leave_empty(listing.archive.path_prefix().as_ref());
            tablespaces.push(space.with_estimated_bytes(estimate(&listing)));
            listings.push(listing);
        }
        let base = lister.list(Archive::Base)?;
        let info = info.with_tablespaces(tablespaces).with_base_estimated_bytes(estimate(&base));
        listings.push(base);
        Ok((listings, info))
    }
}

impl Source for LocalSource {
    fn directories(&self) -> Vec<PathBuf> {
        self.data_dir.trees()
    }

    fn start(&mut self, request: &SourceRequest, context: &Context) -> Result<BackupInfo> {
        let (options, data_dir, cancel) = (&self.options, &self.data_dir, context.cancel_token());
        options.validate(request)?;
        let group_access = data_dir.status()?.mode() & 0o750 == 0o750;
        let mut server = Server::connect(&self.config, context)?;
        let major_version = server.connection.major_version();
        let control = data_dir.prove_home_of(&server.identity()?, cancel)?;
        let statistics = server.statistics_directory()?;
        let mut parent = None;
        if let Some(manifest) = self.prior_manifest.take() {
            let mut read = manifest.read(&mut server.connection, control.system_identifier())?;
            server.connection.compare_recovery_with(&mut read)?;
            parent = Some(Arc::new(read));
        }
        let (wal, delivery, upstream) = options.wal.reserve(&server.connection, request)?;

        let start = server.start_backup(&options.label, options.checkpoint)?;
        let began = Instant::now();
        let info = BackupInfo::new(start, data_dir.start_timeline(start, &control, cancel)?)
            .with_system_identifier(control.system_identifier())
            .with_major_version(major_version)
            .with_wal(delivery, control.wal_segment_size())
            .with_incremental(parent.is_some())
            .with_group_access(group_access)
            .with_upstream(upstream)
            .with_clones(options.clone_files);
        let mut lister = Lister {
            data_dir: &data_dir.0,
            context,
            major_version,
            version_directory: format!("PG_{major_version}_{}", control.catalog_version()),
            directory_mode: info.directory_mode(),
            emptied: HashSet::new(),
        };
        statistics.inspect(|path| lister.leave_empty(as_path(path)));
        let (listings, info) = self.list(lister, info)?;
        let compare =
            |parent| Increment::new(parent, &mut server.connection, data_dir, &control, &info);
        let increment = parent.clone().map(compare).transpose()?;

        let (format, described) = (request.format(), info.clone().with_parent(parent));
        self.running =
            Some(Running { server, wal, control, increment, listings, info, format, began });
        Ok(described)
    }

    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd> {
        let Self { data_dir, options, running, .. } = *self;
        let Running { server, wal, control, increment, listings, info, format, began } =
            running.ok_or_else(|| LocalError::refused("the backup was not started"))?;
        let rate = options.max_bytes_per_second.and_then(NonZeroU64::new);
        let copier = Copier {
            data_dir: &data_dir.0,
            context: intake.context(),
            control: &control,
            start: info.start_lsn(),
            increment: increment.as_ref(),
            verify_pages: options.verify_page_checksums,
            clone: options.clone_files,
            read_size: options.read_size,
            rate: rate.map(RateLimit::new),
            cache_warning: Once::new(),
        };
        let (data_dir, info, jobs) = (&data_dir, &info, options.jobs());
        let transfer = Transfer { data_dir, intake, info, format, copier, jobs, began };
        match wal {
            Some(wal) => wal.stream_beside(info, intake, || transfer.run(server, listings)),
            None => transfer.run(server, listings),
        }
    }
}

impl fmt::Debug for LocalSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LocalSource")
            .field("config", &self.config)
            .field("data_dir", &self.data_dir.0)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
