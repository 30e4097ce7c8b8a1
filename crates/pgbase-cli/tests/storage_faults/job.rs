//! One operation, with a directory of its own for all that it writes.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicUsize, Ordering};

use pgbase::Lsn;
use pgbase_testkit::{RunCommand, Scratch, clean_command, wait_until};

use crate::fixture::Fixture;
use crate::operation::{Operation, Work};
use crate::program::Launch;

/// How a run ended, and its standard error.
pub type Outcome = (ExitStatus, String);

pub struct Job {
    pub operation: Operation,
    pub fixture: &'static Fixture,
    pub home: Scratch,
    /// In `home`. Tablespaces go beside it, and so does the WAL of a local backup.
    pub output: PathBuf,
    slot: Option<String>,
}

impl Job {
    pub fn new(operation: Operation, fixture: &'static Fixture, place: &Path) -> Self {
        static SLOTS: AtomicUsize = AtomicUsize::new(0);
        let home = Scratch::inside(place);
        let mut job = Self { operation, fixture, output: home.join("output"), home, slot: None };
        if operation.work == Work::ReceiveWal {
            fs::create_dir(&job.output).unwrap();
            let slot = format!("copy_{}", SLOTS.fetch_add(1, Ordering::Relaxed));
            fixture
                .wal
                .server
                .sql(&format!("SELECT pg_copy_physical_replication_slot('held', '{slot}')"));
            job.slot = Some(slot);
        } else if matches!(operation.work, Work::InPlace | Work::Delta) {
            job.copy_full_backup();
        }
        job
    }

    fn copy_full_backup(&self) {
        let space = self.home.join("tablespace");
        for (name, to) in [("full", &self.output), ("full.0", &space)] {
            Command::new("cp").arg("-a").arg(self.fixture.backup(name)).arg(to).run();
        }
        let link = fs::read_dir(self.output.join("pg_tblspc")).unwrap().next().unwrap().unwrap();
        fs::remove_file(link.path()).unwrap();
        symlink(space, link.path()).unwrap();
    }

    /// The run's command, started by the programs in `wrapper`, if there are any.
    pub fn command(&self, wrapper: &str) -> Command {
        let mut words = wrapper.split_whitespace().chain([env!("CARGO_BIN_EXE_pgbase")]);
        let mut command = clean_command(words.next().unwrap());
        command.env_remove("DIO_WRITER_ENGINE").args(words).args(self.arguments());
        command.args(self.operation.flags.split_whitespace());
        command
    }

    pub fn run(&self, wrapper: &str) -> Outcome {
        self.command(wrapper).launch().finish()
    }

    fn arguments(&self) -> Vec<OsString> {
        let Fixture { source, tablespaces, wal, .. } = self.fixture;
        let words = |text: String| text.split(' ').map(OsString::from).collect::<Vec<_>>();
        let server = |port: u16| format!("-h 127.0.0.1 -p {port} -U postgres");
        let backup = |flags| words(format!("backup {} -c fast {flags} -D", server(source.port())));
        let inputs =
            |names: &[&str]| names.iter().map(|it| self.fixture.backup(it).into()).collect();
        let map = |number: usize, old: &Path| {
            let new = self.home.join(format!("new/parents/{number}"));
            OsString::from(format!("-T{}={}", old.display(), new.display()))
        };
        let map_source = || vec![map(0, &tablespaces[0]), map(1, &tablespaces[1])];
        let map_input =
            |number| map(number, &self.fixture.backup(&format!("incremental.{number}")));

        let (before, after): (_, Vec<OsString>) = match self.operation.work {
            Work::Plain => (backup("-Fp"), map_source()),
            Work::Tar => (backup("-Ft"), vec![]),
            Work::Local => {
                let from = vec!["--source-dir".into(), source.data_dir().into()];
                let wal = vec!["--waldir".into(), self.home.join("wal").into()];
                (backup("-Fp"), [map_source(), from, wal].concat())
            }
            Work::ReceiveWal => {
                let (server, last) = (server(wal.server.port()), Lsn(wal.end.0 - 1));
                let slot = self.slot();
                (words(format!("receivewal {server} -S {slot} -E {last} -D")), vec![])
            }
            Work::Combine => {
                let after = [vec![map_input(0), map_input(1)], inputs(&["full", "incremental"])];
                (words("combine -o".into()), after.concat())
            }
            Work::CombineArchives => {
                let after = [map_source(), inputs(&["full.tar", "incremental.tar"])];
                (words("combine -o".into()), after.concat())
            }
            Work::Extract => (
                words("extract -C".into()),
                [map_source(), inputs(&["whole.tar/base.tar"])].concat(),
            ),
            Work::Delta => {
                let (old, copy) = (tablespaces[0].display(), self.home.join("tablespace"));
                let kept = format!("-T{old}={}", copy.display());
                (backup("--delta"), vec![kept.into(), map(1, &tablespaces[1])])
            }
            Work::RepoRestore => {
                let from = vec!["--repo".into(), self.fixture.repository().into()];
                (words("repo restore -D".into()), [map_source(), from].concat())
            }
            Work::InPlace => {
                let kept = format!("-T{0}={0}", self.home.join("tablespace").display());
                let after = [vec![kept.into(), map_input(1)], inputs(&["incremental"])];
                (words("combine --in-place".into()), after.concat())
            }
        };
        [before, vec![self.output.clone().into()], after].concat()
    }

    pub fn slot(&self) -> &str {
        self.slot.as_ref().expect("the job receives WAL")
    }

    /// Waits until the server has heard the last of the run, and gives the position up to which it
    /// was told that WAL is flushed.
    pub fn reported_as_flushed(&self) -> Lsn {
        let slot = self.slot();
        let query = format!(
            "SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = '{slot}' AND NOT active"
        );
        let mut position = String::new();
        wait_until("the slot is free", || {
            position = self.fixture.wal.server.sql(&query);
            !position.is_empty()
        });
        position.parse().unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(slot) = &self.slot {
            let drop = format!("SELECT pg_drop_replication_slot('{slot}')");
            let _may_be_in_use_still = self.fixture.wal.server.try_sql(&drop);
        }
    }
}
