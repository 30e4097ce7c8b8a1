//! What the release's command stored, opened by today's. `.ci/promises` builds this with the
//! release's testkit, and names the two commands.

use std::fs;
use std::path::Path;
use std::process::Command;

use pgbase_testkit::{Cluster, Postgres, Run, Scratch, clean_command, give_to_server};

const RELEASED: &str = "PGBASE_RELEASED";
const TODAY: &str = "PGBASE_TODAY";

/// A server, and the directory in which the commands run.
struct Fixture {
    source: Cluster,
    scratch: Scratch,
}

impl Fixture {
    fn new() -> Self {
        let builder = Postgres::at_least(17).unwrap().cluster().initdb_arg("--wal-segsize=1");
        let source = builder.setting("summarize_wal", "on").setting("wal_keep_size", "1GB").start();
        source.create_noise_table("noise", "pg_default", 500);
        // Hint bits would change every page, and an incremental backup would hold the whole file.
        source.sql("VACUUM FREEZE noise");
        Self { source, scratch: Scratch::new() }
    }

    /// Moves the table into a tablespace, and gives that one's location.
    fn use_tablespace(&self) -> String {
        let location = self.source.create_tablespace("space");
        self.source.sql("ALTER TABLE noise SET TABLESPACE space");
        location.display().to_string()
    }

    fn path(&self, name: &str) -> String {
        self.scratch.join(name).display().to_string()
    }

    fn change(&self) {
        self.source.sql("UPDATE noise SET id = id + 1000001 WHERE id % 1000001 < 20");
    }

    fn command(&self, program: impl AsRef<Path>, arguments: &str) -> Command {
        let mut command = clean_command(program.as_ref());
        command.current_dir(self.scratch.path()).args(arguments.split_whitespace());
        command.env("PGHOST", "127.0.0.1").env("PGPORT", self.source.port().to_string());
        command.env("PGUSER", "postgres");
        command
    }

    #[track_caller]
    fn run(&self, which: &str, arguments: &str) {
        self.command(std::env::var(which).unwrap(), arguments).run();
    }

    #[track_caller]
    fn assert_restores(&self, name: &str) {
        self.run(TODAY, &format!("verify {name}"));
        self.source.postgres().verify_backup(self.path(name)).unwrap();
        let restored = self.source.postgres().boot(self.path(name));
        assert_eq!(restored.table_digest("noise"), self.source.table_digest("noise"));
    }
}

#[test]
fn a_plain_backup() {
    let fixture = Fixture::new();
    let mapping = format!("-T {}={}", fixture.use_tablespace(), fixture.path("space"));
    fixture.run(RELEASED, &format!("backup -c fast -D plain {mapping}"));
    fixture.assert_restores("plain");
}

#[test]
fn a_chain_of_compressed_archives() {
    let fixture = Fixture::new();
    let location = fixture.use_tablespace();
    for flags in [
        "-Z zstd:1 -D full",
        "-Z lz4 -X fetch -i full/backup_manifest -D second",
        "-Z gzip:1 -i second/backup_manifest --mend-incremental -D third",
    ] {
        fixture.change();
        fixture.run(RELEASED, &format!("backup -c fast -Ft {flags}"));
    }
    for name in ["full", "second", "third"] {
        fixture.run(TODAY, &format!("verify {name}"));
    }
    let mapping = format!("-T {location}={}", fixture.path("space"));
    fixture.run(TODAY, &format!("combine {mapping} -o restored full second third"));
    fixture.assert_restores("restored");
}

#[test]
fn an_encrypted_backup_and_its_outline() {
    let fixture = Fixture::new();
    fixture.command("age-keygen", "-o key").run();
    let public = fixture.command("age-keygen", "-y key").run();
    let backup = format!("backup -c fast -Ft -Z zstd:1 --encrypt-to {public}");
    fixture.run(RELEASED, &format!("{backup} -D full"));
    fixture.change();
    // Without the secret key, only the outline can serve.
    fixture.run(TODAY, &format!("{backup} -i full -D second"));
    fixture.run(TODAY, "verify --identity key full");
    fixture.run(TODAY, "combine --identity key -o restored full second");
    fixture.assert_restores("restored");
}

#[test]
fn a_plain_chain_and_the_journal_of_a_combine_that_was_killed() {
    let fixture = Fixture::new();
    fixture.run(RELEASED, "backup -c fast -D full");
    fixture.change();
    fixture.run(RELEASED, "backup -c fast -i full/backup_manifest -D second");
    fixture.run(TODAY, "combine -o restored full second");
    fixture.assert_restores("restored");

    let table = fixture
        .path(&format!("full/{}", fixture.source.sql("SELECT pg_relation_filepath('noise')")));
    let kill = format!("-fqq -o /dev/null -P {table} -e inject=/write:signal=KILL");
    let combine = "combine --in-place full second";
    let released = std::env::var(RELEASED).unwrap();
    fixture.command("strace", &format!("{kill} {released} {combine}")).try_run().unwrap_err();
    let journal = fs::read(fixture.path("full/global/pg_control")).unwrap();
    assert!(journal.starts_with(b"pgbase in-place combine journal\n"));
    fixture.run(TODAY, combine);
    fixture.assert_restores("full");
}

#[test]
fn a_wal_directory() {
    let fixture = Fixture::new();
    let receive = |which, switch: bool| {
        fixture.change();
        let end = fixture.source.sql("SELECT pg_current_wal_flush_lsn()");
        fixture.source.sql(if switch { "SELECT pg_switch_wal()" } else { "CHECKPOINT" });
        fixture.run(which, &format!("receivewal -n -S archive -D wal -E {end}"));
    };
    fixture.source.sql("SELECT pg_create_physical_replication_slot('archive', true)");
    fs::create_dir(fixture.path("wal")).unwrap();
    fixture.run(RELEASED, "backup -c fast -X none -D restored");
    receive(RELEASED, false);
    let names = fixture.command("ls", "wal").run();
    assert!(names.ends_with(".partial"), "{names}");
    fixture.run(TODAY, "verify -w wal restored");
    receive(TODAY, true);

    give_to_server(fixture.path("wal"));
    let wal = fixture.path("wal");
    let restore = format!("restore_command = 'cp {wal}/%f %p || cp {wal}/%f.partial %p'\n");
    fs::write(fixture.path("restored/postgresql.auto.conf"), restore).unwrap();
    fs::write(fixture.path("restored/recovery.signal"), "").unwrap();
    let restored = fixture.source.postgres().boot(fixture.path("restored"));
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    assert_eq!(restored.table_digest("noise"), fixture.source.table_digest("noise"));
}
