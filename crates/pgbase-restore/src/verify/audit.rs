//! What the threads of one check share: the manifest, what was seen of it, and the findings.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};

use astreamer::DigestAlgorithm;
use pgbase_core::names::as_path;
use pgbase_core::{CancelToken, Error, ProgressMeter, Result, checksum, names};
use pgbase_format::ControlFile;
use pgbase_format::manifest::{Checksum, ListedFile};

use super::{Problem, Settings, VerifyError, VerifyReport, WalPlace};
use crate::index::ManifestIndex;
use crate::{BackupFormat, lock};

pub(super) struct Audit {
    pub manifest: ManifestIndex,
    pub settings: Settings,
    /// For each of the manifest's files, whether it was seen or its absence is explained.
    accounted_for: Vec<AtomicBool>,
    control_file: OnceLock<ControlFile>,
    findings: Mutex<Findings>,
    listed_bytes: AtomicU64,
    checksummed_files: AtomicU64,
    progress: ProgressMeter,
}

#[derive(Default)]
struct Findings {
    problems: Vec<Problem>,
    count: u64,
}

impl Audit {
    pub fn new(manifest: ManifestIndex, settings: Settings) -> Self {
        let mut audit = Self {
            accounted_for: manifest.files().iter().map(|_| AtomicBool::new(false)).collect(),
            progress: ProgressMeter::new(&settings.context, None),
            manifest,
            settings,
            control_file: OnceLock::new(),
            findings: Mutex::default(),
            listed_bytes: AtomicU64::new(0),
            checksummed_files: AtomicU64::new(0),
        };
        let total_bytes = (audit.manifest.files().iter())
            .filter(|file| !audit.ignores(file.path()) && audit.algorithm_for(*file).is_some())
            .fold(0_u64, |total, file| total.saturating_add(file.size()));
        audit.progress = ProgressMeter::new(&audit.settings.context, Some(total_bytes));
        audit
    }

    pub fn cancel_token(&self) -> &CancelToken {
        self.settings.context.cancel_token()
    }

    /// The file at a position that this manifest gave.
    pub fn listed(&self, position: usize) -> ListedFile<'_> {
        self.manifest.files().get(position).expect("the position is of this manifest")
    }

    pub fn ignores(&self, path: &[u8]) -> bool {
        let covers =
            |ignored: &Vec<u8>| matches!(path.strip_prefix(&ignored[..]), Some([] | [b'/', ..]));
        self.settings.ignored.iter().any(covers)
    }

    /// Notes a problem. Fails with [`Error::Cancelled`] if the check is to end there.
    pub fn report(&self, problem: Problem) -> Result<()> {
        let mut findings = lock(&self.findings);
        let stop = self.settings.stop_at_first_problem;
        if !stop || findings.count == 0 {
            if let Some(handler) = &self.settings.on_problem {
                handler(&problem);
            }
            findings.count += 1;
            if findings.problems.len() < VerifyError::MAX_PROBLEMS {
                findings.problems.push(problem);
            }
        }
        if stop { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Ticks off a file of the backup. Gives its entry, unless it is reported as extra or repeated.
    pub fn sight(&self, path: &[u8]) -> Result<Option<ListedFile<'_>>> {
        let problem = match self.manifest.find(path) {
            None => Problem::Extra { path: as_path(path).into() },
            Some(file) if self.accounted_for[file.position()].swap(true, Relaxed) => {
                Problem::Duplicate { path: as_path(path).into() }
            }
            Some(file) => {
                self.progress.add(0, 1);
                self.listed_bytes.fetch_add(file.size(), Relaxed);
                return Ok(Some(file));
            }
        };
        self.report(problem).map(|()| None)
    }

    /// Keeps the files that another problem hides from being reported as missing.
    pub fn excuse(&self, is_hidden: impl Fn(&[u8]) -> bool) {
        for file in self.manifest.files().iter().filter(|file| is_hidden(file.path())) {
            self.accounted_for[file.position()].store(true, Relaxed);
        }
    }

    /// As [`excuse`](Self::excuse), for the files whose paths start with `prefix`.
    pub fn excuse_below(&self, prefix: &[u8]) {
        for file in self.manifest.files().starting_with(prefix) {
            self.accounted_for[file.position()].store(true, Relaxed);
        }
    }

    /// As [`excuse`](Self::excuse), for one file.
    pub fn excuse_file(&self, path: &[u8]) {
        if let Some(file) = self.manifest.find(path) {
            self.accounted_for[file.position()].store(true, Relaxed);
        }
    }

    /// Whether `actual` is the file's size. If not, that is reported.
    pub fn check_size(&self, file: ListedFile<'_>, actual: u64) -> Result<bool> {
        if actual != file.size() {
            let (path, expected) = (as_path(file.path()).into(), file.size());
            self.report(Problem::Size { path, expected, actual })?;
        }
        Ok(actual == file.size())
    }

    /// How to check the file's contents, or `None` if they are not to be read.
    pub fn algorithm_for(&self, file: ListedFile<'_>) -> Option<DigestAlgorithm> {
        checksum::digest_algorithm(file.checksum().algorithm()).filter(|_| self.settings.checksums)
    }

    pub fn check_checksum(&self, file: ListedFile<'_>, actual: Checksum) -> Result<()> {
        self.checksummed_files.fetch_add(1, Relaxed);
        if actual == file.checksum() {
            return Ok(());
        }
        let (path, expected) = (as_path(file.path()).into(), file.checksum().into());
        self.report(Problem::Checksum { path, expected, actual: actual.into() })
    }

    /// Takes the start of the control file. Even an ignored one says how to read the WAL.
    pub fn check_control_file(&self, bytes: &[u8]) -> Result<()> {
        let problem = match ControlFile::parse(bytes) {
            Err(error) => Some(Problem::ControlFile { reason: error.to_string() }),
            Ok(parsed) => {
                let control_file = parsed.system_identifier();
                self.control_file.get_or_init(|| parsed);
                let manifest = self.manifest.system_identifier().filter(|it| *it != control_file);
                manifest.map(|manifest| Problem::SystemIdentifier { manifest, control_file })
            }
        };
        let problem = problem.filter(|_| !self.ignores(names::CONTROL_FILE.as_bytes()));
        problem.map_or(Ok(()), |problem| self.report(problem))
    }

    pub fn control_file(&self) -> Option<&ControlFile> {
        self.control_file.get()
    }

    /// Counts bytes that went into a checksum.
    pub fn advance(&self, bytes: usize) {
        self.progress.add(bytes as u64, 0);
    }

    pub fn report_missing(&self) -> Result<()> {
        (self.manifest.files().iter())
            .filter(|file| !self.accounted_for[file.position()].load(Relaxed))
            .filter(|file| !self.ignores(file.path()))
            .try_for_each(|file| {
                self.cancel_token().check()?;
                self.report(Problem::Missing { path: as_path(file.path()).into() })
            })
    }

    pub fn conclude(&self, outcome: Result<()>, format: BackupFormat) -> Result<VerifyReport> {
        let Findings { mut problems, count } = std::mem::take(&mut *lock(&self.findings));
        match outcome {
            Ok(()) => _ = self.progress.finish(),
            Err(Error::Cancelled) if self.settings.stop_at_first_problem && count > 0 => {}
            Err(error) => return Err(error),
        }
        if count > 0 {
            problems.sort_by(|a, b| a.path().cmp(&b.path()));
            return Err(VerifyError { problems, count }.into());
        }
        Ok(VerifyReport {
            format,
            files: self.progress.progress().files(),
            bytes: self.listed_bytes.load(Relaxed),
            checksummed_files: self.checksummed_files.load(Relaxed),
            checksummed_bytes: self.progress.progress().bytes(),
            wal_checked: self.settings.wal != WalPlace::Unchecked
                && !self.manifest.wal_ranges().is_empty(),
        })
    }
}
