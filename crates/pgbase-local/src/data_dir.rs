//! A data directory, and the small files in it that say whose it is and where it stands.

use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pgbase_core::names::as_path;
use pgbase_core::{CancelToken, Error, Result, Tablespace, names, workers};
use pgbase_format::{ControlFile, Lsn, TimelineHistory};

use crate::files::{ClusterFiles, Disk, FileRange, FileStatus, RangeDigests, RangeRead};
use crate::{LocalError, lock};

/// The sizes of buffer that a small file is tried with. The last is far more than any holds.
const SMALL_FILE_SIZES: [usize; 3] = [16 << 10, 512 << 10, 16 << 20];
const CONTROL_FILE_ATTEMPTS: u32 = 20;
/// While one call's answer arrives, a second is on its way and a third's is being passed on.
const CALLS_PER_JOB: usize = 3;
const DIRECTORIES_PER_CALL: usize = 32;
pub(crate) const STATUSES_PER_CALL: usize = 2048;

/// An untorn copy of the control file.
pub(crate) struct Control {
    pub fields: ControlFile,
    pub bytes: Vec<u8>,
}

/// A cluster's files, whose answers are checked to fit the questions.
pub(crate) struct DataDir {
    files: Arc<dyn ClusterFiles>,
    /// Where the files are, if this process can open them.
    local: Option<PathBuf>,
    /// How many calls are worth making at once.
    pub threads: NonZeroUsize,
    cancel: CancelToken,
}

impl DataDir {
    pub fn local(disk: &Disk, jobs: usize, cancel: &CancelToken) -> Self {
        let threads = NonZeroUsize::new(jobs).unwrap_or(NonZeroUsize::MIN);
        let (files, local) = (Arc::new(disk.clone()), Some(disk.0.clone()));
        Self { files, local, threads, cancel: cancel.clone() }
    }

    pub fn remote(files: Arc<dyn ClusterFiles>, jobs: usize, cancel: &CancelToken) -> Self {
        let threads = NonZeroUsize::new(jobs * CALLS_PER_JOB).unwrap_or(NonZeroUsize::MIN);
        Self { files, local: None, threads, cancel: cancel.clone() }
    }

    pub fn local_path(&self) -> Option<&Path> {
        self.local.as_deref()
    }

    /// What messages call `path`, and on this host what opens it.
    pub fn full(&self, path: &[u8]) -> PathBuf {
        self.local_path().unwrap_or(Path::new("")).join(as_path(path))
    }

    pub fn tablespaces(&self) -> Result<Vec<Tablespace>> {
        let mut tablespaces = self.files.tablespaces()?;
        tablespaces.sort_by_key(Tablespace::oid);
        Ok(tablespaces)
    }

    pub fn list(&self, directories: &[&[u8]]) -> Result<Vec<Vec<Box<[u8]>>>> {
        let lists = self.in_batches(directories, DIRECTORIES_PER_CALL, |it| self.files.list(it))?;
        let is_name = |name: &[u8]| {
            !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
        };
        match lists.iter().flatten().find(|name| !is_name(name)) {
            Some(name) => Err(misfit(format_args!("{:?} is no file's name", as_path(name)))),
            None => Ok(lists),
        }
    }

    pub fn statuses(&self, paths: &[&[u8]]) -> Result<Vec<Option<FileStatus>>> {
        self.in_batches(paths, STATUSES_PER_CALL, |paths| self.files.status(paths))
    }

    pub fn status(&self, path: &[u8]) -> Result<Option<FileStatus>> {
        Ok(self.statuses(&[path])?.pop().flatten())
    }

    /// What a file no longer has comes as zeros.
    pub fn read(&self, ranges: &mut [RangeRead<'_>]) -> Result<Vec<Option<usize>>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let lengths = counted(ranges.len(), self.files.read(ranges)?)?;
        for (range, length) in ranges.iter_mut().zip(&lengths) {
            let rest = range.buffer.get_mut(length.unwrap_or(0)..);
            rest.ok_or_else(|| misfit("more was read than was asked for"))?.fill(0);
        }
        Ok(lengths)
    }

    pub fn read_one(&self, path: &[u8], offset: u64, buffer: &mut [u8]) -> Result<Option<usize>> {
        Ok(self.read(&mut [RangeRead { path, offset, buffer }])?.pop().flatten())
    }

    pub fn digest(
        &self,
        ranges: &[FileRange<'_>],
        piece_size: usize,
    ) -> Result<Vec<Option<RangeDigests>>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let digests = counted(ranges.len(), self.files.digest(ranges, piece_size)?)?;
        let fits = |(range, digests): (&FileRange<'_>, &Option<RangeDigests>)| {
            digests.as_ref().is_none_or(|it| {
                it.length <= range.length && it.pieces.len() == it.length.div_ceil(piece_size)
            })
        };
        if !ranges.iter().zip(&digests).all(fits) {
            return Err(misfit("digests do not fit their range"));
        }
        Ok(digests)
    }

    fn in_batches<T: Send>(
        &self,
        paths: &[&[u8]],
        size: usize,
        call: impl Fn(&[&[u8]]) -> Result<Vec<T>> + Sync,
    ) -> Result<Vec<T>> {
        let answers = Mutex::new(Vec::new());
        let work = |(): &mut (), (number, batch): (usize, &[&[u8]])| {
            let answer = counted(batch.len(), call(batch)?)?;
            lock(&answers).push((number, answer));
            Ok(())
        };
        workers::for_each(self.threads, &self.cancel, paths.chunks(size).enumerate(), || (), work)?;
        let mut answers = std::mem::take(&mut *lock(&answers));
        answers.sort_by_key(|(number, _)| *number);
        Ok(answers.into_iter().flat_map(|(_, answer)| answer).collect())
    }

    /// All of a file from one read, or `None` if it is not there.
    pub fn read_small(&self, path: &[u8]) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        for size in SMALL_FILE_SIZES {
            bytes.resize(size + 1, 0);
            let Some(length) = self.read_one(path, 0, &mut bytes)? else { return Ok(None) };
            if length <= size {
                bytes.truncate(length);
                return Ok(Some(bytes));
            }
        }
        let cause = io::Error::other(format!("it is over the limit of {} bytes", bytes.len() - 1));
        Err(Error::file("read", self.full(path), cause))
    }

    pub fn missing(&self, path: &[u8]) -> Error {
        Error::file("read", self.full(path), io::Error::from(rustix::io::Errno::NOENT))
    }

    /// The server rewrites the file in place, so a read can be torn and is then tried again.
    pub fn control(&self) -> Result<Control> {
        let path = names::CONTROL_FILE.as_bytes();
        let mut attempts = 1..CONTROL_FILE_ATTEMPTS;
        loop {
            let bytes = self.read_small(path)?.ok_or_else(|| self.missing(path))?;
            match ControlFile::parse(&bytes) {
                Ok(fields) => return Ok(Control { fields, bytes }),
                Err(pgbase_format::Error::ChecksumMismatch { .. }) if attempts.next().is_some() => {
                    self.cancel.sleep(Duration::from_millis(10))?;
                }
                Err(cause) => {
                    return Err(LocalError::Invalid { path: self.full(path), cause }.into());
                }
            }
        }
    }

    /// The history of `timeline`, back to `oldest` at least.
    pub fn history(&self, timeline: u32, oldest: u32) -> Result<TimelineHistory> {
        let path = format!("{}/{}", names::WAL_DIRECTORY, TimelineHistory::file_name(timeline));
        let (path, mut text) = (path.as_bytes(), Vec::new());
        if oldest < timeline {
            text = self.read_small(path)?.ok_or_else(|| self.missing(path))?;
        }
        Ok(TimelineHistory::parse(timeline, &text)
            .map_err(|cause| LocalError::Invalid { path: self.full(path), cause })?)
    }

    pub fn wrong(&self, reason: &'static str) -> Error {
        let path = self.local_path().unwrap_or(Path::new(".")).into();
        LocalError::WrongDirectory { path, reason }.into()
    }

    /// The timeline of a backup that has just started at `start`. Its checkpoint must show here,
    /// which it cannot in any copy made before.
    pub fn start_timeline(&self, start: Lsn, before: &ControlFile) -> Result<u32> {
        let now = self.control()?.fields;
        if now.redo() < start {
            return Err(self.wrong("the backup's checkpoint is not in its control file"));
        }
        Ok(self.history(now.timeline(), before.timeline())?.timeline_at(start))
    }
}

fn counted<T>(asked: usize, answers: Vec<T>) -> Result<Vec<T>> {
    if answers.len() != asked {
        return Err(misfit(format_args!("{asked} questions got {} answers", answers.len())));
    }
    Ok(answers)
}

fn misfit(problem: impl std::fmt::Display) -> Error {
    LocalError::refused(&format!("the cluster's files were not read as asked: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_past_the_limit_is_refused_and_not_cut_short() {
        let scratch = pgbase_testkit::Scratch::new();
        let data_dir = DataDir::local(&Disk(scratch.path().into()), 1, &CancelToken::new());
        let file = std::fs::File::create(scratch.join("large")).unwrap();
        file.set_len(16 << 20).unwrap();
        assert_eq!(data_dir.read_small(b"large").unwrap().unwrap().len(), 16 << 20);
        file.set_len((16 << 20) + 1).unwrap();
        let error = data_dir.read_small(b"large").map(drop).unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }
}
