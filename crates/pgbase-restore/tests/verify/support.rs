//! Backups to damage, and ways to damage them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use pgbase_format::{WalRange, WalSegmentSize, manifest};
use pgbase_restore::{Problem, Verify, VerifyError};
use pgbase_testkit::{Cluster, Postgres, RunCommand, Scratch, clean_command};

pub const SEGMENT: u64 = 1 << 20;

pub fn start(postgres: &Postgres) -> Cluster {
    postgres.cluster().initdb_arg("--wal-segsize=1").setting("wal_keep_size", "1GB").start()
}

/// A backup in a directory of its own.
pub struct Copy {
    pub path: PathBuf,
    pub scratch: Scratch,
}

impl Copy {
    pub fn take(cluster: &Cluster, flags: &str) -> Self {
        let scratch = Scratch::new();
        let path = scratch.join("backup");
        let mut command = cluster.command("pg_basebackup");
        command.args(["-N", "-c", "fast", "-D"]).arg(&path).args(flags.split_whitespace()).run();
        Self { path, scratch }
    }

    /// A copy made of hard links, so its files are changed only by [`edit`].
    pub fn twin(&self) -> Self {
        let scratch = Scratch::new();
        let path = scratch.join("backup");
        clean_command("cp").arg("-alL").args([&self.path, &path]).run();
        Self { path, scratch }
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    pub fn verify(&self) -> Verify {
        Verify::new(&self.path)
    }

    /// Runs a shell script in the backup's directory.
    pub fn sh(&self, script: &str) {
        clean_command("sh").args(["-ec", script]).current_dir(&self.path).run();
    }

    pub fn wal_ranges(&self) -> Vec<WalRange> {
        let file = fs::File::open(self.join("backup_manifest")).unwrap();
        manifest::read::<pgbase_format::Error>(file, |_| Ok(())).unwrap().wal_ranges().to_vec()
    }

    /// The name of the first segment that is needed, and the offset of a byte that a CRC covers.
    pub fn first_record(&self) -> (String, usize) {
        let range = *self.wal_ranges().last().unwrap();
        let segment = range.segments(WalSegmentSize::new(SEGMENT).unwrap()).next().unwrap();
        (segment.to_string(), (range.start.0 % SEGMENT) as usize + 4)
    }
}

pub fn edit(path: PathBuf, change: impl FnOnce(&mut Vec<u8>)) {
    let mut contents = fs::read(&path).unwrap();
    change(&mut contents);
    fs::remove_file(&path).unwrap();
    fs::write(path, contents).unwrap();
}

pub fn find(haystack: &[u8], needle: &[u8]) -> usize {
    haystack.windows(needle.len()).position(|window| window == needle).unwrap()
}

#[track_caller]
pub fn problems(verify: Verify) -> Vec<Problem> {
    let error = verify.run().expect_err("the backup should have failed");
    let unsound = error.downcast_ref::<VerifyError>().unwrap_or_else(|| panic!("{error}"));
    unsound.problems().to_vec()
}

/// Each problem's kind and path, such as `Missing base/1/112`.
#[track_caller]
pub fn findings(verify: Verify) -> Vec<String> {
    let describe = |problem: &Problem| {
        let kind: String =
            format!("{problem:?}").chars().take_while(|c| c.is_alphabetic()).collect();
        problem.path().map_or(kind.clone(), |path| format!("{kind} {}", path.display()))
    };
    problems(verify).iter().map(describe).collect()
}

pub const MARK: &[u8] = b"the contents of a file that tests damage";

/// Backups of one cluster, which has a tablespace and the file `marked`.
pub struct Shared {
    pub cluster: Cluster,
    pub plain: Copy,
    pub tar: Copy,
    /// The tablespace's OID, and the path of a table in it.
    pub oid: String,
    pub in_tablespace: String,
}

pub fn shared() -> Option<&'static Shared> {
    static SHARED: OnceLock<Shared> = OnceLock::new();
    let postgres = Postgres::at_least(18)?;
    Some(SHARED.get_or_init(|| {
        let cluster = start(&postgres);
        let location = cluster.create_tablespace("space");
        cluster.create_noise_table("noise", "space", 600);
        cluster.write_file("marked", MARK);
        let mapped = Box::leak(Box::new(Scratch::new())).join("space");
        Shared {
            plain: Copy::take(&cluster, &format!("-T {}={}", location.display(), mapped.display())),
            tar: Copy::take(&cluster, "-Ft"),
            oid: cluster.sql("SELECT oid FROM pg_tablespace WHERE spcname = 'space'"),
            in_tablespace: cluster.sql("SELECT pg_relation_filepath('noise')"),
            cluster,
        }
    }))
}

impl Shared {
    /// Whether `pg_verifybackup` passes the backup.
    pub fn stock_passes(&self, copy: &Copy, flags: &str) -> bool {
        let mut command = self.cluster.command("pg_verifybackup");
        command.args(flags.split_whitespace()).arg(&copy.path).try_run().is_ok()
    }
}
