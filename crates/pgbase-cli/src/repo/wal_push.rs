//! `pgbase repo wal-push`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::ValueHint;
use pgbase::repo::{ArchiveCommand, Pushed};
use pgbase::{CancelToken, Result};
use serde_json::json;

use super::JsonArgs;
use crate::console::json;
use crate::storage::RepositoryArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The file to archive, which is the server's %p
    #[arg(value_hint = ValueHint::FilePath)]
    path: PathBuf,

    /// Push this many ready segments at once when the server is behind [default: 16]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,

    #[command(flatten)]
    output: JsonArgs,

    #[command(flatten)]
    repository: RepositoryArgs,
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    args.output.enable();
    let mut command = ArchiveCommand::new(args.repository.lazily(|| args.repository.open(cancel))?);
    if let Some(jobs) = args.jobs {
        command = command.jobs(jobs);
    }
    let pushed = command.run(&args.path, cancel)?;
    json::print(|| json!({ "event": "report", "already_there": pushed == Pushed::AlreadyThere }));
    Ok(())
}
