//! `pgbase repo restore`.

use std::ffi::OsString;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::ValueHint;
use indicatif::HumanBytes;
use pgbase::repo::{BackupId, RecoveryPlan, RepositoryRestore, RestorePreview, Restored};
use pgbase::{CancelToken, Error, Event, Result, TablespaceMapping};
use serde_json::{Value, json};

use super::{JsonArgs, ProgressArgs, recovery};
use crate::console::{dry_run, json, say};
use crate::disk;
use crate::storage::RepositoryArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Restore into this directory, which must be absent or empty unless --delta is given
    #[arg(short = 'D', long, value_name = "DIRECTORY", value_hint = ValueHint::DirPath)]
    pgdata: PathBuf,

    /// Start from this backup [default: the newest that leads to the target]
    #[arg(long, value_name = "ID")]
    backup: Option<BackupId>,

    /// Bring a copy of the cluster up to date, or finish a restore that broke; removes all else in it
    #[arg(long)]
    delta: bool,

    /// Put the tablespace in OLDDIR into NEWDIR; each tablespace needs one
    #[arg(short = 'T', long, value_name = "OLDDIR=NEWDIR")]
    tablespace_mapping: Vec<OsString>,

    /// Put the WAL in this directory, and link pg_wal to it
    #[arg(long, value_name = "WALDIR", value_hint = ValueHint::DirPath)]
    waldir: Option<PathBuf>,

    /// Write this many files at once [default: one for each core, from 8 to 16]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,

    /// Say what would be done, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,

    /// Begin even if the files seem not to fit, for a file system that compresses them
    #[arg(long)]
    no_space_check: bool,

    #[command(flatten)]
    recovery: recovery::Args,

    #[command(flatten)]
    output: JsonArgs,

    #[command(flatten)]
    progress: ProgressArgs,

    #[command(flatten)]
    repository: RepositoryArgs,

    #[command(flatten)]
    disk: disk::Args,
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    let is_json = args.output.enable();
    let console = args.progress.console();
    let show = move |event: Event<'_>| console.show(event);
    let restore = assemble(&args, cancel)?.observer(show).cancel_token(cancel);
    if args.dry_run {
        return show_preview(&restore.dry_run()?, is_json);
    }
    let restored = restore.run()?;
    crate::configuration::warn_if_absent(&args.pgdata);
    show_result(&args, &restored, is_json);
    Ok(())
}

fn assemble(args: &Args, cancel: &CancelToken) -> Result<RepositoryRestore> {
    if args.waldir.as_ref().is_some_and(|path| path.is_relative()) {
        return Err(Error::other("--waldir must be an absolute path"));
    }
    let mappings = args.tablespace_mapping.iter().map(TablespaceMapping::parse);
    let mappings = mappings.collect::<Result<Vec<_>, _>>()?;
    let repository = args.repository.open_with_keys(cancel)?;
    let has_keys = repository.settings().is_encrypted();
    let (flags, place, directory) =
        (args.recovery.clone(), args.repository.clone(), args.pgdata.clone());
    let review = move |plan: &RecoveryPlan| {
        if plan.uses_archive() {
            place.vet_for_server(&directory, has_keys)?;
        }
        flags.explain(plan).iter().for_each(say);
        Ok(())
    };
    let restore = RepositoryRestore::new(&repository, &args.pgdata)
        .recovery(args.recovery.recovery(args.backup.clone(), &args.repository, has_keys)?)
        .on_plan(review)
        .delta(args.delta)
        .skip_space_check(args.no_space_check)
        .disk(args.disk.options());
    let restore = mappings.into_iter().fold(restore, RepositoryRestore::map_tablespace);
    let restore = args.waldir.iter().fold(restore, RepositoryRestore::wal_directory);
    Ok(args.jobs.into_iter().fold(restore, RepositoryRestore::jobs))
}

/// The backup that is restored, the ids of its chain, and how it recovers.
fn describe(args: &Args, plan: &RecoveryPlan) -> Value {
    let ids: Vec<_> = plan.chain().iter().map(|record| record.id.as_str()).collect();
    let (backup, recovery) = (super::list::describe(plan.backup()), args.recovery.describe(plan));
    json!({ "backup": backup, "chain": ids, "recovery": recovery })
}

fn show_result(args: &Args, restored: &Restored, is_json: bool) {
    let report = restored.report();
    json::report(report, describe(args, restored.recovery()));
    let Some(newest) = restored.chain().last().filter(|_| !is_json) else { return };
    let mut fetched = String::new();
    if args.delta {
        fetched = format!(", of which {} differed", HumanBytes(report.fetched_bytes()));
    }
    let size = HumanBytes(report.bytes() + report.wal_bytes());
    say(format_args!("restored backup {} into {:?}: {size}{fetched}", newest.id, args.pgdata));
}

fn show_preview(preview: &RestorePreview, is_json: bool) -> Result<()> {
    let plan = preview.plan();
    let mut lines = String::new();
    for (record, &bytes) in preview.chain().iter().zip(plan.fetched_bytes()) {
        let (id, kind) = (record.id.as_str(), record.kind());
        json::print(|| json!({ "event": "read", "id": id, "stored_bytes": bytes }));
        lines += &format!("read at most {} of {kind} backup {id}\n", HumanBytes(bytes));
    }
    let (files, size) = (plan.files().len(), plan.size());
    if preview.changes().is_none() {
        json::print(
            || json!({ "event": "report", "dry_run": true, "files": files, "bytes": size }),
        );
        lines += &format!("would write {} in {files} files\n", HumanBytes(size));
    }
    if !is_json {
        let printed = std::io::stdout().write_all(lines.as_bytes());
        printed.map_err(|cause| Error::io("write to standard output", cause))?;
    }
    preview.changes().map_or(Ok(()), |changes| dry_run::show(changes, is_json))
}
