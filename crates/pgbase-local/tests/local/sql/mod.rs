//! Backups over SQL connections.

mod connections;
mod delta;
mod files;

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use pgbase_client::{Checkpoint, Config};
use pgbase_core::{Backup, BackupReport, Event, Result};
use pgbase_local::SqlSource;
use pgbase_testkit::Cluster;

use crate::config;

/// The session that holds the backup is connection 0, and the one for WAL follows the jobs'.
const JOBS: usize = 2;

pub fn source_at(config: Config) -> SqlSource {
    SqlSource::new(config).checkpoint(Checkpoint::Fast).jobs(NonZeroUsize::new(JOBS).unwrap())
}

pub fn source(server: &Cluster) -> SqlSource {
    source_at(config(server))
}

fn through(server: &Cluster, port: u16) -> SqlSource {
    source_at(config(server).set("port", port.to_string()).unwrap())
}

/// Runs `backup`, and `once_listed` before its files are read. Returns the warnings too, sorted.
fn watch(
    backup: Backup,
    once_listed: impl Fn() + Send + Sync + 'static,
) -> (Result<BackupReport>, Vec<String>) {
    let warnings = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&warnings);
    let backup = backup.observer(move |event| match event {
        Event::Warning { message, .. } => seen.lock().unwrap().push(message.to_owned()),
        Event::Started(_) => once_listed(),
        _ => {}
    });
    let outcome = backup.run();
    let mut warnings = std::mem::take(&mut *warnings.lock().unwrap());
    warnings.sort();
    (outcome, warnings)
}
