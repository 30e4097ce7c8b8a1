//! The `pgbase` command: flags and glue over the public API.

#![forbid(unsafe_code)]

mod backup;
mod connection;
mod console;
mod disk;
mod extract;
mod interrupt;

use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};
use pgbase::{Error, Result};

/// Fast, checked physical backups of PostgreSQL.
#[derive(Parser)]
#[command(name = "pgbase", version, propagate_version = true)]
// As with the stock tools: -h is the host, a later flag wins, and long flags can be shortened.
#[command(disable_help_flag = true, args_override_self = true, infer_long_args = true)]
struct Cli {
    /// Show this help
    #[arg(short = '?', long, global = true, action = ArgAction::Help)]
    help: Option<bool>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Take a base backup of a running server
    Backup(Box<backup::Args>),
    /// Unpack a tar archive, compressed or not
    Extract(extract::Args),
}

fn run(command: Command) -> Result<()> {
    let cancel = interrupt::cancel_on_signal()?;
    match command {
        Command::Backup(args) => backup::run(*args, &cancel),
        Command::Extract(args) => extract::run(args, &cancel),
    }
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            // The stock tools exit with 1 for bad usage, where clap would give 2.
            return ExitCode::from(u8::from(error.use_stderr()));
        }
    };
    match run(cli.command) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Error::Cancelled) => console::say("error: cancelled by a signal"),
        Err(error) => console::say(format_args!("error: {error}")),
    }
    ExitCode::FAILURE
}
