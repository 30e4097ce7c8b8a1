//! `pgbase repo`.

mod init;
mod list;

use std::io::IsTerminal;

use pgbase::{CancelToken, Result};

use crate::console::{Console, json};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a repository
    Init(init::Args),
    /// Show the backups
    List(list::Args),
}

pub fn run(command: Command, cancel: &CancelToken) -> Result<()> {
    match command {
        Command::Init(args) => init::run(args, cancel),
        Command::List(args) => list::run(args, cancel),
    }
}

/// The flag that every command here has.
#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Options")]
pub struct JsonArgs {
    /// Print progress and the result as JSON, one object to a line
    #[arg(long)]
    json: bool,
}

impl JsonArgs {
    /// Turns JSON on if it was asked for, and says whether it was.
    pub fn enable(&self) -> bool {
        if self.json {
            json::enable(json::Stream::Stdout);
        }
        self.json
    }
}

/// The flags of a command that takes a while.
#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Options")]
pub struct ProgressArgs {
    /// Show progress also where standard error is no terminal, as plain lines
    #[arg(short = 'P', long)]
    progress: bool,

    /// Say what is being done
    #[arg(short, long)]
    verbose: bool,
}

impl ProgressArgs {
    /// Make it after JSON is enabled.
    pub fn console(&self) -> Console {
        Console::new(self.verbose, self.progress || std::io::stderr().is_terminal())
    }
}
