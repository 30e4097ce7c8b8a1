//! What the user sees on standard error.

use std::fmt::Display;
use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use pgbase::{Event, Phase, Progress, Report};

const PROGRESS_EVERY: Duration = Duration::from_secs(1);
const MIB: f64 = (1 << 20) as f64;

/// Prints a message. Control characters, which a server or a file name may supply, are escaped.
pub fn say(message: impl Display) {
    let mut line = String::from("pgbase: ");
    for character in message.to_string().chars() {
        match character {
            '\n' => line.push_str("\npgbase: "),
            control if control.is_control() => line.extend(control.escape_default()),
            printable => line.push(printable),
        }
    }
    line.push('\n');
    // A closed standard error is no reason to fail a backup.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

pub struct Console {
    verbose: bool,
    /// When progress was last shown, if it is shown at all.
    progress: Option<Mutex<Instant>>,
}

impl Console {
    pub fn new(verbose: bool, progress: bool) -> Self {
        Self { verbose, progress: progress.then(|| Mutex::new(Instant::now())) }
    }

    pub fn show(&self, event: Event<'_>) {
        match event {
            Event::Notice(text) => say(text),
            Event::Warning(text) => say(format_args!("warning: {text}")),
            Event::Progress(progress) => self.show_progress(progress),
            _ if !self.verbose => {}
            Event::Phase(Phase::Checkpoint) => {
                say("initiating base backup, waiting for checkpoint to complete")
            }
            Event::Started(info) => {
                say(format_args!(
                    "write-ahead log start point: {} on timeline {}",
                    info.start(),
                    info.timeline()
                ));
            }
            Event::Received(end) => say(format_args!("write-ahead log end point: {}", end.end())),
            Event::Phase(Phase::Commit) => say("committing the backup"),
            _ => {}
        }
    }

    fn show_progress(&self, progress: Progress) {
        let Some(last) = &self.progress else { return };
        let mut last = last.lock().unwrap_or_else(PoisonError::into_inner);
        let (done, total) = (progress.bytes(), progress.estimated_bytes().unwrap_or(0));
        if last.elapsed() >= PROGRESS_EVERY || done == total {
            *last = Instant::now();
            let percent = (u128::from(done) * 100).checked_div(total.into()).unwrap_or(0);
            say(format_args!("{}/{} kB ({percent}%)", done / 1024, total / 1024));
        }
    }

    pub fn show_report(&self, report: &Report) {
        if !self.verbose {
            return;
        }
        for choice in report.engines() {
            say(format_args!("write engine: {choice}"));
        }
        let wal = if report.wal_checked() { "record CRCs" } else { "unchecked" };
        let durable = if report.is_durable() { "synced" } else { "not synced" };
        say(format_args!("files: {}; WAL: {wal}; output: {durable}", report.checked()));
        say(format_args!(
            "checkpoint {:.2} s, transfer {:.2} s, sync {:.2} s",
            report.checkpoint_time().as_secs_f64(),
            report.transfer_time().as_secs_f64(),
            report.sync_time().as_secs_f64(),
        ));
        let files = report.files().map(|files| format!(" in {files} files")).unwrap_or_default();
        say(format_args!(
            "base backup completed: {:.1} MiB{files} and {:.1} MiB of streamed WAL, average rate {:.1} MiB/s",
            report.bytes() as f64 / MIB,
            report.wal_bytes() as f64 / MIB,
            report.bytes_per_second() / MIB,
        ));
    }
}
