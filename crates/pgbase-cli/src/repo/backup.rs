//! `pgbase repo backup`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::ValueHint;
use indicatif::HumanBytes;
use pgbase::repo::{BackupKind, RepositoryBackup};
use pgbase::{Backup, CancelToken, Exclusion, Result};
use serde_json::json;

use super::{JsonArgs, ProgressArgs};
use crate::backup::{Checkpoint, SourceOptions};
use crate::connection;
use crate::console::{json, say};
use crate::storage::RepositoryArgs;
use crate::values::parse_rate;

#[derive(clap::Args)]
pub struct Args {
    /// Take a full backup [default: an incremental one where that can be done]
    #[arg(long, conflicts_with = "incremental")]
    full: bool,

    /// Take an incremental backup, or fail
    #[arg(long)]
    incremental: bool,

    /// Make the starting checkpoint fast or spread out
    #[arg(short, long, ignore_case = true, default_value = "spread")]
    checkpoint: Checkpoint,

    /// Read over this many SQL connections, or with --source-dir this many files at once
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,

    /// Read the server's data directory on this host, in place of having the server send it
    #[arg(long, value_name = "PGDATA", value_hint = ValueHint::DirPath)]
    source_dir: Option<PathBuf>,

    /// Leave out the files that match, such as 'log/*'; can be repeated
    #[arg(long, value_name = "GLOB", value_parser = Exclusion::new)]
    exclude: Vec<Exclusion>,

    /// Set the backup's label, which is not encrypted
    #[arg(short, long, allow_hyphen_values = true)]
    label: Option<OsString>,

    /// Limit the transfer of the data directory, in kB/s or with the suffix k or M
    #[arg(short = 'r', long, value_name = "RATE", value_parser = parse_rate)]
    max_rate: Option<u32>,

    /// Do not verify page checksums
    #[arg(long)]
    no_verify_checksums: bool,

    #[command(flatten)]
    output: JsonArgs,

    #[command(flatten)]
    progress: ProgressArgs,

    #[command(flatten)]
    repository: RepositoryArgs,

    #[command(flatten)]
    connection: connection::Args,
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    let is_json = args.output.enable();
    let config = args.connection.config()?;
    let options = SourceOptions {
        data_dir: args.source_dir,
        over_sql: args.jobs.is_some(),
        jobs: args.jobs,
        checkpoint: args.checkpoint,
        label: args.label,
        max_rate: args.max_rate,
        verify_page_checksums: !args.no_verify_checksums,
        ..SourceOptions::new(config.clone())
    };
    let (console, exclusions) = (args.progress.console(), args.exclude);
    let mut backup = RepositoryBackup::new(&args.repository.open(cancel)?, config)
        .source(move |prior| Ok(options.any(prior)))
        .configure(move |backup| exclusions.iter().cloned().fold(backup, Backup::exclude))
        .observer(move |event| console.show(event))
        .cancel_token(cancel);
    if args.full || args.incremental {
        backup = backup.kind(if args.full { BackupKind::Full } else { BackupKind::Incremental });
    }
    let taken = backup.run()?;

    let record = taken.record();
    let details = json!({ "backup": super::list::describe(record), "reason": taken.reason() });
    json::report(taken.report(), details);
    if !is_json {
        say(format_args!(
            "took {} backup {}: {} stored for a cluster of {}",
            record.kind(),
            record.id,
            HumanBytes(record.stored_size()),
            HumanBytes(record.cluster_size),
        ));
    }
    Ok(())
}
