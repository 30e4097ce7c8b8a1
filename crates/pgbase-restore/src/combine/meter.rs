//! Adds up a combine's files, and reports its progress.

use std::sync::{Arc, Mutex};

use pgbase_core::names::as_path;
use pgbase_core::{ProgressMeter, Receipt};

use super::metadata::Metadata;
use super::{Combine, CombineReport, CombinedBytes, CombinedFile, OnFile};
use crate::lock;

pub(super) struct Meter {
    on_file: Option<Arc<OnFile>>,
    /// Includes the files under way.
    progress: ProgressMeter,
    report: Mutex<CombineReport>,
}

impl Meter {
    pub fn new(combine: &Combine, estimate: u64) -> Self {
        let (bytes, receipt) = (CombinedBytes::default(), Receipt::not_durable());
        let report = Mutex::new(CombineReport { bytes, files: 0, receipt });
        let progress = ProgressMeter::new(&combine.context, Some(estimate));
        Self { on_file: combine.on_file.clone(), progress, report }
    }

    pub fn advance(&self, bytes: u64) {
        self.progress.add(bytes, 0);
    }

    pub fn count_file(&self, path: &[u8], bytes: CombinedBytes, sources: usize) {
        if let Some(on_file) = &self.on_file {
            on_file(CombinedFile { path: as_path(path), bytes, sources });
        }
        self.progress.add(0, 1);
        let mut report = lock(&self.report);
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
        let report = lock(&self.report).clone();
        self.progress.raise_to(report.bytes.total());
        self.progress.finish();
        report
    }
}
