//! `pgbase repo cat`.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::PathBuf;

use pgbase::repo::BackupId;
use pgbase::{CancelToken, Context, Error, Result};
use serde_json::json;

use super::list::describe;
use crate::console::{Console, json};
use crate::storage::RepositoryArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The file, by its path in the data directory
    path: PathBuf,

    /// Take it from this backup [default: the newest]
    #[arg(long, value_name = "ID")]
    backup: Option<BackupId>,

    /// Print progress and the result as JSON on standard error, one object to a line
    #[arg(long)]
    json: bool,

    /// Show progress
    #[arg(short = 'P', long)]
    progress: bool,

    #[command(flatten)]
    repository: RepositoryArgs,
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    if args.json {
        json::enable(json::Stream::Stderr);
    }
    let console = Console::new(false, args.progress);
    let context =
        Context::new().with_cancel_token(cancel).with_observer(move |it| console.show(it));
    let repository = args.repository.open_with_keys(cancel)?;
    // `Stdout` would hold back the bytes after the last newline, and lose the error of writing them.
    let output = std::io::stdout().as_fd().try_clone_to_owned().map(File::from);
    let output = output.map_err(|cause| Error::io("open standard output", cause))?;
    let outcome = repository.read_file(args.backup.as_ref(), &args.path, output, &context);
    // The console prints its last progress as it goes, and the report must come after that.
    drop(context);
    match outcome {
        Ok(record) => json::print(|| json!({ "event": "report", "backup": describe(&record) })),
        // A reader such as `head` has all that it wants.
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => {}
        Err(error) => return Err(error),
    }
    Ok(())
}
