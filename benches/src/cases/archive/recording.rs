//! The WAL that the archive's cases move, and the directories in which a server would ask for it.

use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use pgbase_testkit::{Cluster, Postgres, RunCommand, Scratch, give_to_server};

use crate::bench::Bench;
use crate::{Result, disk, pgbackrest};

pub const SEGMENT_BYTES: u64 = 16 << 20;
/// The cluster's WAL starts in this 4 GiB, which leaves room for 100,000 segments before it.
pub const FIRST_LOG: u32 = 400;

/// About 15 MiB of WAL, which zstd brings to a quarter.
const LOAD: &str = "TRUNCATE t; INSERT INTO t \
    SELECT n, n % 1000, md5(n::text), clock_timestamp(), repeat('x', 60) \
    FROM generate_series(1, 88000) n";

/// A running cluster with its WAL since a backup.
pub struct Recording {
    pub cluster: Cluster,
    pub segments: Vec<String>,
    /// Where the last commit ends.
    pub end: String,
    pub scratch: Scratch,
}

impl Recording {
    pub fn new(bench: &Bench, count: u32) -> Result<Rc<Self>> {
        let (postgres, scratch) =
            (Postgres::find(pgbackrest::SERVER)?, Scratch::inside(bench.work_dir()));
        let builder = postgres.cluster().data_dir(scratch.join("source"));
        let mut cluster = builder.setting("wal_keep_size", "1TB").start();
        cluster.stop();
        let mut reset = postgres.server_command("pg_resetwal");
        reset.args(["-l", &format!("00000001{FIRST_LOG:08X}00000000")]);
        reset.arg(cluster.data_dir()).try_run()?;
        cluster.start();
        cluster
            .try_sql("CREATE TABLE t (n int, kind int, digest text, at timestamptz, rest text)")?;
        let mut backup = cluster.command("pg_basebackup");
        backup.args(["-c", "fast", "-N", "-D"]).arg(scratch.join("backup")).try_run()?;

        let (mut segments, mut end) = (Vec::new(), String::new());
        for _ in 0..count {
            cluster.try_sql(LOAD)?;
            end = cluster.try_sql("SELECT pg_current_wal_insert_lsn()")?;
            segments.push(cluster.try_sql("SELECT pg_walfile_name(pg_switch_wal())")?);
        }
        Ok(Rc::new(Self { cluster, segments, end, scratch }))
    }

    pub fn bytes(&self) -> u64 {
        self.segments.len() as u64 * SEGMENT_BYTES
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.cluster.data_dir().join("pg_wal").join(name)
    }

    /// The data directory in which the timed commands run.
    pub fn stage(&self) -> PathBuf {
        self.scratch.join("stage")
    }

    /// Makes the stage anew, with as much of a cluster as an archiver looks at.
    pub fn clear_stage(&self) -> Result<()> {
        let stage = self.stage();
        disk::remove(&stage)?;
        fs::create_dir_all(stage.join("pg_wal/archive_status"))?;
        fs::create_dir(stage.join("global"))?;
        fs::copy(
            self.cluster.data_dir().join("global/pg_control"),
            stage.join("global/pg_control"),
        )?;
        Ok(())
    }

    /// Puts the segments on a new stage, and with `are_ready` marks them all as waiting.
    pub fn stage_segments(&self, are_ready: bool) -> Result<()> {
        self.clear_stage()?;
        let wal = self.stage().join("pg_wal");
        for name in &self.segments {
            fs::hard_link(self.path(name), wal.join(name))?;
            if are_ready {
                fs::write(wal.join(format!("archive_status/{name}.ready")), "")?;
            }
        }
        disk::warm(&wal)
    }

    /// Makes the stage a copy of the backup that is to recover.
    pub fn stage_backup(&self) -> Result<()> {
        let stage = self.stage();
        disk::remove(&stage)?;
        let mut copy = std::process::Command::new("cp");
        copy.arg("-a").arg(self.scratch.join("backup")).arg(&stage).try_run()?;
        fs::write(stage.join("recovery.signal"), "")?;
        give_to_server(stage);
        Ok(())
    }

    /// Fails unless `fetched` has the bytes of the last segment.
    pub fn require_last(&self, fetched: &Path) -> Result<()> {
        let last = self.segments.last().ok_or("there is no segment")?;
        if fs::read(fetched)? != fs::read(self.path(last))? {
            return Err(format!("{last} differs from the server's").into());
        }
        Ok(())
    }
}
