//! `BASE_BACKUP` as a [`Source`].

mod incremental;
mod mend;
mod options;
mod receive;

use std::fmt;
use std::path::PathBuf;

use astreamer::Compression;
use pgbase_core::{
    Backup, BackupEnd, BackupFormat, BackupInfo, BlackholeTarget, Context, Intake, Result, Source,
    SourceRequest,
};

pub use incremental::PriorManifest;
pub use options::{Checkpoint, DEFAULT_LABEL, ServerTarget, WalMethod, check_label};

use crate::{BackupWal, ClientError, Config, Connection, Mode};
use mend::Mending;
use options::Options;

/// A running primary or standby, PostgreSQL 13 to 18, backed up over the replication protocol.
///
/// The defaults are `pg_basebackup`'s: a spread checkpoint, WAL streamed under a temporary slot, and
/// page checksums verified by the server. Unlike that, it [mends](Self::mend_incremental) an incremental
/// backup. Its failures are [`ClientError`]s, and a bad setting fails the backup, not its setter.
#[must_use]
pub struct ServerSource {
    config: Config,
    options: Options,
    prior_manifest: Option<PriorManifest>,
    running: Option<Running>,
}

struct Running {
    connection: Connection,
    wal: Option<BackupWal>,
    info: BackupInfo,
}

impl ServerSource {
    /// A source for the server that `config` names. Does not connect yet.
    pub fn new(config: Config) -> Self {
        Self { config, options: Options::default(), prior_manifest: None, running: None }
    }

    /// Sets the text in `backup_label`: one line of at most 1024 bytes.
    pub fn label(mut self, label: impl Into<Vec<u8>>) -> Self {
        self.options.label = label.into();
        self
    }

    /// Sets how fast the starting checkpoint is made.
    pub fn checkpoint(mut self, checkpoint: Checkpoint) -> Self {
        self.options.checkpoint = checkpoint;
        self
    }

    /// Sets how the backup gets its WAL.
    pub fn wal(mut self, method: WalMethod) -> Self {
        self.options.wal = method;
        self
    }

    /// Has the server compress the archives, which needs PostgreSQL 15. Streamed WAL is not covered.
    pub fn server_compression(mut self, compression: Compression) -> Self {
        self.options.compression = Some(compression);
        self
    }

    /// Limits the rate of the archives to between 32 KiB and 1 GiB a second, rounded down to whole
    /// KiB. Streamed WAL is not covered.
    pub fn max_bytes_per_second(mut self, bytes: u64) -> Self {
        self.options.max_kib_per_second = Some(bytes >> 10);
        self
    }

    /// Says whether the server first adds up its files, so that progress has a total. On by default.
    pub fn estimate_size(mut self, estimate_size: bool) -> Self {
        self.options.estimate_size = estimate_size;
        self
    }

    /// Says whether the server verifies page checksums, and fails the backup for a bad one.
    pub fn verify_page_checksums(mut self, verify: bool) -> Self {
        self.options.verify_page_checksums = verify;
        self
    }

    /// Sends only what changed since the backup `prior`: its directory, the path of its manifest, or
    /// another [`PriorManifest`]. Needs PostgreSQL 17 with `summarize_wal` on.
    pub fn incremental(self, prior: impl Into<PriorManifest>) -> Self {
        Self { prior_manifest: Some(prior.into()), ..self }
    }

    /// Adds to an incremental backup the empty pages that the server leaves out after a table was
    /// truncated and grew again, in whose place deleted rows would return. On by default, unless
    /// the server keeps the backup.
    ///
    /// This reads the WAL summaries on an SQL connection to the same server, which needs no special
    /// privilege. The backup fails if a file has a fault that empty pages do not mend.
    pub fn mend_incremental(mut self, mend: bool) -> Self {
        self.options.mend_incremental = Some(mend);
        self
    }

    /// A backup that the server keeps, which needs PostgreSQL 15 and a WAL method other than
    /// streaming. No data arrives here, so none is checked, and stages are refused.
    pub fn back_up_on_server(mut self, target: ServerTarget) -> Backup {
        self.options.server_target = Some(target);
        Backup::new(self, BlackholeTarget).skip_checks(true)
    }
}

impl Source for ServerSource {
    fn directories(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn start(&mut self, request: &SourceRequest, context: &Context) -> Result<BackupInfo> {
        let options = &self.options;
        options.validate(request)?;
        let mut connection = Connection::open(&self.config, Mode::Replication, context)?;
        options.validate_for(&connection)?;
        let group_access = connection.has_group_access()?;
        let segment_size = connection.wal_segment_size()?;
        let system_identifier = connection.system_identifier()?;
        if request.format() == BackupFormat::Tar {
            warn_of_in_place_tablespaces(&mut connection, context);
        }

        let incremental = self.prior_manifest.is_some();
        let mut mending = None;
        if let Some(manifest) = self.prior_manifest.take() {
            let prior = manifest.upload(&mut connection, system_identifier)?;
            mending = match options.mend_incremental {
                Some(true) => Some(Mending::prepare(&connection, prior)?),
                None if options.server_target.is_none() => {
                    Some(Mending::prepare(&connection, prior).map_err(mend::explain_default)?)
                }
                _ => None,
            };
        }
        let (wal, delivery, upstream) = options.wal.reserve(&connection, request)?;

        // For the checkpoint, the summarizer and the adding up of files.
        connection.wire.expect_silence(true);
        connection.send_command(&options.command(
            request,
            incremental,
            connection.major_version(),
        ))?;
        let manifest = request.manifest().filter(|_| options.server_target.is_none());
        let info = receive::read_start(&mut connection)
            .map_err(incremental::explain_missing_summaries)?
            .with_system_identifier(system_identifier)
            .with_major_version(connection.major_version())
            .with_wal(delivery, segment_size)
            .with_incremental(incremental)
            .with_group_access(group_access)
            .with_compression(options.compression.clone())
            .with_upstream(upstream)
            .with_manifest_algorithm(manifest.map(|manifest| manifest.algorithm()));
        let mender = mending.map(|mending| mending.into_stage(&info)).transpose()?;
        self.running = Some(Running { connection, wal, info: info.clone() });
        Ok(info.with_stage(mender))
    }

    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd> {
        let Running { mut connection, wal, info } =
            self.running.ok_or_else(|| ClientError::refused("the backup was not started"))?;
        let sent_here = self.options.server_target.is_none();
        connection.wire.expect_silence(self.options.may_pause_in_the_data());
        let mut receive = || receive::read_body(&mut connection, &info, sent_here, intake);
        match wal {
            Some(wal) => wal.stream_beside(&info, intake, receive),
            None => receive(),
        }
    }
}

/// Before 16, a server that sends a tablespace map leaves out in-place tablespaces, and nothing in
/// its answer shows that. The setting that allows them is the only sign to be had.
fn warn_of_in_place_tablespaces(connection: &mut Connection, context: &Context) {
    // Early minor versions lack the setting. A broken connection fails the next command too.
    if connection.major_version() < 16
        && connection.show("allow_in_place_tablespaces").is_ok_and(|shown| shown == "on")
    {
        context.warn(
            "allow_in_place_tablespaces is on, and servers before PostgreSQL 16 leave in-place \
             tablespaces out of a tar backup; if there are any, take a plain one",
        );
    }
}

impl fmt::Debug for ServerSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerSource")
            .field("config", &self.config)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
