//! Events as JSON, one object to a line. Nothing is printed until [`enable`] is called.

use std::ffi::OsStr;
use std::io::Write;
use std::sync::OnceLock;

use pgbase::{BackupFormat, BackupReport, Error, Event, Problem, Tablespace, VerifyReport};
use serde_json::{Value, json};

use super::gauge::{Reading, above_the_bar};
use super::{escape, secrets};
use crate::verify::FailedVerification;

#[derive(PartialEq)]
pub enum Stream {
    Stdout,
    /// All text is then left out, so that every line can be parsed.
    Stderr,
}

static STREAM: OnceLock<Stream> = OnceLock::new();

pub fn enable(stream: Stream) {
    STREAM.get_or_init(|| stream);
}

pub(super) fn has_standard_error() -> bool {
    STREAM.get() == Some(&Stream::Stderr)
}

/// Prints one object, which has its name under `event`, if JSON is enabled.
pub fn print(object: impl FnOnce() -> Value) {
    let Some(stream) = STREAM.get() else { return };
    let line = escape::json(&object()) + "\n";
    // A reader that has gone is no reason to fail a backup.
    above_the_bar(|| {
        let _ = match stream {
            Stream::Stdout => std::io::stdout().write_all(line.as_bytes()),
            Stream::Stderr => std::io::stderr().write_all(line.as_bytes()),
        };
    });
}

pub(super) fn message(event: &str, text: &str) {
    print(|| json!({ "event": event, "message": secrets::hide(text) }));
}

pub(super) fn error(error: &Error, text: &str) {
    print(|| {
        let kind = error.kind().to_string();
        let mut object = json!({ "event": "error", "kind": kind, "message": secrets::hide(text) });
        if let Some(FailedVerification(failure)) = error.downcast_ref() {
            object["problem_count"] = failure.count().into();
            object["problems"] = failure.problems().iter().map(problem).collect();
        }
        object
    });
}

fn problem(problem: &Problem) -> Value {
    let mut object = json!({ "message": secrets::hide(&problem.to_string()), "path": null });
    if let Some(path) = problem.path() {
        set_path(&mut object, "path", path.as_os_str());
    }
    object
}

pub(super) fn event(event: Event<'_>) {
    match event {
        Event::Notice { message: text, .. } => message("notice", text),
        Event::Phase(phase) => print(|| json!({ "event": "phase", "phase": phase.to_string() })),
        Event::Started(info) => print(|| {
            json!({
                "event": "started",
                "start_lsn": info.start_lsn().to_string(),
                "start_timeline": info.start_timeline(),
                "estimated_bytes": info.estimated_bytes(),
            })
        }),
        _ => {}
    }
}

pub(super) fn progress(reading: &Reading) {
    print(|| {
        json!({
            "event": "progress",
            "bytes": reading.progress.bytes(),
            "estimated_bytes": reading.progress.estimated_bytes(),
            "files": reading.progress.files(),
            "bytes_per_second": reading.bytes_per_second as u64,
            "seconds_left": reading.seconds_left,
        })
    });
}

/// A path that is not UTF-8 is also given exactly, in hexadecimal, under `encoded_` and its key.
pub(super) fn set_path(object: &mut Value, key: &str, path: &OsStr) {
    object[key] = path.to_string_lossy().into();
    if path.to_str().is_none() {
        let digits = path.as_encoded_bytes().iter().map(|byte| format!("{byte:02x}"));
        object[format!("encoded_{key}")] = digits.collect::<String>().into();
    }
}

fn tablespace(space: &Tablespace) -> Value {
    let mut object = json!({ "oid": space.oid() });
    set_path(&mut object, "location", space.location().as_os_str());
    object
}

pub fn verify_report(report: &VerifyReport) {
    print(|| {
        json!({
            "event": "report",
            "format": if report.format() == BackupFormat::Plain { "plain" } else { "tar" },
            "files": report.files(),
            "bytes": report.bytes(),
            "checksummed_files": report.checksummed_files(),
            "checksummed_bytes": report.checksummed_bytes(),
            "wal_checked": report.wal_checked(),
        })
    });
}

/// The members of the object `details` are added to it.
pub fn report(report: &BackupReport, mut details: Value) {
    let info = report.info();
    let tablespaces = info.tablespaces().iter().map(tablespace);
    print(|| {
        let mut object = json!({
            "event": "report",
            // As text, since many readers would round a 64-bit number.
            "system_identifier": info.system_identifier().map(|it| it.to_string()),
            "major_version": info.major_version(),
            "start_lsn": report.start_lsn().to_string(),
            "start_timeline": report.start_timeline(),
            "end_lsn": report.end_lsn().to_string(),
            "end_timeline": report.end_timeline(),
            "tablespaces": tablespaces.collect::<Vec<_>>(),
            "bytes": report.bytes(),
            "fetched_bytes": report.fetched_bytes(),
            "reused_bytes": report.reused_bytes(),
            "wal_bytes": report.wal_bytes(),
            "files": report.files(),
            "files_checked": report.files_checked().to_string(),
            "wal_checked": report.wal_checked(),
            "durable": report.is_durable(),
            "checkpoint_seconds": report.checkpoint_time().as_secs_f64(),
            "transfer_seconds": report.transfer_time().as_secs_f64(),
            "backup_mode_seconds": report.backup_mode_time().map(|time| time.as_secs_f64()),
            "sync_seconds": report.sync_time().as_secs_f64(),
            "bytes_per_second": report.bytes_per_second() as u64,
        });
        if let Some((object, details)) = object.as_object_mut().zip(details.as_object_mut()) {
            object.append(details);
        }
        object
    });
}
