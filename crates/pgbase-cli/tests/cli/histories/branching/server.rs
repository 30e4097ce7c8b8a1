//! A primary or a standby in a history.

use std::fs;
use std::path::{Path, PathBuf};

use pgbase_format::Lsn;
use pgbase_testkit::{Cluster, Scratch, SqlClient};

/// The first OID, and file name, of what a user creates.
const FIRST_USER_OID: u32 = 16384;

pub struct Server {
    pub cluster: Cluster,
    /// How many of the backups in its past began before its own WAL summaries do.
    pub unsummarized: usize,
    /// How many began before its last crash.
    pub before_crash: usize,
    /// How many began before a crash whose end a restart has made it forget.
    pub before_forgotten_crash: usize,
    /// Where a restored server lives. After the cluster, so that it stops first.
    _home: Option<Scratch>,
}

impl Server {
    pub fn new(cluster: Cluster, unsummarized: usize, home: Option<Scratch>) -> Self {
        Self { cluster, unsummarized, before_crash: 0, before_forgotten_crash: 0, _home: home }
    }

    /// Whether it was first started in a backup, as a standby is too.
    pub fn was_restored(&self) -> bool {
        self.cluster.data_dir().join("backup_label.old").exists()
    }

    pub fn sql(&self) -> SqlClient {
        SqlClient::connect(&self.cluster, "postgres")
    }

    pub fn wal_position(&self) -> Lsn {
        self.sql().text("SELECT pg_current_wal_insert_lsn()").parse().unwrap()
    }

    /// Whether its timeline, which must not be the first, starts at the start of a WAL page.
    pub fn timeline_starts_a_page(&self) -> bool {
        let timeline = self.sql().text("SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)");
        let path = self.cluster.data_dir().join(format!("pg_wal/{timeline}.history"));
        let history = fs::read_to_string(path).unwrap();
        let start: Lsn = history.rsplit('\t').nth(1).unwrap().parse().unwrap();
        start.0.is_multiple_of(8192)
    }

    /// Waits until this standby has replayed all that `primary` has done.
    pub fn catch_up_with(&self, primary: &Self) {
        // A commit flushes the WAL up to the end of a record.
        let mark = primary.sql().text("SELECT pg_logical_emit_message(true, '', '')");
        self.sql().wait_for(&format!("SELECT pg_last_wal_replay_lsn() > '{mark}'"));
    }

    pub fn promote(&self) {
        let mut client = self.sql();
        client.rows("SELECT pg_promote(wait => false)");
        client.wait_for("SELECT NOT pg_is_in_recovery()");
    }

    /// Makes a restartpoint of this standby after all that `primary` has done. A backup of a standby
    /// starts at the last one, and needs no WAL beyond what the standby has written to its files.
    pub fn settle_with(&self, primary: &Self) {
        primary.sql().rows("CHECKPOINT");
        self.catch_up_with(primary);
        self.sql().rows("CHECKPOINT");
    }

    /// The OID of each tablespace outside the data directory, with its location.
    pub fn linked_tablespaces(&self) -> Vec<(String, PathBuf)> {
        links(self.cluster.data_dir())
    }

    pub fn has_tablespaces(&self) -> bool {
        !entries(&self.cluster.data_dir().join("pg_tblspc")).is_empty()
    }

    /// The directories of its databases, in each tablespace.
    pub fn database_directories(&self) -> Vec<PathBuf> {
        let data = self.cluster.data_dir();
        let mut parents = vec![data.join("base")];
        parents.extend(entries(&data.join("pg_tblspc")).iter().flat_map(|space| entries(space)));
        parents.iter().flat_map(|parent| entries(parent)).collect()
    }

    /// Files that a backup reads, and that a history changes or drops: those of logged relations
    /// that it made, and one of each database.
    pub fn files_to_hold_at(&self) -> Vec<PathBuf> {
        let is_wanted = |file: &PathBuf| {
            let name = file.file_name().unwrap().to_str().unwrap();
            let number = name.split('_').next().unwrap();
            let is_logged = !file.with_file_name(format!("{number}_init")).exists();
            let is_ours = number.parse().is_ok_and(|oid: u32| oid >= FIRST_USER_OID);
            // A dropped relation's file stays, empty, until the next checkpoint.
            let has_data = file.metadata().is_ok_and(|status| status.len() > 0);
            (name == "PG_VERSION" || is_ours) && is_logged && has_data
        };
        self.database_directories().iter().flat_map(|it| entries(it)).filter(is_wanted).collect()
    }
}

/// The name and the target of each link in a data directory's `pg_tblspc`.
pub fn links(data: &Path) -> Vec<(String, PathBuf)> {
    let link = |path: PathBuf| Some((path.file_name()?.to_str()?.into(), path.read_link().ok()?));
    entries(&data.join("pg_tblspc")).into_iter().filter_map(link).collect()
}

/// What a directory holds, by name.
pub fn entries(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap_or_else(|why| panic!("{directory:?}: {why}"));
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}
