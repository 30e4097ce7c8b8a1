//! `pgbase repo expire` and `pgbase repo release`.

use std::time::Duration;

use indicatif::HumanBytes;
use pgbase::repo::{BackupId, Expire, ExpiryPlan, Retention, parse_duration};
use pgbase::{CancelToken, Result};
use serde_json::json;

use super::JsonArgs;
use crate::console::{json, say};
use crate::storage::RepositoryArgs;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("policy").required(true))]
pub struct Args {
    /// Keep this many full backups, and all that follows them
    #[arg(long, value_name = "N", group = "policy")]
    keep_full: Option<u32>,

    /// Keep what it takes to recover to any time within this long, such as 14d
    #[arg(long, value_name = "DURATION", group = "policy", value_parser = parse_duration)]
    keep_window: Option<Duration>,

    /// Only say what would be removed
    #[arg(long)]
    dry_run: bool,

    #[command(flatten)]
    output: JsonArgs,

    #[command(flatten)]
    repository: RepositoryArgs,
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    let is_json = args.output.enable();
    let retention = match args.keep_window {
        Some(window) => Retention::Window(window),
        None => Retention::FullBackups(args.keep_full.unwrap_or(0)),
    };
    let expire = Expire::new(&args.repository.open(cancel)?, retention).cancel_token(cancel);
    let plan = if args.dry_run { expire.dry_run()? } else { expire.run()? };
    let ids = |ids: &[BackupId]| ids.iter().map(BackupId::to_string).collect::<Vec<_>>();
    json::print(|| {
        json!({
            "event": "report",
            "dry_run": args.dry_run,
            "removed": ids(plan.backups()),
            "leftovers": ids(plan.leftovers()),
            "wal_files": plan.wal().len(),
            "bytes": plan.bytes(),
            "kept": ids(plan.kept()),
            "leased": ids(plan.leased()),
        })
    });
    if !is_json {
        describe(&plan, if args.dry_run { "would remove" } else { "removed" });
    }
    Ok(())
}

fn describe(plan: &ExpiryPlan, removed: &str) {
    plan.backups().iter().for_each(|id| say(format_args!("{removed} backup {id}")));
    plan.leftovers().iter().for_each(|id| say(format_args!("{removed} the leftovers of {id}")));
    plan.leased()
        .iter()
        .for_each(|id| say(format_args!("backup {id} stays, as another run needs it")));
    say(format_args!(
        "{removed} {} of {} backups and {} WAL files, {} in all",
        plan.backups().len(),
        plan.backups().len() + plan.kept().len(),
        plan.wal().len(),
        HumanBytes(plan.bytes()),
    ));
}

#[derive(clap::Args)]
pub struct ReleaseArgs {
    /// The lease that the restored server's recovery_end_command names
    lease: String,

    #[command(flatten)]
    output: JsonArgs,

    #[command(flatten)]
    repository: RepositoryArgs,
}

pub fn release(args: ReleaseArgs, cancel: &CancelToken) -> Result<()> {
    args.output.enable();
    args.repository.open(cancel)?.release_recovery(&args.lease, cancel)?;
    json::print(|| json!({ "event": "report", "released": args.lease }));
    Ok(())
}
