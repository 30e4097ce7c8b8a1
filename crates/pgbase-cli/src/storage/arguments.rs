//! Keeps a URL, mistyped or out of place, from being taken for a local path.

use std::path::{Path, PathBuf};

use clap::{ArgMatches, Command};
use pgbase::{Error, Result, names};

/// The arguments that may name a backup or a repository in a bucket.
const TAKE_URLS: [&str; 6] = ["pgdata", "output", "incremental", "backup", "backups", "repo"];
/// The argument whose paths are those of files within a backup.
const NAMES_NO_PLACE: &str = "ignore";

/// Looks at every path that was given to a subcommand of `root`, at any depth.
pub fn refuse_stray_urls(root: &Command, matches: &ArgMatches) -> Result<()> {
    let Some((name, matches)) = matches.subcommand() else { return Ok(()) };
    let Some(command) = root.find_subcommand(name) else { return Ok(()) };
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        let Ok(Some(paths)) = matches.try_get_many::<PathBuf>(id) else { continue };
        let what = argument.get_long().map_or("an argument".into(), |it| format!("--{it}"));
        for path in paths.filter(|_| id != NAMES_NO_PLACE) {
            refuse_stray_url(&what, path, TAKE_URLS.contains(&id))?;
        }
    }
    refuse_stray_urls(command, matches)
}

/// The message repeats only the start of `path`, since the rest may hold a password.
pub fn refuse_stray_url(what: &str, path: &Path, takes_url: bool) -> Result<()> {
    let Some(start) = names::url_start(path) else { return Ok(()) };
    let fault = match (takes_url, super::url(path)) {
        (true, Some(_)) => return Ok(()),
        (true, None) => "is not a URL of the form s3://, gs:// or az://BUCKET/PREFIX",
        (false, _) => "looks like a URL, but must be a local path",
    };
    Err(Error::other(format!(
        "{what} begins with {start:?} and {fault}; to mean a local path of that name, \
         put \"./\" in front"
    )))
}
