//! `pgbase repo`.

mod init;
mod list;

use pgbase::{CancelToken, Result};

use crate::console::json;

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
