//! Why backups cannot be combined.

use std::path::PathBuf;

use pgbase_core::Error;
use pgbase_format::Lsn;
use pgbase_format::manifest::Checksum;

use super::chain::{Files, as_path};

/// The inputs of a [`Combine`](crate::Combine) do not fit together, are damaged, or cannot go where
/// they were asked to. Get it with [`Error::downcast_ref`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what the fields are")]
pub enum CombineError {
    /// The chain is empty.
    #[error("no backups were given")]
    NoBackups,
    /// An input is a tar backup, and what was asked for works on plain ones only.
    #[error("{backup:?} is a tar backup, but {what} needs plain backups")]
    NotPlain { backup: PathBuf, what: &'static str },
    /// An input lacks a file that every backup has.
    #[error("{backup:?} is not a backup, or a server has run in it: it has no {name}")]
    NotABackup { backup: PathBuf, name: &'static str },
    /// A manifest was asked for, and the newest backup has none to say which WAL it needs.
    #[error("{backup:?} has no manifest, so the output cannot have one; ask for no manifest")]
    NoManifest { backup: PathBuf },
    /// A backup holds another backup's manifest.
    #[error("the manifest in {backup:?} is another backup's: its {what} differs")]
    ForeignManifest { backup: PathBuf, what: &'static str },
    /// The chain does not start with a full backup.
    #[error("{backup:?} is an incremental backup, but the first backup must be a full one")]
    FirstIsIncremental { backup: PathBuf },
    /// A full backup is not the first.
    #[error(
        "{later:?} is a full backup, so it cannot follow {earlier:?}; \
         give one full backup and then its incrementals, oldest first"
    )]
    LaterIsFull { earlier: PathBuf, later: PathBuf },
    /// Two backups are of different clusters, or of differently built servers.
    #[error(
        "{earlier:?} and {later:?} are not backups of one cluster: \
         their {what} is {earlier_value} and {later_value}"
    )]
    DifferentClusters {
        earlier: PathBuf,
        later: PathBuf,
        what: &'static str,
        earlier_value: u64,
        later_value: u64,
    },
    /// A backup is not newer than the one before it.
    #[error(
        "{later:?} is not newer than {earlier:?}; give each backup once, in order, oldest first"
    )]
    OutOfOrder { earlier: PathBuf, later: PathBuf },
    /// An incremental backup was not taken on top of the backup before it.
    #[error(
        "{later:?} builds on a backup that starts at {wanted}, but {earlier:?} starts at {found}; \
         a backup is missing, out of order or from another chain"
    )]
    Gap { earlier: PathBuf, later: PathBuf, wanted: Lsn, found: Lsn },
    /// An incremental backup builds on a backup of another timeline.
    #[error(
        "{later:?} builds on a backup of timeline {wanted}, but {earlier:?} is of timeline {found}"
    )]
    Timeline { earlier: PathBuf, later: PathBuf, wanted: u32, found: u32 },
    /// An incremental file has nothing to build on.
    #[error("{later:?} holds only changes to {path:?}, but {earlier:?} lacks that file")]
    MissingBase { earlier: PathBuf, later: PathBuf, path: PathBuf },
    /// A file is not in its format.
    #[error("cannot use {path:?}: {problem}")]
    Invalid { path: PathBuf, problem: String },
    /// A backup lacks a file that its manifest lists.
    #[error("{path:?} is missing, but its backup's manifest lists it")]
    Missing { path: PathBuf },
    /// A file has another size than its backup's manifest says.
    #[error("{path:?} is damaged: it has {actual} bytes, but the manifest says {expected}")]
    Size { path: PathBuf, expected: u64, actual: u64 },
    /// A file has other contents than its backup's manifest says.
    #[error("{path:?} is damaged: its checksum is {actual}, but the manifest says {expected}")]
    Checksum { path: PathBuf, expected: Box<Checksum>, actual: Box<Checksum> },
    /// The output has no place for a tablespace.
    #[error("the tablespace at {location:?} (named by {link:?}) needs a tablespace mapping")]
    UnmappedTablespace { link: PathBuf, location: PathBuf },
    /// A tablespace's link is relative, so no mapping can name it.
    #[error("the tablespace link {link:?} leads to the relative path {location:?}")]
    RelativeTablespace { link: PathBuf, location: PathBuf },
    /// Only the `tablespace_map` knows of a tablespace, and that names the source's directory.
    #[error(
        "the backup's tablespace_map lists a tablespace, but {link:?} is missing; \
         make it a link to where that tablespace's archive was unpacked"
    )]
    UnlinkedTablespace { link: PathBuf },
    /// Writing the output would change an input.
    #[error("the destination {output:?} is inside the input {input:?}")]
    OutputInsideInput { output: PathBuf, input: PathBuf },
    /// What was asked for cannot be done in place.
    #[error("a combine in place cannot {what}")]
    NotInPlace { what: &'static str },
    /// A backup of a combine in place has no manifest.
    #[error("{backup:?} has no manifest, without which it is not safe to combine in place")]
    Unchecked { backup: PathBuf },
    /// A server has run in the backup that was to be rolled forward.
    #[error("a server has run in {backup:?}, so it is no longer a backup: it has {name}")]
    ServerRan { backup: PathBuf, name: &'static str },
    /// The backup that was to be rolled forward holds a file that is not part of it.
    #[error(
        "{path:?} is not in its backup's manifest, and a combine in place would lose it; move it away"
    )]
    Stray { path: PathBuf },
    /// Another combine in place is changing the directory.
    #[error("another run is combining in {path:?}")]
    Busy { path: PathBuf },
    /// An unfinished combine in place was begun with other backups, which start at `starts`.
    #[error(
        "{backup:?} is partly rolled forward by other backups than these; finish that first, with \
         those that start at {}",
        starts.iter().map(Lsn::to_string).collect::<Vec<_>>().join(", ")
    )]
    OtherChain { backup: PathBuf, starts: Vec<Lsn> },
    /// The method that was forced does not work between an input and the output.
    #[error("could not {action} {from:?} to {to:?}: {cause}")]
    Transfer { action: &'static str, from: PathBuf, to: PathBuf, cause: std::io::Error },
}

impl CombineError {
    pub(super) fn invalid(path: impl Into<PathBuf>, problem: impl ToString) -> Error {
        Self::Invalid { path: path.into(), problem: problem.to_string() }.into()
    }

    pub(super) fn incremental_in_full(path: PathBuf) -> Error {
        Self::invalid(path, "it is an incremental file in a full backup")
    }

    pub(super) fn missing_base(earlier: &Files, later: &Files, path: &[u8]) -> Error {
        let (earlier, later) = (earlier.root.clone(), later.root.clone());
        Self::MissingBase { earlier, later, path: as_path(path).into() }.into()
    }
}

impl From<CombineError> for Error {
    fn from(error: CombineError) -> Self {
        Self::other(error)
    }
}
