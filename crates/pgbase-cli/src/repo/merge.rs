//! `pgbase repo merge`.

use std::num::NonZeroUsize;

use pgbase::repo::{BackupId, MergeReport, RepositoryMerge};
use pgbase::{CancelToken, Result};
use serde_json::json;

use super::list::describe;
use super::{JsonArgs, ProgressArgs};
use crate::console::{json, say};
use crate::storage::RepositoryArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Merge this backup with its parents [default: the newest]
    #[arg(long, value_name = "ID")]
    backup: Option<BackupId>,

    /// Read and compress with this many threads [default: by the number of cores]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,

    #[command(flatten)]
    output: JsonArgs,

    #[command(flatten)]
    progress: ProgressArgs,

    #[command(flatten)]
    repository: RepositoryArgs,
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    let is_json = args.output.enable();
    let console = args.progress.console();
    let merge = RepositoryMerge::new(&args.repository.open_with_keys(cancel)?);
    let merge = args.backup.into_iter().fold(merge, RepositoryMerge::backup);
    let merge = args.jobs.into_iter().fold(merge, RepositoryMerge::jobs);
    let MergeReport { record, merged, .. } =
        merge.cancel_token(cancel).observer(move |event| console.show(event)).run()?;
    json::print(|| {
        let merged: Vec<_> = merged.iter().map(BackupId::as_str).collect();
        json!({ "event": "report", "backup": describe(&record), "merged": merged })
    });
    match merged.last() {
        _ if is_json => {}
        Some(last) => {
            say(format_args!("merged the chain of {last} into the full backup {}", record.id))
        }
        None => {
            say(format_args!("backup {} is full already, so there is nothing to merge", record.id))
        }
    }
    Ok(())
}
