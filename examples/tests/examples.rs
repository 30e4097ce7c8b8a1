//! Runs the examples as a user would, and has the stock tools judge what they make.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use pgbase_testkit::{
    Cluster, FileSystem, Mount, Postgres, RunCommand, S3Server, Scratch, clean_command, noise,
    require_program, skip, wait_until,
};

const TABLE: &str = "noise";

/// Cargo has no variable for this, but puts `examples` beside the tests' `deps`.
fn path_of(example: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    test.ancestors().nth(2).unwrap().join("examples").join(example)
}

fn example(name: &str) -> Command {
    assert!(path_of(name).exists(), "run `cargo build --workspace --examples` first");
    clean_command(path_of(name))
}

/// A server whose table no test changes.
fn server() -> Option<&'static Cluster> {
    static SERVER: LazyLock<Option<Cluster>> = LazyLock::new(|| {
        let cluster = Postgres::newest()?
            .cluster()
            .initdb_arg("--wal-segsize=1")
            .setting("archive_mode", "on")
            .setting("archive_command", "true")
            .hba("host all exporter 127.0.0.1/32 scram-sha-256")
            .setting("password_encryption", "scram-sha-256")
            .start();
        cluster.create_noise_table(TABLE, "pg_default", 3000);
        cluster.sql("CREATE ROLE exporter SUPERUSER LOGIN PASSWORD 'secret'");
        Some(cluster)
    });
    SERVER.as_ref()
}

#[track_caller]
fn assert_restores(backup: &Path, source: &Cluster) -> Cluster {
    source.postgres().verify_backup(backup).unwrap();
    let restored = source.postgres().boot(backup);
    assert_eq!(restored.table_digest(TABLE), source.table_digest(TABLE));
    restored
}

#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let complaint = command.try_run().unwrap_err();
    assert!(complaint.contains(cause), "{complaint}");
}

#[test]
fn backup_restores() {
    let Some(server) = server() else { return };
    let scratch = Scratch::new();
    let backup = scratch.join("backup");
    example("backup").arg(server.conninfo()).arg(&backup).run();
    assert_eq!(assert_restores(&backup, server).sql("SHOW archive_mode"), "on");
}

#[test]
fn custom_stage_turns_archiving_off() {
    let Some(server) = server() else { return };
    let scratch = Scratch::new();
    let backup = scratch.join("backup");
    example("custom_stage").arg(server.conninfo()).arg(&backup).run();
    assert_eq!(assert_restores(&backup, server).sql("SHOW archive_mode"), "off");
}

#[test]
fn content_store_shares_files_restores_and_notices_damage() {
    let Some(server) = server() else { return };
    let scratch = Scratch::new();
    let store = scratch.join("store");
    let command = |action, name| {
        let mut command = example("content_store");
        command.arg(action).arg(&store).arg(name);
        command
    };
    let objects = || fs::read_dir(store.join("objects")).unwrap().count();

    command("save", "one").arg(server.conninfo()).run();
    let first = objects();
    command("save", "two").arg(server.conninfo()).run();
    assert!(objects() < first + first / 4, "{first} objects became {}", objects());

    command("restore", "two").arg(scratch.join("restored")).run();
    assert_restores(&scratch.join("restored"), server);

    let keyed = scratch.join("restored-with-key");
    command("restore", "one").arg(&keyed).run();
    fs::write(keyed.join("server.key"), "private").unwrap();
    command("merge", "three").arg(&keyed).run();
    command("restore", "three").arg(scratch.join("merged")).run();
    assert!(!scratch.join("merged/server.key").exists());
    assert_restores(&scratch.join("merged"), server);

    let hash = clean_command("sha256sum").arg(server.data_dir().join("PG_VERSION")).run();
    fs::write(store.join("objects").join(&hash[..64]), "99\n").unwrap();
    assert_fails(command("restore", "one").arg(scratch.join("damaged")), "PG_VERSION");
    assert!(!scratch.join("damaged").exists());
}

#[test]
fn custom_storage_conforms_restores_and_notices_damage() {
    let Some(server) = server() else { return };
    let (share, scratch) = (Scratch::new(), Scratch::new());
    let command = |action| {
        let mut command = example("custom_storage");
        command.arg(action).arg(share.path());
        command
    };
    command("check").run();
    command("save").arg("db/monday").arg(server.conninfo()).run();
    assert_fails(command("save").arg("db/monday").arg(server.conninfo()), "NotEmpty");
    assert_eq!(fs::read_dir(share.path()).unwrap().count(), 3);
    command("restore").arg("db/monday").arg(scratch.join("restored")).run();
    assert_restores(&scratch.join("restored"), server);

    let archive = fs::File::options().write(true).open(share.join("db%2Fmonday%2Fbase.tar.object"));
    archive.unwrap().set_len(1 << 20).unwrap();
    assert_fails(command("restore").arg("db/monday").arg(scratch.join("damaged")), "Corrupt");
    assert!(!scratch.join("damaged").exists());
}

#[test]
fn bucket_chain_restores_the_newest_rows() {
    if !path_of("bucket_chain").exists() {
        return skip("this example needs object storage, which `--workspace` turns on");
    }
    let Some(postgres) = Postgres::at_least(17) else { return };
    let Some(s3) = S3Server::shared() else { return };
    let source = postgres.cluster().setting("summarize_wal", "on").start();
    source.create_noise_table(TABLE, "pg_default", 3000);
    let command = |action| {
        let mut command = example("bucket_chain");
        command.envs(S3Server::variables(s3.port())).arg(action);
        command
    };

    let mut urls = Vec::new();
    for _ in 0..3 {
        source.sql(&format!("INSERT INTO {TABLE} SELECT * FROM {TABLE} LIMIT 1"));
        urls.push(s3.prefix().url());
        command("save").arg(source.conninfo()).args(&urls).run();
    }

    let scratch = Scratch::new();
    let restored = scratch.join("restored");
    assert_fails(command("restore").arg(&restored).args(&urls[1..]), "Incremental");
    command("restore").arg(&restored).args(&urls).run();
    assert_restores(&restored, &source);
}

#[test]
fn recompress_keeps_the_archive_and_refuses_a_cut_one() {
    let Some(zstd) = require_program("zstd", "zstd") else { return };
    let scratch = Scratch::new();
    let run = |mut command: Command, arguments: &[&str]| {
        command.current_dir(scratch.path()).args(arguments).try_run()
    };
    fs::write(scratch.join("file"), noise(1, 3_000_000)).unwrap();
    run(clean_command("tar"), &["-cf", "a.tar", "file"]).unwrap();
    run(clean_command("gzip"), &["-k", "a.tar"]).unwrap();
    let archive = fs::read(scratch.join("a.tar")).unwrap();

    run(example("recompress"), &["a.tar.gz", "b.tar.zst", "zstd:1"]).unwrap();
    run(clean_command(&zstd), &["-d", "b.tar.zst"]).unwrap();
    assert!(fs::read(scratch.join("b.tar")).unwrap() == archive);

    fs::write(scratch.join("cut.tar"), &archive[..2_000_000]).unwrap();
    let complaint = run(example("recompress"), &["cut.tar", "c.tar.zst", "zstd:1"]).unwrap_err();
    assert!(complaint.contains("TruncatedTar"), "{complaint}");
}

#[test]
fn copy_to_file_writes_what_psql_does() {
    let Some(server) = server() else { return };
    let scratch = Scratch::new();
    let command = |password, query, name| {
        let mut command = example("copy_to_file");
        command.env("PGPASSWORD", password).arg(format!("127.0.0.1:{}", server.port()));
        command.args(["exporter", "postgres", query]).arg(scratch.join(name));
        command
    };

    let query = "SELECT n, md5(n::text) FROM generate_series(1, 100000) n";
    command("secret", query, "rows").run();
    let expected = server.sql(&format!("COPY ({query}) TO STDOUT (FORMAT csv)")) + "\n";
    assert!(fs::read_to_string(scratch.join("rows")).unwrap() == expected);

    assert_fails(&mut command("wrong", query, "refused"), "password authentication failed");
    let failing = "SELECT 1 / (9999 - n) FROM generate_series(1, 9999) n";
    assert_fails(&mut command("secret", failing, "failed"), "division by zero");
}

/// Copies a small tree within `directory`, and returns what the example printed.
fn clone_a_tree(directory: &Path) -> String {
    let (from, to) = (directory.join("from"), directory.join("to"));
    fs::create_dir_all(from.join("deep/empty")).unwrap();
    fs::write(from.join("deep/file"), noise(2, 1 << 20)).unwrap();
    symlink("deep/file", from.join("link")).unwrap();

    assert_fails(example("clone_tree").arg(&from).arg(from.join("inside")), "into itself");
    let output = example("clone_tree").arg(&from).arg(&to).run();
    clean_command("diff").args(["-r", "--no-dereference"]).args([from, to]).run();
    output
}

#[test]
fn clone_tree_copies_anywhere() {
    assert!(clone_a_tree(Scratch::new().path()).ends_with("of 1048576 bytes were cloned"));
}

#[test]
fn clone_tree_clones_on_xfs() {
    let Some(mount) = Mount::new(FileSystem::Xfs, 300) else { return };
    assert_eq!(clone_a_tree(mount.path()), "1048576 of 1048576 bytes were cloned");
}

#[test]
fn daemon_backs_up_expires_stops_and_recovers() {
    let Some(postgres) = Postgres::newest() else { return };
    // Without summaries every backup is a full one, so that there is soon one to expire.
    let server = postgres.cluster().initdb_arg("--wal-segsize=1").start();
    server.sql("CREATE TABLE t (n int)");
    let scratch = Scratch::new();
    let (repository, program) = (scratch.server_dir("repository"), scratch.join("daemon"));
    // The restored server runs it too, and may not be allowed into the build's directory.
    Command::new("cp").arg(example("daemon").get_program()).arg(&program).run();

    let log = scratch.join("log");
    let mut daemon = clean_command(&program);
    daemon.arg("run").arg(&repository).args([&server.conninfo(), "1s", "2"]);
    let mut daemon = Daemon(daemon.stdout(fs::File::create(&log).unwrap()).spawn().unwrap());
    wait_until("a backup expires", || {
        assert_eq!(daemon.0.try_wait().unwrap(), None);
        fs::read_to_string(&log).unwrap().contains("expired")
    });
    server.sql("INSERT INTO t VALUES (1)");
    let time = server.sql("SELECT now()");
    server.sql("DROP TABLE t");
    let end = server.sql("SELECT pg_current_wal_lsn()");
    server.wait_for(&format!("SELECT bool_or(write_lsn >= '{end}') FROM pg_stat_replication WHERE pid = (SELECT active_pid FROM pg_replication_slots WHERE slot_name = 'pgbase_daemon')"));
    Command::new("sh").args(["-c", &format!("kill -s TERM {}", daemon.0.id())]).run();
    assert!(daemon.0.wait().unwrap().success());
    assert!(!repository.join("leases").exists());

    let restored = scratch.server_dir("restored");
    clean_command(&program).arg("restore").args([&repository, &restored]).arg(time).run();
    let restored = postgres.boot(restored);
    restored.wait_for("SELECT NOT pg_is_in_recovery()");
    assert_eq!(restored.sql("SELECT n FROM t"), "1");
    assert!(include_str!("../daemon.rs").lines().count() <= 300);
}

/// Does not outlive a test that fails.
struct Daemon(std::process::Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
