//! `pgbase completions` and `pgbase man`, both made from the definitions of the flags.

use std::io::Write;
use std::path::PathBuf;

use clap::Command;
use clap_complete::Shell;
use pgbase::{Error, Result};

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell to write for
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// Print this command's page in place of the main one
    command: Option<String>,

    /// Write all pages into this directory, which is created if need be
    #[arg(short = 'C', long, value_name = "DIR", conflicts_with = "command")]
    directory: Option<PathBuf>,
}

pub fn completions(args: CompletionsArgs, mut root: Command) -> Result<()> {
    // The generator would panic at a failed write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut root, "pgbase", &mut script);
    print(|stdout| stdout.write_all(&script))
}

pub fn man(args: ManArgs, root: Command) -> Result<()> {
    if let Some(directory) = args.directory {
        return std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(root, &directory))
            .map_err(|cause| Error::file("write manual pages in", directory, cause));
    }
    let mut root = root.disable_help_subcommand(true);
    root.build();
    let command = match &args.command {
        Some(name) => root
            .find_subcommand(name)
            .ok_or_else(|| Error::other(format!("there is no command {name:?}")))?,
        None => &root,
    };
    print(|stdout| clap_mangen::Man::new(command.clone()).render(stdout))
}

fn print(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    write(&mut stdout)
        .and_then(|()| stdout.flush())
        .map_err(|cause| Error::io("write to standard output", cause))
}
