//! Where backups come from.

use std::path::PathBuf;

use astreamer::{Error, ErrorKind, Result};
use pgbase_format::manifest::ChecksumAlgorithm;

use crate::stage::Excluder;
use crate::{BackupEnd, BackupFormat, BackupInfo, Context, Intake, Survey};

/// Yields the archives, WAL and manifest of one backup.
///
/// The driver calls [`start`](Self::start) and then [`send`](Self::send), on one thread. Both may
/// block, and must return soon after the context's token is cancelled. A source that is dropped
/// earlier releases what it holds.
pub trait Source: Send {
    /// Begins the backup and describes it. For a server, this waits for the checkpoint.
    fn start(&mut self, request: &SourceRequest, context: &Context) -> Result<BackupInfo>;

    /// Gives `intake` every archive that `start` announced, and the manifest if it promised one.
    ///
    /// Each sink must be finished, and every thread that uses `intake` joined, before this returns.
    /// The driver cannot interrupt it, so whatever waits must watch the token itself.
    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd>;

    /// The local directories that it reads. Asked first of all, so that a target inside one of them
    /// is refused before anything is created.
    fn directories(&self) -> Vec<PathBuf>;

    /// For a [dry run](crate::Backup::dry_run), in place of `start` and `send`: begins `survey`, and
    /// tells it of each member that a backup would send. It makes no checkpoint, holds no slot, and
    /// fetches no file's contents. The default refuses.
    fn survey(self: Box<Self>, request: &SourceRequest, survey: &mut Survey<'_>) -> Result<()> {
        let _ = (request, survey);
        Err(Error::new(ErrorKind::Unsupported, "this source cannot make a dry run"))
    }
}

/// For a source that is chosen at run time.
impl<S: Source + ?Sized> Source for Box<S> {
    fn start(&mut self, request: &SourceRequest, context: &Context) -> Result<BackupInfo> {
        S::start(self, request, context)
    }

    fn send(self: Box<Self>, intake: &Intake<'_>) -> Result<BackupEnd> {
        S::send(*self, intake)
    }

    fn directories(&self) -> Vec<PathBuf> {
        S::directories(self)
    }

    fn survey(self: Box<Self>, request: &SourceRequest, survey: &mut Survey<'_>) -> Result<()> {
        S::survey(*self, request, survey)
    }
}

/// What the driver would like from a [`Source`]. It copes with a source that does otherwise.
#[derive(Debug, Clone)]
pub struct SourceRequest {
    pub(crate) format: BackupFormat,
    pub(crate) manifest: Option<ManifestOptions>,
    pub(crate) has_stages: bool,
    pub(crate) wants_upstream: bool,
    pub(crate) can_clone: bool,
    pub(crate) has_existing: bool,
    pub(crate) checks: bool,
    pub(crate) excluder: Excluder,
}

impl SourceRequest {
    /// How the target keeps the backup. [`BackupFormat::Tar`] needs a `tablespace_map` in the base archive.
    pub fn format(&self) -> BackupFormat {
        self.format
    }

    /// The manifest that is wanted, to store or to check against.
    pub fn manifest(&self) -> Option<&ManifestOptions> {
        self.manifest.as_ref()
    }

    /// Whether stages are to see the files. A source that sends them elsewhere should then refuse.
    pub fn has_stages(&self) -> bool {
        self.has_stages
    }

    /// Whether [`BackupInfo::with_clones`] may be used: the target can keep clones, and no stage of
    /// the user's might read a file in place of passing it on.
    pub fn can_clone(&self) -> bool {
        self.can_clone
    }

    /// Whether the target holds an earlier copy, so that [`Intake::existing`] is worth asking.
    pub fn has_existing(&self) -> bool {
        self.has_existing
    }

    /// Whether damage in transit is to be noticed. A source that sends no manifest sees to that itself.
    pub fn checks(&self) -> bool {
        self.checks
    }

    /// Whether the backup [leaves out](crate::Backup::exclude) `path`, which starts at the data
    /// directory, so that it need not be read or sent. Fails if a cluster needs it.
    pub fn excludes(&self, path: &[u8], is_directory: bool) -> Result<bool> {
        Ok(self.excluder.drops(&String::from_utf8_lossy(path), is_directory)?)
    }

    /// Whether the backup is to become a standby of the source, which needs
    /// [`BackupInfo::with_upstream`].
    pub fn wants_upstream(&self) -> bool {
        self.wants_upstream
    }
}

/// How a manifest is written. The default is CRC-32C, with paths as text where they are UTF-8.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct ManifestOptions {
    algorithm: ChecksumAlgorithm,
    force_encode: bool,
}

impl Default for ManifestOptions {
    fn default() -> Self {
        Self::new(ChecksumAlgorithm::Crc32c)
    }
}

impl ManifestOptions {
    /// A manifest whose file checksums use `algorithm`.
    pub fn new(algorithm: ChecksumAlgorithm) -> Self {
        Self { algorithm, force_encode: false }
    }

    /// Writes every path in hexadecimal.
    pub fn with_force_encode(self, force_encode: bool) -> Self {
        Self { force_encode, ..self }
    }

    /// The algorithm of the file checksums.
    pub fn algorithm(&self) -> ChecksumAlgorithm {
        self.algorithm
    }

    /// Whether every path is written in hexadecimal.
    pub fn force_encode(&self) -> bool {
        self.force_encode
    }
}

/// A change that a [`Source`] makes outside the target, and that must last only if the backup does,
/// such as a new replication slot. Give it to [`Intake::tie_to_commit`].
///
/// Dropping it without [`keep`](Self::keep) must undo whatever [`apply`](Self::apply) did.
pub trait SideEffect: Send {
    /// Makes the change, once all checks have passed and before the target commits. An error fails
    /// the backup.
    fn apply(&mut self) -> Result<()>;

    /// Learns that the target has committed.
    fn keep(self: Box<Self>);
}
