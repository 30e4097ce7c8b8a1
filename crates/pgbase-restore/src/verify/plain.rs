//! Checks a plain backup.

use std::fs::{self, DirEntry, ReadDir};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use pgbase_core::names::as_path;
use pgbase_core::{Error, Result, names, workers};
use pgbase_format::ControlFile;
use pgbase_format::manifest::ListedFile;
use rustix::io::Errno;

use super::audit::Audit;
use super::contents::{PIECE_SIZE, Piece, Reader, pieces};
use super::wal::{self, WalDirectory};
use super::{Problem, WalPlace, outage};
use crate::stored::open_regular;

enum Job<'a> {
    Wal(WalDirectory<'a>),
    /// A small file, whose size is yet to be compared.
    File(ListedFile<'a>),
    Piece(Piece<'a>),
}

pub(super) fn check(audit: &Audit, root: &Path) -> Result<()> {
    let own = root.join(names::WAL_DIRECTORY);
    let walk =
        Walk::new(audit, root).map_err(|cause| Error::file("read directory", root, cause))?;
    check_control_file(audit, root)?;
    // First, since one thread has to do all of it.
    let wal = match &audit.settings.wal {
        WalPlace::InBackup => Some(WalDirectory::Own(&own)),
        WalPlace::Directory(path) => Some(WalDirectory::Elsewhere(path)),
        WalPlace::Unchecked => None,
    };
    let jobs = wal.map(|directory| Ok(Job::Wal(directory))).into_iter().chain(walk);
    workers::for_each(
        audit.settings.jobs,
        audit.cancel_token(),
        jobs,
        Reader::new,
        |reader, job| match job? {
            Job::Wal(directory) => wal::audit_directory(audit, directory),
            Job::File(listed) => measure(audit, root, listed)?.map_or(Ok(()), |path| {
                pieces(audit, listed, path, 0).try_for_each(|piece| reader.check(audit, piece))
            }),
            Job::Piece(piece) => reader.check(audit, piece),
        },
    )
}

fn check_control_file(audit: &Audit, root: &Path) -> Result<()> {
    let path = root.join(names::CONTROL_FILE);
    let mut bytes = Vec::new();
    let read = open_regular(&path).and_then(|file| {
        let start = file.take(ControlFile::SIZE as u64).read_to_end(&mut bytes);
        start.map_err(|cause| Error::io("read", cause))
    });
    match read {
        Ok(_) => audit.check_control_file(&bytes),
        Err(_) if audit.ignores(names::CONTROL_FILE.as_bytes()) => Ok(()),
        // The walk reports one that is absent or not a file.
        Err(error) => outage::damage(&path, error).map(drop),
    }
}

/// Compares a file's size, and gives its full path if that is right.
fn measure(audit: &Audit, root: &Path, listed: ListedFile<'_>) -> Result<Option<Arc<Path>>> {
    let path = root.join(as_path(listed.path()));
    match fs::metadata(&path) {
        Ok(metadata) => Ok(audit.check_size(listed, metadata.len())?.then(|| path.into())),
        Err(cause) => audit.report(unreadable(root, listed.path(), cause)?).map(|()| None),
    }
}

fn unreadable(root: &Path, path: &[u8], cause: io::Error) -> Result<Problem> {
    let path = as_path(if path.is_empty() { b"." } else { path });
    outage::dead_end(&root.join(path), path, cause)
}

/// Finds the backup's files, through symbolic links too, and makes jobs of them.
struct Walk<'a> {
    audit: &'a Audit,
    root: &'a Path,
    /// The directory being read, after those that lead to it.
    open: Vec<Directory>,
    /// What is left of a large file.
    pieces: Option<Box<dyn Iterator<Item = Piece<'a>> + Send + 'a>>,
}

struct Directory {
    /// Empty, or ending in a slash.
    prefix: Vec<u8>,
    identity: (u64, u64),
    entries: ReadDir,
}

impl<'a> Walk<'a> {
    fn new(audit: &'a Audit, root: &'a Path) -> io::Result<Self> {
        let mut walk = Self { audit, root, open: Vec::new(), pieces: None };
        walk.enter(root, Vec::new())?;
        Ok(walk)
    }

    fn enter(&mut self, path: &Path, prefix: Vec<u8>) -> io::Result<()> {
        let metadata = fs::metadata(path)?;
        let identity = (metadata.dev(), metadata.ino());
        if self.open.iter().any(|above| above.identity == identity) {
            return Err(io::Error::new(
                Errno::LOOP.kind(),
                "it is a link to a directory that holds it",
            ));
        }
        self.open.push(Directory { prefix, identity, entries: fs::read_dir(path)? });
        Ok(())
    }

    fn next_job(&mut self) -> Result<Option<Job<'a>>> {
        loop {
            if let Some(piece) = self.pieces.as_mut().and_then(Iterator::next) {
                return Ok(Some(Job::Piece(piece)));
            }
            self.audit.cancel_token().check()?;
            let Some(directory) = self.open.last_mut() else { return Ok(None) };
            match directory.entries.next() {
                None => drop(self.open.pop()),
                Some(Err(cause)) => {
                    let prefix = std::mem::take(&mut directory.prefix);
                    self.open.pop();
                    self.audit.excuse_below(&prefix);
                    self.audit.report(unreadable(self.root, &prefix, cause)?)?;
                }
                Some(Ok(entry)) => {
                    let path = [&directory.prefix, entry.file_name().as_bytes()].concat();
                    if let Some(job) = self.visit(&entry, &path)? {
                        return Ok(Some(job));
                    }
                }
            }
        }
    }

    fn visit(&mut self, entry: &DirEntry, path: &[u8]) -> Result<Option<Job<'a>>> {
        let audit = self.audit;
        if audit.ignores(path) {
            return Ok(None);
        }
        let kind = entry.file_type().and_then(|kind| match kind.is_symlink() {
            true => fs::metadata(entry.path()).map(|target| target.file_type()),
            false => Ok(kind),
        });
        let prefix = || [path, b"/"].concat();
        let problem = match kind {
            Ok(kind) if kind.is_file() => return self.visit_file(path),
            Ok(kind) if kind.is_dir() => match self.enter(&entry.path(), prefix()) {
                Ok(()) => return Ok(None),
                Err(cause) => unreadable(self.root, path, cause)?,
            },
            Ok(_) => Problem::NotAFile { path: as_path(path).into() },
            Err(cause) => unreadable(self.root, path, cause)?,
        };
        audit.excuse_file(path);
        if matches!(problem, Problem::Unreadable { .. }) {
            audit.excuse_below(&prefix());
        }
        audit.report(problem).map(|()| None)
    }

    fn visit_file(&mut self, path: &[u8]) -> Result<Option<Job<'a>>> {
        let Some(listed) = self.audit.sight(path)? else { return Ok(None) };
        if listed.size() <= PIECE_SIZE {
            return Ok(Some(Job::File(listed)));
        }
        if let Some(path) = measure(self.audit, self.root, listed)? {
            self.pieces = Some(Box::new(pieces(self.audit, listed, path, 0)));
        }
        Ok(None)
    }
}

impl<'a> Iterator for Walk<'a> {
    type Item = Result<Job<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_job().transpose()
    }
}
