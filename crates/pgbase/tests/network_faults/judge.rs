//! Where a backup goes, and whether what it left there restores.

use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase::*;
use pgbase_testkit::{Cluster, RunCommand, Scratch, Unpacked};

use crate::fixtures::{outcome, unsynced};

pub struct Output {
    scratch: Scratch,
    format: BackupFormat,
}

impl Output {
    pub fn new(format: BackupFormat) -> Self {
        Self { scratch: Scratch::new(), format }
    }

    pub fn format(&self) -> BackupFormat {
        self.format
    }

    pub fn data(&self) -> PathBuf {
        self.scratch.join("data")
    }

    pub fn backup(&self, source: impl Source + 'static, tablespace: Option<&Path>) -> Backup {
        if self.format == BackupFormat::Tar {
            return Backup::new(
                source,
                TarTarget::new(DirectoryStore::new(self.data()).disk(unsynced())),
            );
        }
        let mut target = DirectoryTarget::new(self.data()).disk(unsynced());
        if let Some(location) = tablespace {
            target = target.map_tablespace(
                TablespaceMapping::new(location, self.scratch.join("moved")).unwrap(),
            );
        }
        Backup::new(source, target)
    }

    #[track_caller]
    pub fn assert_absent(&self) {
        assert_eq!(self.scratch.path().read_dir().unwrap().count(), 0, "something was left");
    }

    /// The task must fail with these words, and leave nothing.
    #[track_caller]
    pub fn assert_fails(&self, task: Task<BackupReport>, words: &str) {
        let message = outcome(task).unwrap_err().to_string();
        assert!(message.contains(words), "{words:?} in: {message}");
        self.assert_absent();
    }

    /// Has the stock tools verify it, and looks at what no manifest covers. `boot` also starts it.
    #[track_caller]
    pub fn assert_restores(&self, source: &Cluster, boot: bool) {
        let (postgres, plain) = (source.postgres(), self.data());
        let unpacked = (self.format == BackupFormat::Tar).then(|| Unpacked::new(&plain));
        let data = unpacked.as_ref().map_or(&*plain, Unpacked::data_dir);
        postgres.verify_backup(data).unwrap();
        assert_eq!(shape(data), shape(source.data_dir()));
        if boot {
            let restored = unpacked.map_or_else(|| postgres.boot(&plain), |it| it.boot(postgres));
            assert_eq!(restored.table_digest("noise"), source.table_digest("noise"));
        }
    }
}

/// Every directory, through links too, and every file that is not private, with their modes.
fn shape(data: &Path) -> Vec<String> {
    let mut find = Command::new("find");
    find.arg("-L").arg(data).args([
        "-ignore_readdir_race",
        "-mindepth",
        "1",
        "!",
        "-name",
        "backup_manifest",
    ]);
    let listing =
        find.args(["(", "-type", "d", "-o", "!", "-perm", "600", ")", "-printf", "%P %m\n"]).run();
    let mut lines: Vec<_> =
        listing.lines().filter(|line| !line.contains("pgsql_tmp")).map(String::from).collect();
    lines.sort();
    lines
}
