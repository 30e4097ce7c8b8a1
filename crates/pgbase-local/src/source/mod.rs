//! The sources that hold a server in backup mode, and read its files one by one.

mod local;
mod setters;
mod sql;

use std::collections::HashSet;
use std::fmt;
use std::num::NonZeroU64;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use astreamer::RateLimit;
use pgbase_client::{BackupWal, Config, PriorManifest, WalMethod};
use pgbase_core::names::as_path;
use pgbase_core::{
    BackupEnd, BackupFormat, BackupInfo, Context, Error, Intake, ParentBackup, Result,
    SourceRequest, Survey,
};
use pgbase_format::{ControlFile, Lsn};

pub use local::LocalSource;
pub use sql::SqlSource;

use crate::copy::Copier;
use crate::copy_local::LocalCopier;
use crate::data_dir::DataDir;
use crate::fetch::Fetcher;
use crate::files::{ClusterFiles, Disk, SqlFiles};
use crate::incremental::Increment;
use crate::listing::{Lister, Listing};
use crate::lock_file::LockFile;
use crate::options::Options;
use crate::server::Server;
use crate::transfer::Transfer;
use crate::{LocalError, lock};

/// How the files are reached.
enum Access {
    Disk(Disk),
    Sql,
    Own(Arc<dyn ClusterFiles>),
}

struct FileSource {
    config: Config,
    access: Access,
    options: Options,
    prior_manifest: Option<PriorManifest>,
    running: Option<Running>,
}

/// A server, and files that are known to be its own.
struct Cluster {
    server: Arc<Mutex<Server>>,
    data_dir: DataDir,
    control: ControlFile,
    lock_file: LockFile,
    major_version: u32,
    has_group_access: bool,
    statistics_directory: Option<Vec<u8>>,
    key_name: Vec<u8>,
}

struct Running {
    cluster: Cluster,
    wal: Option<BackupWal>,
    increment: Option<Increment>,
    listings: Vec<Listing>,
    info: BackupInfo,
    format: BackupFormat,
    began: Instant,
}

impl FileSource {
    fn new(config: Config, access: Access) -> Self {
        Self { config, access, options: Options::default(), prior_manifest: None, running: None }
    }

    fn directories(&self) -> Vec<PathBuf> {
        match &self.access {
            Access::Disk(disk) => disk.trees(),
            Access::Sql | Access::Own(_) => Vec::new(),
        }
    }

    /// Connects, and refuses all that can be refused before a checkpoint.
    fn open(&self, request: &SourceRequest, context: &Context) -> Result<Cluster> {
        self.options.validate(request)?;
        let (jobs, cancel) = (self.options.jobs(), context.cancel_token());
        let mut has_group_access = None;
        if let Access::Disk(Disk(path)) = &self.access {
            let status = path.metadata();
            let status = status.map_err(|it| Error::file("open the data directory", path, it))?;
            has_group_access = Some(status.mode() & 0o750 == 0o750);
        }
        let is_sql = matches!(self.access, Access::Sql);
        let mut server = Server::connect(&self.config, is_sql, context)?;
        let functions = if is_sql { &SqlFiles::FUNCTIONS[..] } else { &[] };
        server.require_grants(functions, matches!(self.options.wal, WalMethod::Stream(_)))?;
        let has_group_access = has_group_access.unwrap_or(server.identity.has_group_access);
        let major_version = server.connection.major_version();
        let statistics_directory = server.statistics_directory()?;
        let key_name = if has_group_access { server.key_name()? } else { Vec::new() };

        let server = Arc::new(Mutex::new(server));
        let data_dir = match &self.access {
            Access::Disk(disk) => DataDir::local(disk, jobs, cancel),
            Access::Own(files) => DataDir::remote(Arc::clone(files), jobs, cancel),
            Access::Sql => {
                let files = SqlFiles::open(&server, jobs, request.checks(), context)?;
                DataDir::remote(Arc::new(files), jobs, cancel)
            }
        };
        let (lock_file, control) = (LockFile::read(&data_dir)?, data_dir.control()?.fields);
        if !is_sql {
            let mut server = lock(&server);
            let servers = server.lock_file()?;
            lock_file.prove_home_of(&server.identity, servers, &data_dir, &control)?;
        }
        Ok(Cluster {
            server,
            data_dir,
            control,
            lock_file,
            major_version,
            has_group_access,
            statistics_directory,
            key_name,
        })
    }

    fn start(&mut self, request: &SourceRequest, context: &Context) -> Result<BackupInfo> {
        let cluster = self.open(request, context)?;
        let (Cluster { server, data_dir, control, .. }, options) = (&cluster, &self.options);
        let parent = self.prior_manifest.take().map(|it| cluster.read_parent(it)).transpose()?;
        let (mut wal, delivery, upstream) =
            options.wal.reserve(&lock(server).connection, request)?;
        if let (Some(wal), Access::Sql) = (&mut wal, &self.access) {
            let server = Arc::clone(server);
            wal.check_connections(move |sender| lock(&server).require_sender(sender))?;
        }

        let start = lock(server).start_backup(&options.label, options.checkpoint)?;
        let began = Instant::now();
        let info = cluster
            .info(start, data_dir.start_timeline(start, control)?)
            .with_wal(delivery, control.wal_segment_size())
            .with_incremental(parent.is_some())
            .with_upstream(upstream)
            .with_clones(options.clone_files);
        let (listings, info) = cluster.list(info, options, request, context)?;
        let compare = |parent| Increment::new(parent, server, data_dir, control, &info);
        let increment = parent.clone().map(compare).transpose()?;

        let (format, described) = (request.format(), info.clone().with_parent(parent));
        self.running = Some(Running { cluster, wal, increment, listings, info, format, began });
        Ok(described)
    }

    fn send(self, intake: &Intake<'_>) -> Result<BackupEnd> {
        let Running { cluster, wal, increment, listings, info, format, began } =
            self.running.ok_or_else(|| LocalError::refused("the backup was not started"))?;
        let copier = cluster.copier(&info, &self.options, increment.as_ref(), intake.context());
        let run = || Transfer::new(&copier, intake, format).run(&cluster.server, listings, began);
        match wal {
            Some(wal) => wal.stream_beside(&info, intake, run),
            None => run(),
        }
    }

    fn survey(self, request: &SourceRequest, survey: &mut Survey<'_>) -> Result<()> {
        let context = &survey.context().clone();
        let cluster = self.open(request, context)?;
        let info = cluster.info(cluster.control.redo(), cluster.control.timeline());
        let info = info.with_incremental(self.prior_manifest.is_some());
        let (listings, info) = cluster.list(info, &self.options, request, context)?;
        survey.begin(&info)?;
        let copier = cluster.copier(&info, &self.options, None, context);
        let local = cluster.data_dir.local_path().map(|_| LocalCopier::new(&copier));
        for listing in &listings {
            listing.directories.iter().try_for_each(|it| survey.member(listing.archive, it, 0))?;
            match &local {
                Some(local) => local.survey(survey, listing)?,
                None => Fetcher(&copier).survey(survey, listing)?,
            }
        }
        Ok(())
    }
}

impl Cluster {
    fn read_parent(&self, manifest: PriorManifest) -> Result<Arc<ParentBackup>> {
        let connection = &mut lock(&self.server).connection;
        let mut parent = manifest.read(connection, self.control.system_identifier())?;
        connection.compare_recovery_with(&mut parent)?;
        Ok(Arc::new(parent))
    }

    fn info(&self, start: Lsn, timeline: u32) -> BackupInfo {
        BackupInfo::new(start, timeline)
            .with_system_identifier(self.control.system_identifier())
            .with_major_version(self.major_version)
            .with_group_access(self.has_group_access)
            .with_lock_file(Some(self.lock_file.0.clone()))
    }

    fn list(
        &self,
        info: BackupInfo,
        options: &Options,
        request: &SourceRequest,
        context: &Context,
    ) -> Result<(Vec<Listing>, BackupInfo)> {
        let major_version = self.major_version;
        let mut lister = Lister {
            data_dir: &self.data_dir,
            home: self.lock_file.directory(),
            request,
            context,
            major_version,
            version_directory: format!("PG_{major_version}_{}", self.control.catalog_version()),
            directory_mode: info.directory_mode(),
            emptied_inodes: HashSet::new(),
            emptied_paths: HashSet::new(),
        };
        if let Some(path) = self.statistics_directory.as_deref().map(as_path) {
            lister.leave_empty(path, path);
        }
        lister.list_all(info, options.estimate_size)
    }

    fn copier<'a>(
        &'a self,
        info: &'a BackupInfo,
        options: &'a Options,
        increment: Option<&'a Increment>,
        context: &'a Context,
    ) -> Copier<'a> {
        let Self { data_dir, control, key_name, .. } = self;
        let rate = options.max_bytes_per_second.and_then(NonZeroU64::new).map(RateLimit::new);
        Copier { data_dir, context, control, info, options, increment, rate, key_name }
    }
}

impl fmt::Debug for FileSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("FileSource");
        if let Access::Disk(Disk(path)) = &self.access {
            fields.field("data_dir", path);
        }
        fields.field("config", &self.config).field("options", &self.options).finish_non_exhaustive()
    }
}
