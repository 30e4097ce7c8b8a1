//! A store in a local directory.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use astreamer::{ByteSink, CancelToken, Error, Result};
use pgbase_storage::ReadSeek;

use super::{NewObject, Store};
use crate::disk::StagedDirectory;
use crate::{BackupInfo, Context, DiskOptions, Receipt, TargetError};

/// Keeps objects as the files of one directory, which must be absent or empty to be written to.
///
/// Until commit, each name ends in `.partial`.
#[derive(Debug)]
#[must_use]
pub struct DirectoryStore {
    path: PathBuf,
    options: DiskOptions,
    file_mode: u32,
    destinations: Option<StagedDirectory>,
}

impl DirectoryStore {
    /// A store at `path`. Nothing is opened or created yet.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            options: DiskOptions::new(),
            file_mode: 0o600,
            destinations: None,
        }
    }

    /// Sets how files are written and synced.
    pub fn disk(self, options: DiskOptions) -> Self {
        Self { options, ..self }
    }

    fn destinations(&self) -> Result<&StagedDirectory, TargetError> {
        self.destinations.as_ref().ok_or(TargetError::NotBegun)
    }

    fn open_file(&self, name: &str) -> Result<File> {
        require_plain_name(name)?;
        let path = self.path.join(name);
        File::open(&path).map_err(|cause| Error::file("open", path, cause))
    }
}

fn require_plain_name(name: &str) -> Result<()> {
    if Path::new(name).file_name() == Some(name.as_ref()) {
        return Ok(());
    }
    Err(Error::file("use the object name", name, io::ErrorKind::InvalidFilename))
}

impl Store for DirectoryStore {
    fn location(&self) -> String {
        self.path.to_string_lossy().into()
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        self.destinations = Some(StagedDirectory::claim(&self.path, &self.options, context)?);
        Ok(())
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        self.file_mode = info.file_mode();
        self.destinations()?.set_mode(info.directory_mode())
    }

    fn create(&self, object: &NewObject<'_>) -> Result<Box<dyn ByteSink>> {
        require_plain_name(object.name())?;
        // The estimate is not passed on: it is far too large for compressed or incremental archives.
        self.destinations()?.create_withheld(object.name(), self.file_mode, None)
    }

    fn commit(&mut self) -> Result<Receipt> {
        let receipt = self.destinations.as_mut().ok_or(TargetError::NotBegun)?.commit()?;
        self.destinations = None;
        Ok(receipt)
    }

    fn abort(&mut self) -> Result<()> {
        self.destinations.take().map_or(Ok(()), StagedDirectory::abort)
    }

    fn directories(&self) -> Vec<PathBuf> {
        vec![self.path.clone()]
    }

    fn list(&self, _: &CancelToken) -> Result<Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        let names: io::Result<Vec<_>> =
            fs::read_dir(&self.path).and_then(|entries| entries.map(name).collect());
        let mut names = names.map_err(|cause| Error::file("read directory", &self.path, cause))?;
        names.sort();
        Ok(names)
    }

    fn open(&self, name: &str, _: &CancelToken) -> Result<Box<dyn Read + Send>> {
        Ok(Box::new(self.open_file(name)?))
    }

    fn open_seekable(&self, name: &str, _: &CancelToken) -> Result<Option<Box<dyn ReadSeek>>> {
        // A named pipe cannot seek, and opening it in vain would end its writer.
        if self.path.join(name).metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Ok(None);
        }
        Ok(Some(Box::new(self.open_file(name)?)))
    }
}
