//! What a combine tells its caller, as it goes and at the end.

use std::path::Path;
use std::sync::{Arc, Mutex};

use dio_writer::EngineChoice;
use pgbase_core::support::{Ticker, as_path, lock};
use pgbase_core::{Context, Event, Progress, Receipt};

use super::papers::Papers;
use super::{Combine, OnFile};

/// How many bytes there are, and how they get into the output.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct CombinedBytes {
    pub(super) cloned: u64,
    pub(super) linked: u64,
    pub(super) copied: u64,
    pub(super) kept: u64,
}

impl CombinedBytes {
    pub(super) fn with_cloned(total: u64, cloned: u64) -> Self {
        Self { cloned, copied: total - cloned, ..Self::default() }
    }

    pub(super) fn with_kept(total: u64, kept: u64) -> Self {
        Self { kept, copied: total - kept, ..Self::default() }
    }

    /// The sum of the four kinds.
    pub fn total(&self) -> u64 {
        self.cloned + self.linked + self.kept + self.copied
    }

    /// Shared with an input until either one is written to.
    pub fn cloned(&self) -> u64 {
        self.cloned
    }

    /// In hard links to an input's files.
    pub fn linked(&self) -> u64 {
        self.linked
    }

    /// Left as they are by a combine in place.
    pub fn kept(&self) -> u64 {
        self.kept
    }

    /// All the rest: written, left as holes, or given to `copy_file_range`.
    pub fn copied(&self) -> u64 {
        self.copied
    }
}

/// One file of the output, for [`Combine::on_file`](crate::Combine::on_file).
#[derive(Debug, Clone, Copy)]
pub struct CombinedFile<'a> {
    pub(super) path: &'a Path,
    pub(super) bytes: CombinedBytes,
    pub(super) sources: usize,
}

impl CombinedFile<'_> {
    /// Its path, relative to the output.
    pub fn path(&self) -> &Path {
        self.path
    }

    /// Its size, by method.
    pub fn bytes(&self) -> CombinedBytes {
        self.bytes
    }

    /// How many backups supply a part of it.
    pub fn sources(&self) -> usize {
        self.sources
    }
}

/// The result of a combine, or for a dry run what it would be.
#[derive(Debug, Clone)]
pub struct CombineReport {
    bytes: CombinedBytes,
    files: u64,
    pub(super) receipt: Receipt,
}

impl CombineReport {
    /// The size of the output's files, WAL included, without the manifest.
    pub fn bytes(&self) -> CombinedBytes {
        self.bytes
    }

    /// How many those files are.
    pub fn files(&self) -> u64 {
        self.files
    }

    /// Whether the output is on stable storage.
    pub fn is_durable(&self) -> bool {
        self.receipt.is_durable()
    }

    /// The write engine for each file system, with the reason for it.
    pub fn engines(&self) -> &[EngineChoice] {
        self.receipt.engines()
    }
}

/// Adds up the files, and reports progress.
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

    /// Counts the papers, and reports the final figures, which replace the estimate.
    pub fn close(&self, papers: &Papers) -> CombineReport {
        for (name, contents) in papers.files() {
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
