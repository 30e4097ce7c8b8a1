//! A repository's WAL archive, fed by a real server and judged by recovery.

mod bucket;
mod get;
mod push;
mod receiving;
mod recovery;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use pgbase::repo::WalArchiveProblem;
use pgbase::{CancelToken, Context, DirectoryStorage, Repository};
use pgbase_testkit::{Cluster, Postgres, RunCommand, Scratch, give_to_server};

use crate::fixtures::roomy;
use crate::program::{Launch, assert_names, backup, pgbase};
use crate::receivewal::write_wal;

const ABSENT: i32 = 1;
const FAILED: i32 = 200;

/// The WAL of a stopped cluster, and a backup from before it.
struct Recording {
    postgres: Postgres,
    scratch: Scratch,
    /// Whole and consecutive, in two of the archive's directories. Each adds a row to the table `t`.
    segments: Vec<String>,
}

fn recording() -> Option<&'static Recording> {
    static RECORDING: OnceLock<Recording> = OnceLock::new();
    let postgres = Postgres::newest()?;
    Some(RECORDING.get_or_init(|| {
        let (mut cluster, scratch) = (roomy(&postgres).start(), Scratch::new());
        cluster.stop();
        let mut reset = postgres.server_command("pg_resetwal");
        reset.args(["-l", "000000010000000000000FF8"]).arg(cluster.data_dir()).run();
        cluster.start();
        cluster.sql("CREATE TABLE t (n int)");
        backup(cluster.port(), "-D").arg(scratch.join("backup")).succeeds();
        let segments: Vec<_> = (0..12).map(|_| add_row_and_switch(&cluster)).collect();
        assert_ne!(segments[0][..16], segments[11][..16]);
        cluster.stop();
        copy(&cluster.data_dir().join("pg_wal"), &scratch.join("wal"));
        fs::remove_dir_all(scratch.join("wal/archive_status")).unwrap();
        Recording { postgres, scratch, segments }
    }))
}

impl Recording {
    fn path(&self, index: usize) -> PathBuf {
        self.scratch.join("wal").join(&self.segments[index])
    }

    fn bytes(&self, index: usize) -> Vec<u8> {
        fs::read(self.path(index)).unwrap()
    }

    /// A `pg_wal` in which these segments wait for the archiver.
    fn backlog(&self, scratch: &Scratch, indexes: std::ops::Range<usize>) -> PathBuf {
        let directory = scratch.join("pg_wal");
        fs::create_dir_all(directory.join("archive_status")).unwrap();
        for index in indexes {
            let name = &self.segments[index];
            fs::copy(self.path(index), directory.join(name)).unwrap();
            fs::write(directory.join(format!("archive_status/{name}.ready")), "").unwrap();
        }
        directory
    }
}

/// Returns the name of the segment that has the row.
fn add_row_and_switch(cluster: &Cluster) -> String {
    cluster.sql("INSERT INTO t VALUES (1)");
    write_wal(cluster, 20);
    cluster.sql("SELECT pg_walfile_name(pg_switch_wal())")
}

fn copy(from: &Path, to: &Path) {
    Command::new("cp").arg("-RPp").args([from, to]).run();
}

/// The names of all files below `directory`, in order.
fn files_below(directory: &Path) -> Vec<String> {
    let found = Command::new("find").arg(directory).args(["-type", "f", "-printf", "%P\n"]).run();
    let mut names: Vec<_> = found.lines().map(String::from).collect();
    names.sort();
    names
}

/// The command, in a place that a server can reach.
pub fn program_for_servers() -> PathBuf {
    static COPY: OnceLock<Scratch> = OnceLock::new();
    let place = COPY.get_or_init(|| {
        let scratch = Scratch::new();
        Command::new("cp").arg(env!("CARGO_BIN_EXE_pgbase")).arg(scratch.path()).run();
        Command::new("chmod").arg("755").arg(scratch.join("pgbase")).run();
        scratch
    });
    place.join("pgbase")
}

/// A repository in a directory that belongs to the servers' user.
struct Archive {
    scratch: Scratch,
    root: PathBuf,
}

impl Archive {
    fn new(flags: &str) -> Self {
        let scratch = Scratch::new();
        let archive = Self { root: scratch.server_dir("repo"), scratch };
        archive.command(&format!("init {flags}")).succeeds();
        archive
    }

    fn holding(recording: &Recording, indexes: impl IntoIterator<Item = usize>) -> Self {
        let archive = Self::new("");
        for index in indexes {
            archive.push(&recording.path(index)).succeeds();
        }
        archive
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = pgbase(&format!("repo {arguments} --repo"));
        command.arg(&self.root);
        command
    }

    fn push(&self, path: &Path) -> Command {
        let mut command = self.command("wal-push");
        command.arg(path);
        command
    }

    #[track_caller]
    fn get(&self, name: &str, flags: &str) -> Vec<u8> {
        let path = self.scratch.join("fetched");
        self.command(&format!("wal-get {flags}")).arg(name).arg(&path).succeeds();
        let bytes = fs::read(&path).unwrap();
        fs::remove_file(path).unwrap();
        bytes
    }

    /// Expects `wal-get` to end with `status`, to say each of `words`, and to write nothing.
    #[track_caller]
    fn refuses(&self, name: &str, flags: &str, status: i32, words: &[&str]) {
        let (output, mut get) = (Scratch::new(), self.command(&format!("wal-get {flags}")));
        let (ended, message) = get.arg(name).arg(output.join("file")).launch().finish();
        assert_eq!(ended.code(), Some(status), "{name}: {message}");
        assert_names(&message, words);
        assert_eq!(files_below(output.path()), [""; 0]);
    }

    /// The one object whose name starts with `name` and a dot, or is `name`.
    #[track_caller]
    fn object(&self, name: &str) -> PathBuf {
        let directory = self.root.join("wal").join(&name[..16]);
        let mut found = files_below(&directory);
        found.retain(|it| it.starts_with(name) && !it[name.len()..].contains(".partial"));
        assert_eq!(found.len(), 1, "{found:?}");
        directory.join(&found[0])
    }

    fn open(&self) -> Repository {
        Repository::open(DirectoryStorage::new(&self.root), &CancelToken::new()).unwrap()
    }

    fn problems(&self) -> Vec<WalArchiveProblem> {
        self.open().verify_wal(&Context::new()).unwrap().problems().to_vec()
    }

    /// The setting by which a server runs `wal-push` or `wal-get`.
    fn setting(&self, arguments: &str) -> String {
        let (program, root) = (program_for_servers(), self.root.display());
        format!("{} repo {arguments} --repo {root}", program.display())
    }

    /// A copy of `backup` that recovers from this archive, with `settings`.
    fn restore(&self, backup: &Path, scratch: &Scratch, settings: &str) -> PathBuf {
        let (data, command) = (scratch.join("data"), self.setting("wal-get %f %p"));
        copy(backup, &data);
        let settings = format!("restore_command = '{command}'\narchive_mode = off\n{settings}\n");
        fs::write(data.join("postgresql.auto.conf"), settings).unwrap();
        fs::write(data.join("recovery.signal"), "").unwrap();
        give_to_server(&data);
        data
    }
}

#[track_caller]
fn rows_after_recovery(postgres: &Postgres, data: &Path) -> String {
    let server = postgres.boot(data);
    pgbase_testkit::wait_until("recovery ends", || {
        server.try_sql("SELECT pg_is_in_recovery()").as_deref() == Ok("f")
    });
    server.sql("SELECT count(*) FROM t")
}

fn flip(path: &Path, offset: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[offset] ^= 1;
    fs::write(path, bytes).unwrap();
}
