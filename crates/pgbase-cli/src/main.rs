//! The `pgbase` command: flags and glue over the public API.

mod backup;
mod combine;
mod configuration;
mod connection;
mod console;
mod disk;
mod extract;
mod identity;
mod interrupt;
mod manual;
mod receivewal;
mod repo;
mod storage;
mod values;
mod verify;

use std::process::ExitCode;

use clap::{ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};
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
    /// Make a full backup out of a chain of incremental ones
    Combine(combine::Args),
    /// Check a backup against its manifest, and the WAL that it needs
    Verify(verify::Args),
    /// Stream WAL into a directory or a repository, for point-in-time recovery
    Receivewal(Box<receivewal::Args>),
    /// Keep backups and WAL in a repository, and restore from it
    #[command(subcommand)]
    Repo(Box<repo::Command>),
    /// Unpack a tar archive, compressed or not
    Extract(extract::Args),
    /// Print a completion script for a shell
    Completions(manual::CompletionsArgs),
    /// Print or install the manual pages
    Man(manual::ManArgs),
}

fn run(command: Command) -> Result<()> {
    let cancel = interrupt::cancel_on_signal()?;
    match command {
        Command::Backup(args) => backup::run(*args, &cancel),
        Command::Combine(args) => combine::run(args, &cancel),
        Command::Verify(args) => verify::run(args, &cancel),
        Command::Receivewal(args) => receivewal::run(*args, &cancel),
        Command::Repo(command) => repo::run(*command, &cancel),
        Command::Extract(args) => extract::run(args, &cancel),
        Command::Completions(args) => manual::completions(args, Cli::command()),
        Command::Man(args) => manual::man(args, Cli::command()),
    }
}

fn main() -> ExitCode {
    if !repo::wal_get::is_meant(identity::arguments()) {
        return parse_and_run(ExitCode::FAILURE);
    }
    let failure = ExitCode::from(repo::wal_get::FAILURE);
    std::panic::catch_unwind(|| parse_and_run(failure)).unwrap_or(failure)
}

fn parse_and_run(failure: ExitCode) -> ExitCode {
    let mut grammar = identity::adapt(Cli::command());
    let matches = grammar.try_get_matches_from_mut(identity::arguments());
    let (cli, matches) = match matches.and_then(|it| Ok((Cli::from_arg_matches(&it)?, it))) {
        Ok(parsed) => parsed,
        Err(help) if help.kind() == clap::error::ErrorKind::DisplayHelp => {
            console::help::print(&help.render());
            return ExitCode::SUCCESS;
        }
        Err(mut error) => {
            console::escape::arguments_in(&mut error);
            let _ = error.print();
            // The stock tools exit with 1 for bad usage, where clap would give 2.
            return if error.use_stderr() { failure } else { ExitCode::SUCCESS };
        }
    };
    let outcome = storage::refuse_stray_urls(&grammar, &matches).and_then(|()| run(cli.command));
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if let Some(absent) = error.downcast_ref::<repo::wal_get::Absent>() {
        console::say(absent);
        return ExitCode::FAILURE;
    }
    console::fail(&error);
    if matches!(error, Error::Cancelled) {
        interrupt::die_of_signal();
    }
    failure
}
