//! What the release's command stored, opened by today's. `.ci/promises` builds this with the
//! release's testkit, and names the two commands.

use std::fs;
use std::path::Path;
use std::process::Command;

use pgbase_testkit::{Cluster, Postgres, Run, Scratch, clean_command, give_to_server};

const RELEASED: &str = "PGBASE_RELEASED";
const TODAY: &str = "PGBASE_TODAY";

/// A server, and the directory in which the commands run.
struct Site {
    source: Cluster,
    scratch: Scratch,
}

impl Site {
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
    let site = Site::new();
    let mapping = format!("-T {}={}", site.use_tablespace(), site.path("space"));
    site.run(RELEASED, &format!("backup -c fast -D plain {mapping}"));
    site.assert_restores("plain");
}

#[test]
fn a_chain_of_compressed_archives() {
    let site = Site::new();
    let location = site.use_tablespace();
    for flags in [
        "-Z zstd:1 -D full",
        "-Z lz4 -X fetch -i full/backup_manifest -D second",
        "-Z gzip:1 -i second/backup_manifest --mend-incremental -D third",
    ] {
        site.change();
        site.run(RELEASED, &format!("backup -c fast -Ft {flags}"));
    }
    for name in ["full", "second", "third"] {
        site.run(TODAY, &format!("verify {name}"));
    }
    let mapping = format!("-T {location}={}", site.path("space"));
    site.run(TODAY, &format!("combine {mapping} -o restored full second third"));
    site.assert_restores("restored");
}

#[test]
fn an_encrypted_backup_and_its_outline() {
    let site = Site::new();
    site.command("age-keygen", "-o key").run();
    let public = site.command("age-keygen", "-y key").run();
    let backup = format!("backup -c fast -Ft -Z zstd:1 --encrypt-to {public}");
    site.run(RELEASED, &format!("{backup} -D full"));
    site.change();
    // Without the secret key, only the outline can serve.
    site.run(TODAY, &format!("{backup} -i full -D second"));
    site.run(TODAY, "verify --identity key full");
    site.run(TODAY, "combine --identity key -o restored full second");
    site.assert_restores("restored");
}

#[test]
fn a_plain_chain_and_the_journal_of_a_combine_that_was_killed() {
    let site = Site::new();
    site.run(RELEASED, "backup -c fast -D full");
    site.change();
    site.run(RELEASED, "backup -c fast -i full/backup_manifest -D second");
    site.run(TODAY, "combine -o restored full second");
    site.assert_restores("restored");

    let table =
        site.path(&format!("full/{}", site.source.sql("SELECT pg_relation_filepath('noise')")));
    let kill = format!("-fqq -o /dev/null -P {table} -e inject=/write:signal=KILL");
    let combine = "combine --in-place full second";
    let released = std::env::var(RELEASED).unwrap();
    site.command("strace", &format!("{kill} {released} {combine}")).try_run().unwrap_err();
    let journal = fs::read(site.path("full/global/pg_control")).unwrap();
    assert!(journal.starts_with(b"pgbase in-place combine journal\n"));
    site.run(TODAY, combine);
    site.assert_restores("full");
}

#[test]
fn a_wal_directory() {
    let site = Site::new();
    let receive = |which, switch: bool| {
        site.change();
        let end = site.source.sql("SELECT pg_current_wal_flush_lsn()");
        site.source.sql(if switch { "SELECT pg_switch_wal()" } else { "CHECKPOINT" });
        site.run(which, &format!("receivewal -n -S archive -D wal -E {end}"));
    };
    site.source.sql("SELECT pg_create_physical_replication_slot('archive', true)");
    fs::create_dir(site.path("wal")).unwrap();
    site.run(RELEASED, "backup -c fast -X none -D restored");
    receive(RELEASED, false);
    let names = site.command("ls", "wal").run();
    assert!(names.ends_with(".partial"), "{names}");
    site.run(TODAY, "verify -w wal restored");
    receive(TODAY, true);

    give_to_server(site.path("wal"));
    let wal = site.path("wal");
    let restore = format!("restore_command = 'cp {wal}/%f %p || cp {wal}/%f.partial %p'\n");
    fs::write(site.path("restored/postgresql.auto.conf"), restore).unwrap();
    fs::write(site.path("restored/recovery.signal"), "").unwrap();
    let restored = site.source.postgres().boot(site.path("restored"));
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    assert_eq!(restored.table_digest("noise"), site.source.table_digest("noise"));
}
