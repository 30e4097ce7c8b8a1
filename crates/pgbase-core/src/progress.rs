//! Adds up the work of an operation's threads, and tells the observer at a steady pace.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::{Context, Event, Progress};

const PERIOD: Duration = Duration::from_millis(100);

/// Counts bytes and files from any thread, and emits [`Event::Progress`] at most ten times a second.
///
/// The figures never go back, and no thread waits for another that is in the observer.
#[derive(Debug)]
pub struct ProgressMeter {
    context: Context,
    estimate: Option<u64>,
    bytes: AtomicU64,
    least_bytes: AtomicU64,
    files: AtomicU64,
    /// The lock is kept during an event, so that events arrive in order.
    last_event: Mutex<Instant>,
}

impl ProgressMeter {
    /// Starts at zero. `estimate` is the expected number of bytes, if that is known.
    pub fn new(context: &Context, estimate: Option<u64>) -> Self {
        let (bytes, least_bytes, files) = Default::default();
        let last_event = Mutex::new(Instant::now());
        Self { context: context.clone(), estimate, bytes, least_bytes, files, last_event }
    }

    /// Counts more work, and emits an event if one is due.
    pub fn add(&self, bytes: u64, files: u64) {
        let _ = self.bytes.fetch_update(Relaxed, Relaxed, |sum| Some(sum.saturating_add(bytes)));
        self.files.fetch_add(files, Relaxed);
        self.emit_if_due(Instant::now());
    }

    /// Takes a running total that is kept elsewhere, such as on a server. The larger of that and
    /// what was added is reported.
    pub fn raise_to(&self, bytes: u64) {
        self.least_bytes.fetch_max(bytes, Relaxed);
        self.emit_if_due(Instant::now());
    }

    /// The figures so far.
    pub fn progress(&self) -> Progress {
        let bytes = self.bytes.load(Relaxed).max(self.least_bytes.load(Relaxed));
        Progress::new(bytes, self.estimate, self.files.load(Relaxed))
    }

    /// Emits and returns the final figures, which replace the estimate.
    pub fn finish(&self) -> Progress {
        let last = self.progress();
        let last = Progress::new(last.bytes(), self.estimate.map(|_| last.bytes()), last.files());
        self.context.emit(Event::Progress(last));
        last
    }

    fn emit_if_due(&self, now: Instant) {
        if let Ok(mut last_event) = self.last_event.try_lock()
            && now.duration_since(*last_event) >= PERIOD
        {
            *last_event = now;
            self.context.emit(Event::Progress(self.progress()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn events_are_paced_and_the_last_replaces_the_estimate() {
        let (sender, events) = channel();
        let context = Context::new().with_observer(move |event| {
            if let Event::Progress(progress) = event {
                sender.send(progress).unwrap();
            }
        });
        let meter = ProgressMeter::new(&context, Some(100));
        // The real clock never gets this far, so only the given times count.
        let start = Instant::now() + Duration::from_secs(3600);
        *crate::lock(&meter.last_event) = start;

        meter.add(10, 1);
        meter.emit_if_due(start + PERIOD / 2);
        meter.raise_to(30);
        meter.emit_if_due(start + PERIOD);
        meter.add(25, 1);
        meter.emit_if_due(start + PERIOD + PERIOD / 2);
        meter.finish();
        let expected = [Progress::new(30, Some(100), 1), Progress::new(35, Some(35), 2)];
        assert_eq!(events.try_iter().collect::<Vec<_>>(), expected);
    }
}
