//! The flags of `pgbase combine`, spelled as `pg_combinebackup` and `pgbase backup` spell them.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use pgbase::{
    ChecksumAlgorithm, Codec, Compression, CopyMethod, Error, Exclusion, ManifestOptions, Result,
    TablespaceMapping,
};

use crate::values::{CompressionFlag, Format, Side, parse_compression};
use crate::{disk, storage};

/// The flags of which the last one given wins.
const METHODS: [&str; 4] = ["clone", "copy", "copy_file_range", "link"];

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Args {
    /// A full backup and the incremental ones on top of it, oldest first, each a directory or URL
    #[arg(required = true, value_name = "DIRECTORY", help_heading = None)]
    pub backups: Vec<PathBuf>,

    /// Write the combined backup to this absent or empty directory, or URL; - is standard output
    #[arg(short, long, value_name = "DIRECTORY", required_unless_present = "in_place")]
    pub output: Option<PathBuf>,

    /// Roll the full backup forward where it stands; if interrupted, run the same command again
    #[arg(long, conflicts_with_all = ["output", "clone", "copy_file_range", "link", "io"])]
    #[arg(conflicts_with_all = ["format", "compress", "gzip", "encrypt_to", "write_recovery_conf", "exclude"])]
    pub in_place: bool,

    /// Put the tablespace that the last backup has in OLDDIR into NEWDIR; can be repeated. With
    /// --in-place, DIR=DIR changes the full backup's tablespace in DIR
    #[arg(short = 'T', long, value_name = "OLDDIR=NEWDIR")]
    pub tablespace_mapping: Vec<OsString>,

    /// Output format [default: plain; tar with a URL, - or encryption]
    #[arg(short = 'F', long)]
    pub format: Option<Format>,

    /// Compress tar output with gzip
    #[arg(short = 'z', long, overrides_with = "compress")]
    pub gzip: bool,

    /// Compress tar output with gzip, lz4, zstd or none; DETAIL is as for backup
    #[arg(short = 'Z', long, value_name = "METHOD[:DETAIL]", value_parser = parse_compression)]
    #[arg(allow_negative_numbers = true)]
    pub compress: Option<CompressionFlag>,

    /// Make the output start as a standby
    #[arg(short = 'R', long)]
    pub write_recovery_conf: bool,

    /// With -R: the server to stream from [default: the one that the backup names, if any]
    #[arg(long, value_name = "CONNINFO", requires = "write_recovery_conf")]
    pub primary_conninfo: Option<OsString>,

    /// Leave out the files that match, such as 'log/*'; can be repeated
    #[arg(long, value_name = "GLOB", value_parser = Exclusion::new)]
    pub exclude: Vec<Exclusion>,

    /// Where long lists of files wait, and for any of the above incremental tar backups [default: $TMPDIR or /var/tmp]
    #[arg(long, value_name = "DIRECTORY")]
    pub spool_dir: Option<PathBuf>,

    /// Checksums for the manifest: NONE, CRC32C, SHA224, SHA256, SHA384 or SHA512
    #[arg(long, value_name = "ALGORITHM", default_value = "CRC32C")]
    pub manifest_checksums: ChecksumAlgorithm,

    /// Write no manifest
    #[arg(long)]
    pub no_manifest: bool,

    /// Read only what changed: leave cloned, linked and kept data and the WAL unchecked
    #[arg(long, help_heading = "Checks")]
    pub no_check: bool,

    /// If the last backup has no WAL, check this directory or tar archive for it
    #[arg(short, long = "wal-path", value_name = "PATH", help_heading = "Checks")]
    pub wal_directory: Option<PathBuf>,

    /// Clone, or fail [default: clone where possible, and copy elsewhere]
    #[arg(long, overrides_with_all = METHODS, help_heading = "Method")]
    pub clone: bool,

    /// Read and write, so that the output shares nothing with the inputs
    #[arg(long, overrides_with_all = METHODS, help_heading = "Method")]
    pub copy: bool,

    /// Use copy_file_range, or fail
    #[arg(long, overrides_with_all = METHODS, help_heading = "Method")]
    pub copy_file_range: bool,

    /// Hard-link unchanged files; a server started in the output then damages the inputs
    #[arg(short = 'k', long, overrides_with_all = METHODS, help_heading = "Method")]
    pub link: bool,

    /// Say how each file is made
    #[arg(short, long, help_heading = "General")]
    pub debug: bool,

    /// Check the chain, and print the output's size and what would be cloned and copied
    #[arg(short = 'n', long, help_heading = "General")]
    pub dry_run: bool,

    /// Work on this many files at once [default: one for each core, from 8 to 16]
    // The aliases here and below are short forms that later flags would make ambiguous.
    #[arg(short, long, alias = "j", value_name = "N", help_heading = "General")]
    pub jobs: Option<NonZeroUsize>,

    /// Print progress and the result as JSON lines; on standard error with -o -
    #[arg(long, help_heading = "General")]
    pub json: bool,

    /// Show progress
    #[arg(short = 'P', long, aliases = ["p", "pr"], help_heading = "General")]
    pub progress: bool,

    /// End with what was cloned and copied
    #[arg(short, long, help_heading = "General")]
    pub verbose: bool,

    #[command(flatten)]
    pub keys: storage::IdentityArgs,

    #[command(flatten)]
    pub storage: storage::WriteArgs,

    #[command(flatten)]
    pub disk: disk::Args,
}

impl Args {
    pub fn names_stdout(&self) -> bool {
        self.output.as_ref().is_some_and(|path| path.as_os_str() == "-")
    }

    pub fn names_url(&self) -> bool {
        self.output.as_deref().and_then(storage::url).is_some()
    }

    fn needs_tar(&self) -> bool {
        self.names_url() || self.names_stdout() || self.storage.encrypts()
    }

    pub fn format(&self) -> Format {
        self.format.unwrap_or(if self.needs_tar() { Format::Tar } else { Format::Plain })
    }

    pub fn compression(&self) -> Option<Compression> {
        let compression = match &self.compress {
            Some(flag) => flag.compression.clone()?,
            None => self.gzip.then(|| Compression::new(Codec::Gzip))?,
        };
        Some(if self.names_url() {
            storage::leave_room_for_parts(compression)
        } else {
            compression
        })
    }

    /// Whether the output is more than a plain directory with all the chain's files.
    pub fn needs_target(&self) -> bool {
        self.format() == Format::Tar || self.write_recovery_conf || !self.exclude.is_empty()
    }

    pub fn manifest(&self) -> Option<ManifestOptions> {
        (!self.no_manifest).then(|| ManifestOptions::new(self.manifest_checksums))
    }

    pub fn mappings(&self) -> Result<Vec<TablespaceMapping>> {
        self.tablespace_mapping.iter().map(|text| Ok(TablespaceMapping::parse(text)?)).collect()
    }

    /// Refuses flags that make no sense together.
    pub fn check(&self) -> Result<()> {
        let is_plain = self.format() == Format::Plain;
        let reason = if is_plain && self.needs_tar() {
            "only tar output (-Ft) can be encrypted, kept in object storage or written to standard output"
        } else if is_plain && self.compression().is_some() {
            "only tar output (-Ft) can be compressed"
        } else if self.compress.as_ref().is_some_and(|flag| flag.side == Some(Side::Server)) {
            "a combine has no server to compress on"
        } else if self.needs_target() && (self.clone || self.copy_file_range || self.link) {
            "--clone, --copy-file-range and --link cannot be used with tar output, -R or --exclude"
        } else if self.storage.upload.are_given() && !self.names_url() {
            "--bucket-part-size and --bucket-concurrency need a URL after -o"
        } else {
            return Ok(());
        };
        Err(Error::other(reason))
    }

    pub fn method(&self) -> CopyMethod {
        let flags = [
            (self.clone, CopyMethod::Clone),
            (self.copy, CopyMethod::ReadWrite),
            (self.copy_file_range, CopyMethod::CopyFileRange),
            (self.link, CopyMethod::HardLink),
        ];
        flags.into_iter().find(|flag| flag.0).map_or(CopyMethod::Automatic, |flag| flag.1)
    }
}
