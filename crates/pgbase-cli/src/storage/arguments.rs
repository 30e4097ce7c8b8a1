//! Keeps a URL, mistyped or out of place, from being taken for a local path.

use std::path::PathBuf;

use clap::{ArgMatches, Command};
use pgbase::{Error, Result, names};

/// The arguments that may name a backup in a bucket.
const TAKE_URLS: [&str; 5] = ["pgdata", "output", "incremental", "backup", "backups"];
/// The argument whose paths are those of files within a backup.
const NAMES_NO_PLACE: &str = "ignore";

/// Looks at every path that was given to a subcommand of `root`. The message repeats only the
/// start of one, since the rest may hold a password.
pub fn refuse_stray_urls(root: &Command, matches: &ArgMatches) -> Result<()> {
    let Some((name, matches)) = matches.subcommand() else { return Ok(()) };
    for argument in root.find_subcommand(name).into_iter().flat_map(Command::get_arguments) {
        let id = argument.get_id().as_str();
        let Ok(Some(paths)) = matches.try_get_many::<PathBuf>(id) else { continue };
        for path in paths.filter(|_| id != NAMES_NO_PLACE) {
            let Some(start) = names::url_start(path) else { continue };
            let fault = match (TAKE_URLS.contains(&id), super::url(path)) {
                (true, Some(_)) => continue,
                (true, None) => "is not a URL of the form s3://, gs:// or az://BUCKET/PREFIX",
                (false, _) => "looks like a URL, but must be a local path",
            };
            let what = argument.get_long().map_or("an argument".into(), |it| format!("--{it}"));
            return Err(Error::other(format!(
                "{what} begins with {start:?} and {fault}; to mean a local path of that name, \
                 put \"./\" in front"
            )));
        }
    }
    Ok(())
}
