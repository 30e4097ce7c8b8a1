//! A `Storage` of your own, and a backup that is saved in it, verified and restored.
//!
//! This one is for a share that allows no subdirectories. `check` runs the conformance suite on an
//! empty one.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::ops::Range;
use std::path::PathBuf;

use pgbase::astreamer::sync_path;
use pgbase::storage::{Entry, Listing, RangeReader, Upload, conformance};
use pgbase::{
    Backup, CancelToken, Checkpoint, Combine, Error, Result, ServerSource, Storage, StorageStore,
    StoredBackup, TarTarget, Verify,
};
use tempfile::NamedTempFile;

const USAGE: &str =
    "usage: custom_storage check SHARE | save SHARE NAME CONNINFO | restore SHARE NAME DIRECTORY";
/// Tells an object from an upload that is still open.
const SUFFIX: &str = ".object";

struct FlatStorage(PathBuf);

impl FlatStorage {
    fn path_of(&self, name: &str) -> PathBuf {
        self.0.join(name.replace('%', "%25").replace('/', "%2F") + SUFFIX)
    }

    fn entries(&self, prefix: &str) -> std::io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for file in fs::read_dir(&self.0)? {
            let file = file?;
            let name = file.file_name().to_string_lossy().replace("%2F", "/").replace("%25", "%");
            let Some(name) = name.strip_suffix(SUFFIX).filter(|it| it.starts_with(prefix)) else {
                continue;
            };
            match file.metadata() {
                Ok(metadata) => {
                    entries.push(Entry::new(name, metadata.len(), metadata.modified()?))
                }
                Err(deleted) if deleted.kind() == ErrorKind::NotFound => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(entries)
    }
}

// Nothing here waits for long, so nothing watches the cancel token. `Error::file` takes its kind
// from the system's error, which gives the `NotFound` and `AlreadyExists` that callers rely on.
impl Storage for FlatStorage {
    fn location(&self) -> String {
        self.0.display().to_string()
    }

    fn list(&self, prefix: &str, _: &CancelToken) -> Result<Listing> {
        let entries = self.entries(prefix).map_err(|cause| Error::file("list", &self.0, cause))?;
        Ok(Box::new(entries.into_iter().map(Ok)))
    }

    fn read(&self, name: &str, range: Range<u64>, _: &CancelToken) -> Result<RangeReader> {
        let path = self.path_of(name);
        let file = File::open(&path).map_err(|cause| Error::file("open", path, cause))?;
        RangeReader::seek_in(file, range)
    }

    fn create(&self, name: &str, _: Option<u64>, _: &CancelToken) -> Result<Box<dyn Upload>> {
        let path = self.path_of(name);
        let file = NamedTempFile::new_in(&self.0).map_err(|it| Error::file("create", &path, it))?;
        Ok(Box::new(FlatUpload { file, path, share: self.0.clone() }))
    }

    fn delete(&self, name: &str, _: &CancelToken) -> Result<()> {
        let path = self.path_of(name);
        match fs::remove_file(&path) {
            Ok(()) => sync_path(&self.0),
            Err(absent) if absent.kind() == ErrorKind::NotFound => Ok(()),
            Err(cause) => Err(Error::file("remove", path, cause)),
        }
    }

    fn directories(&self, _: &str) -> Vec<PathBuf> {
        vec![self.0.clone()]
    }
}

struct FlatUpload {
    /// Its name goes when the upload is dropped.
    file: NamedTempFile,
    path: PathBuf,
    share: PathBuf,
}

impl Upload for FlatUpload {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|cause| Error::file("write", &self.path, cause))
    }

    fn publish(&mut self) -> Result<()> {
        sync_path(&self.file)?;
        // A link fails if the name is taken, where a rename would replace the object.
        fs::hard_link(&self.file, &self.path)
            .map_err(|it| Error::file("create", &self.path, it))?;
        sync_path(&self.share)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let store = |share: &String, name| StorageStore::new(FlatStorage(share.into()), name);
    match &arguments[..] {
        [action, share] if action == "check" => conformance::check(&FlatStorage(share.into()))?,
        [action, share, name, conninfo] if action == "save" => {
            let source = ServerSource::new(conninfo.parse()?).checkpoint(Checkpoint::Fast);
            Backup::new(source, TarTarget::new(store(share, name))).run()?;
            let report = Verify::new(StoredBackup::in_store(store(share, name))).run()?;
            println!("Saved and verified {} files", report.files());
        }
        [action, share, name, directory] if action == "restore" => {
            Combine::new([StoredBackup::in_store(store(share, name))], directory).run()?;
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}
