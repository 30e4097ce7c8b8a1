//! A cluster's files, wherever they are read from.

mod disk;
mod sql;

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use astreamer::{DigestAlgorithm, Hasher};
use pgbase_core::{Result, Tablespace};

pub(crate) use disk::Disk;
pub(crate) use sql::SqlFiles;

/// The files of a running cluster, as a backup reads them. Give one to
/// [`SqlSource::read_through`](crate::SqlSource::read_through).
///
/// Paths start at the data directory, which is the empty path, and reach tablespaces through
/// `pg_tblspc`. Each call takes a batch, and returns one answer for each of its items, in their order.
/// Calls block, come from three threads for each job, and must end soon after the backup is
/// cancelled. Files come and go meanwhile, so one that is gone is no error.
pub trait ClusterFiles: Send + Sync {
    /// The tablespaces that `pg_tblspc` holds now. An in-place one is located at `pg_tblspc/OID`.
    fn tablespaces(&self) -> Result<Vec<Tablespace>>;

    /// The names in each directory, without `.` and `..`. A directory that is gone has none.
    fn list(&self, directories: &[&[u8]]) -> Result<Vec<Vec<Box<[u8]>>>>;

    /// What each path leads to, or `None` if nothing is there.
    fn status(&self, paths: &[&[u8]]) -> Result<Vec<Option<FileStatus>>>;

    /// Reads each range from one opening of its file. Returns how many bytes came, which is less
    /// than the buffer holds only at the file's end, or `None` if the file is gone.
    fn read(&self, ranges: &mut [RangeRead<'_>]) -> Result<Vec<Option<usize>>>;

    /// Does as [`read`](Self::read), but returns only [`RangeDigests::of`] the bytes. It saves their
    /// transfer if it is computed where the files are.
    fn digest(
        &self,
        ranges: &[FileRange<'_>],
        piece_size: usize,
    ) -> Result<Vec<Option<RangeDigests>>>;
}

/// A range of a file, and where its bytes go.
#[derive(Debug)]
pub struct RangeRead<'a> {
    /// The file.
    pub path: &'a [u8],
    /// Where the range starts.
    pub offset: u64,
    /// As long as the range.
    pub buffer: &'a mut [u8],
}

/// A range of a file.
#[derive(Debug, Clone, Copy)]
pub struct FileRange<'a> {
    /// The file.
    pub path: &'a [u8],
    /// Where the range starts.
    pub offset: u64,
    /// How many bytes it has, unless the file ends sooner.
    pub length: usize,
}

/// What a range of a file holds, in short.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RangeDigests {
    /// How many bytes of the range the file has.
    pub length: usize,
    /// The first 128 bits of the SHA-256 of each piece of those bytes. The last piece may be short.
    pub pieces: Vec<[u8; 16]>,
}

impl RangeDigests {
    /// The digests of `bytes`, in pieces of `piece_size`.
    pub fn of(bytes: &[u8], piece_size: usize) -> Self {
        let digest = |piece| {
            let mut hasher = Hasher::new(DigestAlgorithm::Sha256);
            hasher.update(piece);
            let digest = hasher.finish();
            std::array::from_fn(|index| digest.as_bytes()[index])
        };
        Self { length: bytes.len(), pieces: bytes.chunks(piece_size.max(1)).map(digest).collect() }
    }
}

/// What a path leads to.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file. One of size zero is never read, so a FIFO may pass for one.
    File,
    /// A directory.
    Directory,
    /// Something that a backup skips, such as a socket.
    Special,
    /// A link that cannot be followed, with the reason.
    BrokenLink(Box<str>),
}

/// What is known of a file or directory. A backup does without the parts that are optional.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct FileStatus {
    /// What it is, behind any link.
    pub kind: FileKind,
    /// Its length in bytes.
    pub size: u64,
    /// When it was last written, in seconds since 1970.
    pub mtime: i64,
    /// Whether the path is known to be a symbolic link.
    pub is_link: bool,
    /// Its permissions. Without them, it gets those that the cluster gives to new files.
    pub mode: Option<u32>,
    /// Its user and group. Without them, it gets this process's.
    pub owner: Option<(u32, u32)>,
    /// Its device and inode. Without them, a loop of links is found by following it.
    pub inode: Option<(u64, u64)>,
}

impl FileStatus {
    /// A status with nothing optional.
    pub fn new(kind: FileKind, size: u64, mtime: i64) -> Self {
        Self { kind, size, mtime, is_link: false, mode: None, owner: None, inode: None }
    }
}

impl From<&Metadata> for FileStatus {
    fn from(status: &Metadata) -> Self {
        let kind = match (status.is_file(), status.is_dir()) {
            (true, _) => FileKind::File,
            (_, true) => FileKind::Directory,
            _ => FileKind::Special,
        };
        Self {
            is_link: status.is_symlink(),
            mode: Some(status.mode()),
            owner: Some((status.uid(), status.gid())),
            inode: Some((status.dev(), status.ino())),
            ..Self::new(kind, status.len(), status.mtime())
        }
    }
}
