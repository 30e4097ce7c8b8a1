//! `postmaster.pid`, which ties a data directory to the server that runs in it.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use pgbase_core::Result;
use pgbase_core::names::as_path;
use pgbase_format::{ClusterState, ControlFile};

use crate::data_dir::DataDir;
use crate::server::Identity;

const NAME: &str = "postmaster.pid";

pub(crate) fn inode(status: &Metadata) -> (u64, u64) {
    (status.dev(), status.ino())
}

pub(crate) struct LockFile(pub Vec<u8>);

impl LockFile {
    pub fn read(data_dir: &DataDir) -> Result<Self> {
        let bytes = data_dir.read_small(NAME.as_bytes())?;
        bytes.map(Self).ok_or_else(|| data_dir.wrong("it has no postmaster.pid"))
    }

    /// The data directory, as the server knows it.
    pub fn directory(&self) -> &Path {
        as_path(self.line(1))
    }

    fn line(&self, index: usize) -> &[u8] {
        self.0.split(|&byte| byte == b'\n').nth(index).unwrap_or_default()
    }

    fn number(&self, index: usize) -> Option<i64> {
        str::from_utf8(self.line(index)).ok()?.trim().parse().ok()
    }

    /// Fails unless `server` runs in `data_dir`, where this file and `control` are from. Its standbys
    /// and copies share its system identifier, so the proof is this file. `servers` is the server's
    /// own, if the role may read that.
    pub fn prove_home_of(
        &self,
        server: &Identity,
        servers: Option<Vec<u8>>,
        data_dir: &DataDir,
        control: &ControlFile,
    ) -> Result<()> {
        let written = data_dir.status(NAME.as_bytes())?.map(|status| status.mtime);
        // The server notes its start time after it creates the file, and before it marks it ready.
        let started_then = self.number(2).zip(written).is_some_and(|(created, written)| {
            (created..=written.saturating_add(1)).contains(&server.started)
        });
        let in_recovery = control.state() != ClusterState::InProduction;
        let faults = [
            (control.system_identifier() != server.system_identifier, "it is of another cluster"),
            (!started_then, "its postmaster.pid has another start time"),
            (self.number(3) != Some(server.port.into()), "its postmaster.pid has another port"),
            (
                servers.is_some_and(|servers| servers != self.0),
                "its postmaster.pid differs from the server's",
            ),
            (
                data_dir.local_path().is_some_and(|here| self.is_copied_to(here)),
                "it is a copy of the directory that its postmaster.pid names",
            ),
            (in_recovery != server.is_standby, "only one of the two is a standby"),
        ];
        faults.into_iter().find(|fault| fault.0).map_or(Ok(()), |it| Err(data_dir.wrong(it.1)))
    }

    fn is_copied_to(&self, here: &Path) -> bool {
        let inode_of = |path: &Path| path.metadata().ok().as_ref().map(inode);
        let original = self.directory().join(NAME);
        inode_of(self.directory()) != inode_of(here)
            && original.metadata().is_ok_and(|it| it.is_file() && it.len() == self.0.len() as u64)
            && fs::read(original).is_ok_and(|other| other == self.0)
    }
}
