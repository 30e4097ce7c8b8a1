//! A data directory, and the small files in it that say whose it is and where it stands.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pgbase_core::names::as_path;
use pgbase_core::{CancelToken, Error, Result, names};
use pgbase_format::{ClusterState, ControlFile, Lsn, TimelineHistory};

use crate::LocalError;
use crate::server::Identity;

const LOCK_FILE: &str = "postmaster.pid";
/// Far more than any of these files holds.
const SMALL_FILE_LIMIT: u64 = 16 << 20;
const CONTROL_FILE_ATTEMPTS: u32 = 20;

/// An untorn copy of the control file.
pub(crate) struct Control {
    pub fields: ControlFile,
    pub bytes: Vec<u8>,
    pub status: Metadata,
}

#[derive(Debug)]
pub(crate) struct DataDir(pub PathBuf);

pub(crate) fn inode(status: &Metadata) -> (u64, u64) {
    (status.dev(), status.ino())
}

fn read_small(path: &Path) -> io::Result<(Vec<u8>, Metadata)> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    let status = file.metadata()?;
    if file.take(SMALL_FILE_LIMIT + 1).read_to_end(&mut bytes)? as u64 > SMALL_FILE_LIMIT {
        return Err(io::Error::other(format!("it is over the limit of {SMALL_FILE_LIMIT} bytes")));
    }
    Ok((bytes, status))
}

impl DataDir {
    pub fn status(&self) -> Result<Metadata> {
        self.0.metadata().map_err(|cause| Error::file("open the data directory", &self.0, cause))
    }

    /// The directories whose contents a backup copies, as far as they can be found.
    pub fn trees(&self) -> Vec<PathBuf> {
        let entries = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten();
        let versions = entries(self.0.join(names::TABLESPACE_DIRECTORY))
            .flat_map(|link| entries(link.path()))
            .filter(|entry| entry.file_name().as_bytes().starts_with(b"PG_"));
        let own = [self.0.clone(), self.0.join(names::WAL_DIRECTORY)];
        own.into_iter().chain(versions.map(|entry| entry.path())).collect()
    }

    /// The server rewrites the file in place, so a read can be torn and is then tried again.
    pub fn control(&self, cancel: &CancelToken) -> Result<Control> {
        let path = self.0.join(names::CONTROL_FILE);
        let mut attempts = 1..CONTROL_FILE_ATTEMPTS;
        loop {
            let (bytes, status) =
                read_small(&path).map_err(|cause| Error::file("read", &path, cause))?;
            match ControlFile::parse(&bytes) {
                Ok(fields) => return Ok(Control { fields, bytes, status }),
                Err(pgbase_format::Error::ChecksumMismatch { .. }) if attempts.next().is_some() => {
                    cancel.sleep(Duration::from_millis(10))?;
                }
                Err(cause) => return Err(LocalError::Invalid { path, cause }.into()),
            }
        }
    }

    /// The history of `timeline`, back to `oldest` at least.
    pub fn history(&self, timeline: u32, oldest: u32) -> Result<TimelineHistory> {
        let path = self.0.join(names::WAL_DIRECTORY).join(TimelineHistory::file_name(timeline));
        let mut text = Vec::new();
        if oldest < timeline {
            text = read_small(&path).map_err(|cause| Error::file("read", &path, cause))?.0;
        }
        Ok(TimelineHistory::parse(timeline, &text)
            .map_err(|cause| LocalError::Invalid { path, cause })?)
    }

    fn wrong(&self, reason: &'static str) -> Error {
        LocalError::WrongDirectory { path: self.0.clone(), reason }.into()
    }

    /// Fails unless `server` runs here. Its standbys and copies share its system identifier, so the
    /// proof is the lock file.
    pub fn prove_home_of(&self, server: &Identity, cancel: &CancelToken) -> Result<ControlFile> {
        let here = inode(&self.status()?);
        let path = self.0.join(LOCK_FILE);
        let (lock, status) = read_small(&path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => self.wrong("it has no postmaster.pid"),
            _ => Error::file("read", path, cause),
        })?;
        let control = self.control(cancel)?.fields;
        let line = |index| lock.split(|&byte| byte == b'\n').nth(index).unwrap_or_default();
        let number = |index| str::from_utf8(line(index)).ok()?.trim().parse::<i64>().ok();
        // The server notes its start time after it creates the file, and before it marks it ready.
        let started_then = number(2)
            .is_some_and(|created| (created..=status.mtime() + 1).contains(&server.started));
        let original = as_path(line(1));
        let is_copy = original.metadata().is_ok_and(|status| inode(&status) != here)
            && read_small(&original.join(LOCK_FILE)).is_ok_and(|(other, _)| other == lock);
        let in_recovery = control.state() != ClusterState::InProduction;

        let faults = [
            (control.system_identifier() != server.system_identifier, "it is of another cluster"),
            (!started_then, "its postmaster.pid has another start time"),
            (number(3) != Some(server.port.into()), "its postmaster.pid has another port"),
            (
                server.lock_file.as_ref().is_some_and(|servers| *servers != lock),
                "its postmaster.pid differs from the server's",
            ),
            (is_copy, "it is a copy of the directory that its postmaster.pid names"),
            (in_recovery != server.is_standby, "only one of the two is a standby"),
        ];
        faults
            .into_iter()
            .find(|fault| fault.0)
            .map_or(Ok(control), |fault| Err(self.wrong(fault.1)))
    }

    /// The timeline of a backup that has just started at `start`. Its checkpoint must show here,
    /// which it cannot in any copy made before.
    pub fn start_timeline(
        &self,
        start: Lsn,
        before: &ControlFile,
        cancel: &CancelToken,
    ) -> Result<u32> {
        let now = self.control(cancel)?.fields;
        if now.redo() < start {
            return Err(self.wrong("the backup's checkpoint is not in its control file"));
        }
        Ok(self.history(now.timeline(), before.timeline())?.timeline_at(start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_past_the_limit_is_refused_and_not_cut_short() {
        let error = read_small("/dev/zero".as_ref()).map(drop).unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }
}
