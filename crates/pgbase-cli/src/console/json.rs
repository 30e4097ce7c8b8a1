//! Events as JSON, one object to a line. Nothing is printed until [`enable`] is called.

use std::io::Write;
use std::sync::OnceLock;

use pgbase::{BackupReport, Event, Tablespace};
use serde_json::{Value, json};

use super::gauge::{Reading, above_the_bar};
use super::{escape, secrets};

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

fn print(object: impl FnOnce() -> Value) {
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

fn tablespace(space: &Tablespace) -> Value {
    let location = space.location().as_os_str();
    let mut object = json!({ "oid": space.oid(), "location": location.to_string_lossy() });
    if location.to_str().is_none() {
        let digits = location.as_encoded_bytes().iter().map(|byte| format!("{byte:02x}"));
        object["encoded_location"] = digits.collect::<String>().into();
    }
    object
}

pub(super) fn report(report: &BackupReport) {
    let info = report.info();
    let tablespaces = info.tablespaces().iter().map(tablespace);
    print(|| {
        json!({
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
        })
    });
}
