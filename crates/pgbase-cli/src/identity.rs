//! The names that the binary answers to: its own, and those of the tools that it stands in for.

use std::ffi::OsString;
use std::path::Path;
use std::sync::LazyLock;

use clap::Command;

/// Each subcommand that replaces a stock tool, with that tool's name.
const STOCK_TOOLS: [(&str, &str); 4] = [
    ("backup", "pg_basebackup"),
    ("combine", "pg_combinebackup"),
    ("receivewal", "pg_receivewal"),
    ("verify", "pg_verifybackup"),
];

/// Scripts take the third word of `--version` for the release whose flags they may use. Ours
/// follows it, as a distribution's does.
const STOCK_VERSION: &str = concat!("(PostgreSQL) 18.0 (pgbase ", env!("CARGO_PKG_VERSION"), ")");

static LINKED_AS: LazyLock<Option<(&str, &str)>> = LazyLock::new(|| {
    let path = std::env::args_os().next()?;
    let name = Path::new(&path).file_name()?;
    STOCK_TOOLS.into_iter().find(|(_, tool)| name == *tool)
});

/// The stock tool under whose name the binary was started.
pub fn stock_tool() -> Option<&'static str> {
    LINKED_AS.map(|(_, tool)| tool)
}

/// What the program calls itself.
pub fn program() -> &'static str {
    stock_tool().unwrap_or("pgbase")
}

/// The command line, with the subcommand put in that a stock tool's name implies.
pub fn arguments() -> impl Iterator<Item = OsString> {
    let subcommand = LINKED_AS.map(|(subcommand, _)| subcommand);
    let head = ["pgbase"].into_iter().chain(subcommand).map(OsString::from);
    head.chain(std::env::args_os().skip(1))
}

/// Gives each subcommand its stock tool's version line and, under that tool's name, its usage.
pub fn adapt(root: Command) -> Command {
    root.mut_subcommands(|command| {
        let stock = STOCK_TOOLS.into_iter().find(|(name, _)| *name == command.get_name());
        let Some((_, tool)) = stock else { return command };
        let command = command.display_name(tool).version(STOCK_VERSION);
        if stock_tool() != Some(tool) {
            return command;
        }
        let usage = command.clone().name(tool).disable_help_flag(true).render_usage().to_string();
        command.override_usage(usage.trim_start_matches("Usage: ").to_owned())
    })
}
