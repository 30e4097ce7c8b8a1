//! The flags of `pgbase backup`, spelled as `pg_basebackup` spells them.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgAction, ValueEnum};

use super::values::{CompressionFlag, parse_compression};
use crate::{connection, disk};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    #[value(alias = "p")]
    Plain,
    #[value(alias = "t")]
    Tar,
}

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
#[command(next_help_heading = "Output")]
pub struct Args {
    /// Write the backup to this directory; with -Ft, - is standard output
    #[arg(short = 'D', long, value_name = "DIRECTORY")]
    pub pgdata: Option<PathBuf>,

    /// Output format [default: plain]
    #[arg(short = 'F', long)]
    pub format: Option<Format>,

    /// Take an incremental backup on top of the backup with this manifest
    #[arg(short, long, value_name = "OLDMANIFEST")]
    pub incremental: Option<PathBuf>,

    /// Instead of -D: client-blackhole, server-blackhole (or blackhole), or server:PATH
    #[arg(short, long, value_name = "TARGET[:DETAIL]")]
    pub target: Option<OsString>,

    /// Put the tablespace in OLDDIR into NEWDIR; can be repeated
    #[arg(short = 'T', long, value_name = "OLDDIR=NEWDIR")]
    pub tablespace_mapping: Vec<OsString>,

    /// How to include the WAL that the backup needs [default: stream]
    #[arg(short = 'X', long, value_name = "METHOD")]
    pub wal_method: Option<Wal>,

    /// Compress tar output with gzip
    #[arg(short = 'z', long, overrides_with = "compress")]
    pub gzip: bool,

    /// Compress with gzip, lz4, zstd or none; DETAIL is a level, or level=N,workers=N,long
    #[arg(short = 'Z', long, value_name = "[client-|server-]METHOD[:DETAIL]", value_parser = parse_compression)]
    pub compress: Option<CompressionFlag>,

    /// Make the starting checkpoint fast or spread out
    #[arg(short, long, ignore_case = true, default_value = "spread", help_heading = "General")]
    pub checkpoint: Checkpoint,

    /// Set the backup's label
    #[arg(short, long, allow_hyphen_values = true, help_heading = "General")]
    pub label: Option<OsString>,

    /// Keep the files of a failed backup
    #[arg(short, long, help_heading = "General")]
    pub no_clean: bool,

    /// Do not compare files with the server's manifest, nor check the WAL
    #[arg(long, help_heading = "General")]
    pub no_check: bool,

    /// Show progress
    #[arg(short = 'P', long, help_heading = "General")]
    pub progress: bool,

    /// Say what is being done, and end with the average rate
    #[arg(short, long, action = ArgAction::Count, help_heading = "General")]
    pub verbose: u8,

    #[command(flatten)]
    pub disk: disk::Args,

    #[command(flatten)]
    pub connection: connection::Args,
}
