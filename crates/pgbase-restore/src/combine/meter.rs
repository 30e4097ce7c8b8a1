//! Adds up a combine's files, and reports its progress.

use std::sync::{Arc, Mutex};

use pgbase_core::support::{Ticker, as_path, lock};
use pgbase_core::{Context, Event, Progress, Receipt};

use super::metadata::Metadata;
use super::{Combine, CombineReport, CombinedBytes, CombinedFile, OnFile};

pub(super) struct Meter {
    context: Context,
    on_file: Option<Arc<OnFile>>,
    estimate: u64,
    state: Mutex<State>,
}

struct State {
    report: CombineReport,
    /// Includes the files under way.
    done: u64,
    ticker: Ticker,
}

impl Meter {
    pub fn new(combine: &Combine, estimate: u64) -> Self {
        let (bytes, receipt) = (CombinedBytes::default(), Receipt::not_durable());
        let report = CombineReport { bytes, files: 0, receipt };
        let state = Mutex::new(State { report, done: 0, ticker: Ticker::start() });
        Self { context: combine.context.clone(), on_file: combine.on_file.clone(), estimate, state }
    }

    pub fn advance(&self, bytes: u64) {
        let mut state = lock(&self.state);
        state.done += bytes;
        if state.ticker.tick() {
            let progress = Progress::new(state.done, Some(self.estimate), state.report.files);
            self.context.emit(Event::Progress(progress));
        }
    }

    pub fn count_file(&self, path: &[u8], bytes: CombinedBytes, sources: usize) {
        if let Some(on_file) = &self.on_file {
            on_file(CombinedFile { path: as_path(path), bytes, sources });
        }
        let report = &mut lock(&self.state).report;
        report.files += 1;
        report.bytes.cloned += bytes.cloned;
        report.bytes.linked += bytes.linked;
        report.bytes.kept += bytes.kept;
        report.bytes.copied += bytes.copied;
    }

    /// Counts the metadata, and reports the final figures, which replace the estimate.
    pub fn close(&self, metadata: &Metadata) -> CombineReport {
        for (name, contents) in metadata.files() {
            self.count_file(
                name.as_bytes(),
                CombinedBytes::with_cloned(contents.len() as u64, 0),
                1,
            );
        }
        self.report()
    }

    /// Reports the figures as they stand.
    pub fn report(&self) -> CombineReport {
        let report = lock(&self.state).report.clone();
        let total = report.bytes.total();
        self.context.emit(Event::Progress(Progress::new(total, Some(total), report.files)));
        report
    }
}
