//! The flags of `pgbase backup`, spelled as `pg_basebackup` spells them.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{ArgAction, ValueEnum, ValueHint, value_parser};
use pgbase::{ChecksumAlgorithm, Exclusion};

use crate::values::Format;
use crate::values::{CompressionFlag, parse_algorithm, parse_compression, parse_rate};
use crate::{connection, disk, storage};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Wal {
    #[value(alias = "n")]
    None,
    #[value(alias = "f")]
    Fetch,
    #[value(alias = "s")]
    Stream,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Checkpoint {
    Fast,
    Spread,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output", mut_arg("dbname", |flag| flag.alias("d")))]
pub struct Args {
    /// Write the backup to this directory, or s3://, gs:// or az:// URL; with -Ft, - is standard output
    #[arg(short = 'D', long, value_name = "DIRECTORY", value_hint = ValueHint::DirPath)]
    pub pgdata: Option<PathBuf>,

    /// Output format [default: plain; tar with a URL or encryption]
    #[arg(short = 'F', long)]
    pub format: Option<Format>,

    /// Take an incremental backup on top of the backup with this manifest, directory or URL
    // The aliases here and below are short forms that our own flags would make ambiguous.
    #[arg(short, long, alias = "i", value_name = "OLDMANIFEST")]
    pub incremental: Option<PathBuf>,

    /// With -i: put right what the server gets wrong after a truncation (the default)
    #[arg(long, overrides_with = "no_mend_incremental")]
    pub mend_incremental: bool,

    /// With -i: need no SQL login, at the risk of restoring wrong rows
    #[arg(long, overrides_with = "mend_incremental")]
    pub no_mend_incremental: bool,

    /// Bring an existing copy of the cluster up to date, fetching only what differs; all else in it goes
    #[arg(long)]
    pub delta: bool,

    /// With --delta: print what would be fetched and removed, and change nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Limit the transfer of the data directory, in kB/s or with the suffix k or M
    #[arg(short = 'r', long, value_name = "RATE", value_parser = parse_rate)]
    pub max_rate: Option<u32>,

    /// Make the backup start as a standby of this server
    #[arg(short = 'R', long)]
    pub write_recovery_conf: bool,

    /// Leave out the files that match, such as 'log/*'; can be repeated
    #[arg(long, value_name = "GLOB", value_parser = Exclusion::new)]
    pub exclude: Vec<Exclusion>,

    /// Instead of -D: client-blackhole, server-blackhole (or blackhole), or server:PATH
    #[arg(short, long, value_name = "TARGET[:DETAIL]")]
    pub target: Option<OsString>,

    /// Put the tablespace in OLDDIR into NEWDIR; can be repeated
    #[arg(short = 'T', long, value_name = "OLDDIR=NEWDIR")]
    pub tablespace_mapping: Vec<OsString>,

    /// How to include the WAL that the backup needs [default: stream]
    #[arg(short = 'X', long, value_name = "METHOD")]
    pub wal_method: Option<Wal>,

    /// Put the WAL of a plain backup in this directory, and link pg_wal to it
    #[arg(long, value_name = "WALDIR", value_hint = ValueHint::DirPath)]
    pub waldir: Option<PathBuf>,

    /// Where streamed WAL waits with -D -, and a bucket's parts beyond 448 MiB [default: $TMPDIR
    /// or /var/tmp]
    #[arg(long, value_name = "DIRECTORY", value_hint = ValueHint::DirPath)]
    pub spool_dir: Option<PathBuf>,

    /// Compress tar output with gzip
    #[arg(short = 'z', long, overrides_with = "compress")]
    pub gzip: bool,

    /// Compress with gzip, lz4, zstd or none; DETAIL is a level, or level=N,workers=N,long
    #[arg(short = 'Z', long, value_name = "[client-|server-]METHOD[:DETAIL]", value_parser = parse_compression, allow_negative_numbers = true)]
    pub compress: Option<CompressionFlag>,

    /// Read the server's data directory on this host, in place of having the server send it
    #[arg(long, value_name = "PGDATA", value_hint = ValueHint::DirPath, help_heading = "Parallel source")]
    pub source_dir: Option<PathBuf>,

    /// Read the cluster over N SQL connections, or with --source-dir on N threads [default with --source-dir or --delta: one for each core, up to 8; 8 with --clone]
    #[arg(short, long, value_name = "N", help_heading = "Parallel source")]
    pub jobs: Option<NonZeroUsize>,

    /// Clone files by reflink; the backup then shares its blocks with the database
    #[arg(long, help_heading = "Parallel source")]
    pub clone: bool,

    /// The size of each read, in KiB [default: 256]
    #[arg(long, value_name = "KIB", help_heading = "Parallel source")]
    #[arg(value_parser = value_parser!(u16).range(8..=16384))]
    pub read_size: Option<u16>,

    /// Stream WAL under this replication slot, in place of a temporary one
    #[arg(short = 'S', long, value_name = "SLOTNAME", help_heading = "Replication")]
    pub slot: Option<String>,

    /// Create the slot that -S names
    #[arg(short = 'C', long, help_heading = "Replication")]
    pub create_slot: bool,

    /// Stream WAL without a temporary slot
    #[arg(long, help_heading = "Replication")]
    pub no_slot: bool,

    /// Seconds between status messages to the server; 0 sends them only as needed
    #[arg(
        short,
        long,
        value_name = "INTERVAL",
        default_value_t = 10,
        help_heading = "Replication"
    )]
    #[arg(value_parser = crate::values::status_seconds())]
    pub status_interval: u32,

    /// Checksum for the manifest: CRC32C, SHA224, SHA256, SHA384, SHA512 or NONE [default: CRC32C]
    #[arg(long, value_name = "ALGORITHM", value_parser = parse_algorithm, help_heading = "Manifest")]
    pub manifest_checksums: Option<ChecksumAlgorithm>,

    /// Write all file names in the manifest in hexadecimal
    #[arg(long, help_heading = "Manifest")]
    pub manifest_force_encode: bool,

    /// Store no manifest
    #[arg(long, alias = "no-m", help_heading = "Manifest")]
    pub no_manifest: bool,

    /// Make the starting checkpoint fast or spread out
    #[arg(short, long, ignore_case = true, default_value = "spread", help_heading = "General")]
    pub checkpoint: Checkpoint,

    /// Set the backup's label
    #[arg(short, long, allow_hyphen_values = true, help_heading = "General")]
    pub label: Option<OsString>,

    /// Keep the files of a failed backup
    #[arg(short, long, alias = "no-c", help_heading = "General")]
    pub no_clean: bool,

    /// Do not compare files with the server's manifest, nor check the WAL
    #[arg(long, help_heading = "General")]
    pub no_check: bool,

    /// Do not verify page checksums
    #[arg(long, help_heading = "General")]
    pub no_verify_checksums: bool,

    /// Do not have the server add up its files first
    #[arg(long, help_heading = "General")]
    pub no_estimate_size: bool,

    /// Print progress and the final report as JSON lines; on standard error with -D -
    #[arg(long, help_heading = "General")]
    pub json: bool,

    /// Show progress: a bar on a terminal, and plain lines elsewhere
    #[arg(short = 'P', long, help_heading = "General")]
    pub progress: bool,

    /// Say what is being done, and end with the average rate
    #[arg(short, long, action = ArgAction::Count, help_heading = "General")]
    pub verbose: u8,

    #[command(flatten)]
    pub storage: storage::WriteArgs,

    #[command(flatten)]
    pub disk: disk::Args,

    #[command(flatten)]
    pub connection: connection::Args,
}

impl Args {
    /// Whether the files are read one by one, in place of having the server send them.
    pub fn reads_files(&self) -> bool {
        self.source_dir.is_some() || self.jobs.is_some() || self.delta
    }

    pub fn names_url(&self) -> bool {
        self.pgdata.as_deref().and_then(storage::url).is_some()
    }

    pub fn format(&self) -> Format {
        let needs_tar = self.names_url() || self.storage.encrypts();
        self.format.unwrap_or(if needs_tar { Format::Tar } else { Format::Plain })
    }

    pub fn names_stdout(&self) -> bool {
        self.pgdata.as_ref().is_some_and(|path| path.as_os_str() == "-")
    }
}
