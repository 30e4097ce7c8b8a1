//! The source that the flags of `pgbase backup` or `pgbase repo backup` describe.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pgbase::{
    BackupSlot, Checkpoint, Compression, Config, LocalSource, PriorManifest, Result, ServerSource,
    Source, SqlSource, WalMethod, WalStreaming,
};

use super::args::{self, Args, Wal};
use super::plan::Plan;
use crate::identity;

/// How the cluster is read.
pub struct SourceOptions {
    pub config: Config,
    pub data_dir: Option<PathBuf>,
    /// Without a `data_dir`: whether files are read by SQL, in place of having the server send them.
    pub over_sql: bool,
    pub jobs: Option<NonZeroUsize>,
    pub checkpoint: args::Checkpoint,
    pub wal: WalMethod,
    pub label: Option<OsString>,
    /// In KiB a second.
    pub max_rate: Option<u32>,
    /// In KiB.
    pub read_size: Option<u16>,
    pub server_compression: Option<Compression>,
    pub estimate_size: bool,
    pub verify_page_checksums: bool,
    pub mend_incremental: bool,
    pub clone_files: bool,
}

/// Applies the options that all three sources have, under the same names.
macro_rules! with_common_options {
    ($options:ident, $source:expr, $prior:ident) => {{
        let mut source = $source
            .checkpoint($options.checkpoint())
            .wal($options.wal.clone())
            .estimate_size($options.estimate_size)
            .verify_page_checksums($options.verify_page_checksums)
            .label($options.label());
        if let Some(prior) = $prior {
            source = source.incremental(prior);
        }
        if let Some(kibibytes) = $options.max_rate {
            source = source.max_bytes_per_second(u64::from(kibibytes) << 10);
        }
        source
    }};
}

impl SourceOptions {
    /// The defaults.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            data_dir: None,
            over_sql: false,
            jobs: None,
            checkpoint: args::Checkpoint::Spread,
            wal: WalMethod::Stream(WalStreaming::new()),
            label: None,
            max_rate: None,
            read_size: None,
            server_compression: None,
            estimate_size: true,
            verify_page_checksums: true,
            mend_incremental: true,
            clone_files: false,
        }
    }

    pub(super) fn of(args: &Args, plan: &Plan) -> Result<Self> {
        Ok(Self {
            config: args.connection.config()?,
            data_dir: args.source_dir.clone(),
            over_sql: args.reads_files(),
            jobs: args.jobs,
            checkpoint: args.checkpoint,
            wal: wal(args, plan),
            label: args.label.clone(),
            max_rate: args.max_rate,
            read_size: args.read_size,
            server_compression: plan.server_compression.clone(),
            estimate_size: !args.no_estimate_size,
            verify_page_checksums: !args.no_verify_checksums,
            mend_incremental: !args.no_mend_incremental,
            clone_files: args.clone,
        })
    }

    pub fn any(&self, prior: Option<PriorManifest>) -> Box<dyn Source> {
        match &self.data_dir {
            Some(data_dir) => Box::new(self.local(data_dir, prior)),
            None if self.over_sql => Box::new(self.sql(prior)),
            None => Box::new(self.server(prior)),
        }
    }

    fn sql(&self, prior: Option<PriorManifest>) -> SqlSource {
        let source = with_common_options!(self, SqlSource::new(self.config.clone()), prior);
        self.jobs.into_iter().fold(source, SqlSource::jobs)
    }

    fn local(&self, data_dir: &Path, prior: Option<PriorManifest>) -> LocalSource {
        let source = LocalSource::new(self.config.clone(), data_dir).clone_files(self.clone_files);
        let source = with_common_options!(self, source, prior);
        let source = self.jobs.into_iter().fold(source, LocalSource::jobs);
        let read_size = self.read_size.map(|kibibytes| usize::from(kibibytes) << 10);
        read_size.into_iter().fold(source, LocalSource::read_size)
    }

    pub fn server(&self, prior: Option<PriorManifest>) -> ServerSource {
        let source = ServerSource::new(self.config.clone()).mend_incremental(self.mend_incremental);
        let source = with_common_options!(self, source, prior);
        self.server_compression.iter().cloned().fold(source, ServerSource::server_compression)
    }

    fn checkpoint(&self) -> Checkpoint {
        match self.checkpoint {
            args::Checkpoint::Fast => Checkpoint::Fast,
            args::Checkpoint::Spread => Checkpoint::Spread,
        }
    }

    fn label(&self) -> Vec<u8> {
        match &self.label {
            Some(label) => label.as_bytes().to_vec(),
            None => format!("{} base backup", identity::program()).into(),
        }
    }
}

pub fn prior(args: &Args) -> Result<Option<PriorManifest>> {
    args.incremental.as_ref().map(|place| args.storage.prior_manifest(place)).transpose()
}

fn wal(args: &Args, plan: &Plan) -> WalMethod {
    match plan.wal {
        Wal::None => WalMethod::None,
        Wal::Fetch => WalMethod::Fetch,
        Wal::Stream => WalMethod::Stream(streaming(args)),
    }
}

fn streaming(args: &Args) -> WalStreaming {
    let slot = match args.slot.clone() {
        Some(name) if args.create_slot => BackupSlot::Create(name),
        Some(name) => BackupSlot::Existing(name),
        None if args.no_slot => BackupSlot::None,
        None => BackupSlot::Temporary,
    };
    WalStreaming::new()
        .slot(slot)
        .status_interval(crate::values::status_interval(args.status_interval))
}
