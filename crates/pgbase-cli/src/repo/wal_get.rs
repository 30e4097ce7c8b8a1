//! `pgbase repo wal-get`.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;

use clap::ValueHint;
use pgbase::repo::{Fetched, OccupiedTablespace, RestoreCommand};
use pgbase::{CancelToken, Error, Result};
use serde_json::json;

use super::JsonArgs;
use crate::console::{json, warn};
use crate::storage::RepositoryArgs;

/// The exit status for all but an absent file. A server takes any status up to 125 for the end of
/// the WAL, and promotes. Shells use those up to 192 for failures of their own and for signals.
pub const FAILURE: u8 = 200;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Guard {
    Fail,
    /// Only for a recovery with a target, since any other would promote
    End,
}

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 only if the file is surely absent, and with 200 at any failure."
)]
pub struct Args {
    /// The file's name, which is the server's %f
    name: String,

    /// Where to write it, which is the server's %p
    #[arg(value_hint = ValueHint::FilePath)]
    path: PathBuf,

    /// Fetch up to this many MiB of segments at once for a server, or with 0 only one [default: 256]
    #[arg(long, value_name = "MIB")]
    fetch_ahead: Option<u32>,

    /// At a CREATE TABLESPACE whose directory another cluster uses, fail, or end the WAL there
    #[arg(long, value_name = "HOW")]
    occupied_tablespace: Option<Guard>,

    #[command(flatten)]
    output: JsonArgs,

    #[command(flatten)]
    repository: RepositoryArgs,
}

/// The one outcome that exits with 1.
#[derive(Debug)]
pub struct Absent(String);

impl fmt::Display for Absent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the archive has no {} to restore", self.0)
    }
}

impl std::error::Error for Absent {}

/// Whether a command line asks for this command, even if it cannot be parsed.
pub fn is_meant(arguments: impl Iterator<Item = OsString>) -> bool {
    let words: Vec<_> = arguments.skip(1).collect();
    let is_command = |word: &&OsString| {
        word.to_str().is_some_and(|word| {
            <crate::Command as clap::Subcommand>::has_subcommand(word) && word != "repo"
                || <super::Command as clap::Subcommand>::has_subcommand(word)
        })
    };
    words.iter().find(is_command).is_some_and(|word| word == "wal-get")
}

pub fn run(args: Args, cancel: &CancelToken) -> Result<()> {
    args.output.enable();
    let repository = args.repository.lazily(|| args.repository.open_with_keys(cancel))?;
    let mut command = RestoreCommand::new(repository);
    if let Some(mebibytes) = args.fetch_ahead {
        command = command.fetch_ahead(u64::from(mebibytes) << 20);
    }
    let fetched = command.run(&args.name, &args.path, cancel)?;
    if let Some(guard) = args.occupied_tablespace.filter(|_| fetched != Fetched::Absent)
        && let Some(occupied) = OccupiedTablespace::find(&args.name, &args.path)?
    {
        match guard {
            Guard::Fail => return Err(Error::other(occupied)),
            Guard::End => occupied.cut_off(&args.path)?,
        }
        warn(&format!("recovery can go no further: {occupied}"));
    }
    let outcome = match fetched {
        Fetched::Whole => "whole",
        Fetched::Partial => "partial",
        Fetched::Absent => "absent",
    };
    json::print(|| json!({ "event": "report", "fetched": outcome }));
    if fetched == Fetched::Absent {
        return Err(Error::other(Absent(args.name)));
    }
    Ok(())
}
