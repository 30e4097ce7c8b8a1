//! `pgbase combine` into archives, a stream or a standby, and without some files.

use std::fs::{self, File};
use std::process::Command;

use pgbase_testkit::{Cluster, Postgres, RunCommand, Unpacked};

use crate::fixtures::shelf::{Shelf, summarizing};
use crate::program::Launch;

const BY_INDEX: &str = "SET enable_seqscan = off; SET enable_bitmapscan = off;
                        SELECT count(*) FROM pgbench_accounts";

fn change(server: &Cluster) {
    server.sql("UPDATE pgbench_accounts SET filler = 'x' WHERE aid % 1000 = 0");
}

#[track_caller]
fn assert_same(copy: &Cluster, server: &Cluster, tables: &[&str]) {
    for table in tables {
        assert_eq!(copy.table_digest(table), server.table_digest(table), "{table}");
    }
    assert_eq!(copy.sql(BY_INDEX).lines().last(), Some("100000"));
}

/// The stock incremental backups of 17 leave visibility maps to be mended.
#[test]
fn chains_of_each_layout_become_archives_that_restore() {
    let Some(postgres) = Postgres::version(17) else { return };
    let server = summarizing(&postgres).setting("allow_in_place_tablespaces", "on").start();
    let (shelf, location) = (Shelf::new(&postgres), server.create_tablespace("space"));
    server.pgbench_init(1);
    server.sql("CREATE TABLESPACE inside LOCATION ''");
    server.create_noise_table("linked", "space", 300);
    server.create_noise_table("inside", "inside", 300);
    shelf.backup(&server, "-Ft -Z lz4 -D full").succeeds();
    change(&server);
    server.sql("DELETE FROM linked WHERE id = 1; DELETE FROM inside WHERE id = 1");
    let own = shelf.path("own-space");
    let mapping = format!("-T{}={}", location.display(), own.display());
    shelf.stock_backup(&server, &format!("-i full/backup_manifest -D plain {mapping}"));
    shelf.stock_backup(&server, "-i plain/backup_manifest -Ft -X fetch -D tar");

    let tables = ["pgbench_accounts", "linked", "inside"];
    let moved = format!("-T{}={}", own.display(), location.display());
    for (chain, name) in [(format!("full plain {moved}"), "one"), ("full plain tar".into(), "two")]
    {
        shelf.pgbase(&format!("combine -N {chain} -Ft -Z zstd -o {name}")).succeeds();
        shelf.pgbase(&format!("verify {name}")).succeeds();
        let unpacked = Unpacked::new(shelf.path(name));
        postgres.verify_backup(unpacked.data_dir()).unwrap();
        assert_same(&unpacked.boot(&postgres), &server, &tables);
    }

    // The result is a parent, and a chain by itself.
    shelf.backup(&server, "-i two -Ft -D next").succeeds();
    shelf.pgbase("combine two --exclude log -o out").fails_naming(&["tablespace mapping"]);
    for (chain, name) in [("two", "alone"), ("two next", "longer")] {
        let space = shelf.path(&format!("{name}-space"));
        let flags = format!("{chain} --exclude log -T{}={}", location.display(), space.display());
        assert_same(&shelf.restore(&flags, name), &server, &tables);
    }
    shelf.pgbase("combine two -o -").fails_naming(&["tablespace"]);
}

#[test]
fn a_chain_becomes_a_stream_or_a_standby_and_reports_in_json() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (server, shelf) = (summarizing(&postgres).start(), Shelf::new(&postgres));
    server.pgbench_init(1);
    server.write_file("notes.txt", "private");
    shelf.backup(&server, "-D full").succeeds();
    change(&server);
    shelf.backup(&server, "-i full -D next").succeeds();

    let stream = File::create(shelf.path("stream")).unwrap();
    let mut combine = shelf.pgbase("combine full next -Z gzip --exclude *.txt --json -o -");
    let said = combine.launch_into(stream).succeeds();
    let report: serde_json::Value = serde_json::from_str(said.lines().last().unwrap()).unwrap();
    assert_eq!((&report["event"], &report["durable"]), (&"report".into(), &false.into()));
    fs::create_dir(shelf.path("piped")).unwrap();
    Command::new("tar").args(["-xzf", "stream", "-C", "piped"]).current_dir(shelf.path("")).run();
    postgres.verify_backup(shelf.path("piped")).unwrap();
    assert!(!shelf.path("piped/notes.txt").exists());
    assert_same(&postgres.boot(shelf.path("piped")), &server, &["pgbench_accounts"]);

    let said = shelf.pgbase("combine -N full next --json -o plain").run();
    let plain: serde_json::Value = serde_json::from_str(said.lines().last().unwrap()).unwrap();
    assert!(plain["files"].as_u64() > report["files"].as_u64(), "{plain} {report}");

    let mut combine = shelf.pgbase("combine -N full next -R -o standby --primary-conninfo");
    combine.arg(server.conninfo()).succeeds();
    postgres.verify_backup(shelf.path("standby")).unwrap();
    let standby = postgres.boot(shelf.path("standby"));
    server.sql("CREATE TABLE later AS SELECT 1");
    standby.catch_up_with(&server);
    assert_eq!(standby.sql("TABLE later"), "1");
    shelf.pgbase("combine -N full next -R -o waiting").succeeds();
    assert_eq!(postgres.boot(shelf.path("waiting")).sql("SELECT pg_is_in_recovery()"), "t");

    shelf.pgbase("combine -n full next -Ft -o plain").fails_naming(&["not empty"]);
    shelf.pgbase("combine -n full next -R -o unused").succeeds();
    assert!(!shelf.path("unused").exists());

    let wal = fs::read_dir(shelf.path("next/pg_wal")).unwrap().map(|it| it.unwrap().path());
    let segment = wal.filter(|path| path.is_file()).min().unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    bytes[66] ^= 1;
    fs::write(segment, bytes).unwrap();
    shelf.pgbase("combine full next -Ft -o damaged").fails_naming(&["WAL"]);
    assert!(!shelf.path("damaged").exists());
}

#[test]
fn an_old_servers_lone_archive_is_repacked() {
    let Some(postgres) = Postgres::version(13) else { return };
    let (server, shelf) = (crate::fixtures::roomy(&postgres).start(), Shelf::new(&postgres));
    server.pgbench_init(1);
    for (name, wal) in [("fetched", "fetch"), ("streamed", "stream")] {
        shelf.stock_backup(&server, &format!("-Ft -z -R -X {wal} -D {name}"));
        shelf.pgbase(&format!("combine -N {name} -Ft -Z lz4 -o {name}-lz4")).succeeds();
        let unpacked = Unpacked::new(shelf.path(&format!("{name}-lz4")));
        postgres.verify_backup(unpacked.data_dir()).unwrap();
        assert_same(&unpacked.boot(&postgres), &server, &["pgbench_accounts"]);
    }
    shelf.backup(&server, "-Ft -X none -D bare").succeeds();
    let said = shelf.pgbase("combine -N bare -Ft -o bare-again").succeeds();
    assert!(said.contains("has no WAL"), "{said}");
}

#[test]
fn flags_that_do_not_fit_together_are_refused() {
    for (flags, reason) in [
        ("-o out -Z zstd", "compressed"),
        ("-o - -Fp", "standard output"),
        ("-o out -Ft -Z server-zstd", "no server"),
        ("-o out -R --link", "--link"),
        ("--in-place -Ft", "--in-place"),
        ("-o out --primary-conninfo host=x", "--write-recovery-conf"),
    ] {
        crate::program::pgbase(&format!("combine absent {flags}")).fails_naming(&[reason]);
    }
}
