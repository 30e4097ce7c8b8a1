//! `pgbase combine`, with the flags of `pg_combinebackup`.

use std::ffi::OsString;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use pgbase::{
    CancelToken, ChecksumAlgorithm, Combine, CombineReport, CombinedBytes, CombinedFile,
    CopyMethod, Error, ManifestOptions, Result, TablespaceMapping,
};

use crate::console::{Console, say, warn};
use crate::{disk, storage};

/// The flags of which the last one given wins.
const METHODS: [&str; 4] = ["clone", "copy", "copy_file_range", "link"];

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Args {
    /// A full backup and the incremental ones on top of it, oldest first, each a directory or URL
    #[arg(required = true, value_name = "DIRECTORY", help_heading = None)]
    backups: Vec<PathBuf>,

    /// Write the combined backup to this directory, which must be absent or empty
    #[arg(short, long, value_name = "DIRECTORY", required_unless_present = "in_place")]
    output: Option<PathBuf>,

    /// Roll the full backup forward where it stands; if interrupted, run the same command again
    #[arg(long, conflicts_with_all = ["output", "clone", "copy_file_range", "link", "io"])]
    in_place: bool,

    /// Put the tablespace that the last backup has in OLDDIR into NEWDIR; can be repeated. With
    /// --in-place, DIR=DIR changes the full backup's tablespace in DIR
    #[arg(short = 'T', long, value_name = "OLDDIR=NEWDIR")]
    tablespace_mapping: Vec<OsString>,

    /// Checksums for the manifest: NONE, CRC32C, SHA224, SHA256, SHA384 or SHA512
    #[arg(long, value_name = "ALGORITHM", default_value = "CRC32C")]
    manifest_checksums: ChecksumAlgorithm,

    /// Write no manifest
    #[arg(long)]
    no_manifest: bool,

    /// Read only what changed: leave cloned, linked and kept data and the WAL unchecked
    #[arg(long, help_heading = "Checks")]
    no_check: bool,

    /// If the last backup has no WAL, check that this directory has what it needs
    #[arg(short, long, value_name = "PATH", help_heading = "Checks")]
    wal_directory: Option<PathBuf>,

    /// Clone, or fail [default: clone where possible, and copy elsewhere]
    #[arg(long, overrides_with_all = METHODS, help_heading = "Method")]
    clone: bool,

    /// Read and write, so that the output shares nothing with the inputs
    #[arg(long, overrides_with_all = METHODS, help_heading = "Method")]
    copy: bool,

    /// Use copy_file_range, or fail
    #[arg(long, overrides_with_all = METHODS, help_heading = "Method")]
    copy_file_range: bool,

    /// Hard-link unchanged files; a server started in the output then damages the inputs
    #[arg(short = 'k', long, overrides_with_all = METHODS, help_heading = "Method")]
    link: bool,

    /// Say how each file is made
    #[arg(short, long, help_heading = "General")]
    debug: bool,

    /// Check the chain, and print the output's size and what would be cloned and copied
    #[arg(short = 'n', long, help_heading = "General")]
    dry_run: bool,

    /// Work on this many files at once [default: one for each core, from 8 to 16]
    #[arg(short, long, value_name = "N", help_heading = "General")]
    jobs: Option<NonZeroUsize>,

    /// Show progress
    #[arg(short = 'P', long, help_heading = "General")]
    progress: bool,

    /// End with what was cloned and copied
    #[arg(short, long, help_heading = "General")]
    verbose: bool,

    #[command(flatten)]
    storage: storage::ReadArgs,

    #[command(flatten)]
    disk: disk::Args,
}

impl Args {
    fn method(&self) -> CopyMethod {
        let flags = [
            (self.clone, CopyMethod::Clone),
            (self.copy, CopyMethod::ReadWrite),
            (self.copy_file_range, CopyMethod::CopyFileRange),
            (self.link, CopyMethod::HardLink),
        ];
        flags.into_iter().find(|flag| flag.0).map_or(CopyMethod::Automatic, |flag| flag.1)
    }
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    let console = Console::new(false, args.progress);
    let backups = args.storage.backups(&args.backups)?;
    let combine = match &args.output {
        Some(output) => Combine::new(backups, output),
        None => Combine::in_place(backups),
    };
    let mut combine = combine
        .method(args.method())
        .manifest((!args.no_manifest).then(|| ManifestOptions::new(args.manifest_checksums)))
        .disk(args.disk.options())
        .skip_check(args.no_check)
        .dry_run(args.dry_run)
        .cancel_token(cancel)
        .observer(move |event| console.show(event));
    for mapping in &args.tablespace_mapping {
        combine = combine.map_tablespace(TablespaceMapping::parse(mapping)?);
    }
    if let Some(path) = &args.wal_directory {
        combine = combine.wal_directory(path);
    }
    if let Some(jobs) = args.jobs {
        combine = combine.jobs(jobs);
    }
    if args.debug {
        combine = combine.on_file(show_file);
    }
    let report = combine.run()?;
    if args.dry_run {
        return print_forecast(&report).map_err(|cause| Error::io("print the result", cause));
    }
    if args.link {
        warn(
            "the output shares files with the inputs; changing either, as a server \
             started there does, damages the other",
        );
    }
    if args.verbose || args.debug {
        report.engines().iter().for_each(|choice| say(format_args!("write engine: {choice}")));
        let durable = if report.is_durable() { "synced" } else { "not synced" };
        say(format_args!(
            "combined {} files, {}; {durable}",
            report.files(),
            shares(report.bytes())
        ));
    }
    Ok(())
}

fn show_file(file: CombinedFile<'_>) {
    let (path, sources) = (file.path(), file.sources());
    say(format_args!("{path:?}: from {sources} backup(s), {}", shares(file.bytes())));
}

fn shares(bytes: CombinedBytes) -> String {
    let (cloned, copied, linked) = (bytes.cloned(), bytes.copied(), bytes.linked());
    match bytes.kept() {
        0 => format!("{} bytes: {cloned} cloned, {copied} copied, {linked} linked", bytes.total()),
        kept => format!("{} bytes: {kept} kept, {copied} copied", bytes.total()),
    }
}

fn print_forecast(report: &CombineReport) -> std::io::Result<()> {
    let (mut out, bytes) = (std::io::stdout().lock(), report.bytes());
    writeln!(out, "output: {} bytes in {} files", bytes.total(), report.files())?;
    if bytes.kept() > 0 {
        writeln!(out, "would keep: {} bytes", bytes.kept())?;
    }
    writeln!(out, "would clone: {} bytes", bytes.cloned())?;
    writeln!(out, "would copy: {} bytes", bytes.copied())?;
    writeln!(out, "would link: {} bytes", bytes.linked())
}
