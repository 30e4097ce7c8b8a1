//! What a cluster needs and a server would skip is taken, or the backup fails.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use pgbase_testkit::{Cluster, Postgres, Scratch, Unpacked, give_to_server};

use crate::fixtures::roomy;
use crate::fixtures::shelf::Shelf;
use crate::program::Launch;

/// Runs `test` while `path` is a link to what was there.
fn while_linked(server: &Cluster, path: &str, test: impl FnOnce()) {
    let scratch = Scratch::new();
    let (link, moved) = (server.data_dir().join(path), scratch.join("moved"));
    fs::rename(&link, &moved).unwrap();
    symlink(&moved, &link).unwrap();
    test();
    fs::remove_file(&link).unwrap();
    fs::rename(&moved, &link).unwrap();
}

#[test]
fn a_linked_part_of_the_cluster_is_taken_locally_and_fails_the_servers_backup() {
    for postgres in [Postgres::version(13), Postgres::newest()].into_iter().flatten() {
        // Such a server would not even warn.
        let server = roomy(&postgres).setting("client_min_messages", "error").start();
        let location = server.create_tablespace("space");
        server.create_noise_table("near", "pg_default", 100);
        server.create_noise_table("far", "space", 100);
        let [near, far] =
            ["near", "far"].map(|it| server.sql(&format!("SELECT pg_relation_filepath('{it}')")));
        let directory = |file: &str| file.rsplit_once('/').unwrap().0.to_owned();
        for path in [&directory(&near), &near, &directory(&far), "pg_xact", "pg_ident.conf"] {
            while_linked(&server, path, || {
                let (shelf, name) = (Shelf::new(&postgres), path.rsplit('/').next().unwrap());
                let mapping = format!("-T{}={}", location.display(), shelf.path("space").display());
                for flags in [&mapping, "-Ft --no-estimate-size"] {
                    let mut command = shelf.backup(&server, &format!("-D out {flags}"));
                    command.fails_naming(&["symbolic link", name, "--source-dir"]);
                    assert!(!shelf.path("out").exists());
                }
                shelf.backup(&server, &format!("--local -D out {mapping}")).succeeds();
                postgres.verify_backup(shelf.path("out")).unwrap();
                let taken = shelf.path("out").join(path);
                assert!(taken.exists() && !taken.is_symlink(), "{path}");
                let copy = postgres.boot(shelf.path("out"));
                for table in ["near", "far"] {
                    assert_eq!(copy.table_digest(table), server.table_digest(table), "{path}");
                }
            });
        }
    }
}

#[test]
fn a_link_that_leads_nowhere_or_in_a_circle_fails_a_local_backup() {
    let Some(postgres) = Postgres::newest() else { return };
    let (server, shelf) = (roomy(&postgres).start(), Shelf::new(&postgres));
    let link = server.data_dir().join("base/77");
    for (target, reason) in [("absent", "follow the link"), (".", "already reached")] {
        symlink(target, &link).unwrap();
        shelf.backup(&server, "--local -D out").fails_naming(&["base/77", reason]);
        fs::remove_file(&link).unwrap();
    }
}

#[test]
fn a_tablespace_whose_volume_is_gone_fails_the_backup() {
    for postgres in [Postgres::version(14), Postgres::newest()].into_iter().flatten() {
        let (server, shelf) = (roomy(&postgres).start(), Shelf::new(&postgres));
        let location = server.create_tablespace("space");
        fs::rename(&location, location.with_extension("hidden")).unwrap();
        shelf.backup(&server, "-Ft -D out").fails_naming(&["tablespace", "not mounted"]);
        assert!(!shelf.path("out").exists());
    }
}

fn allowing_in_place(postgres: &Postgres) -> Cluster {
    roomy(postgres).setting("allow_in_place_tablespaces", "on").start()
}

fn create_in_place(server: &Cluster) {
    server.sql("CREATE TABLESPACE inside LOCATION ''");
    server.create_noise_table("inside", "inside", 100);
}

#[track_caller]
fn assert_restores(server: &Cluster, archives: &Path, tables: &[&str]) {
    let unpacked = Unpacked::new(archives);
    server.postgres().verify_backup(unpacked.data_dir()).unwrap();
    let copy = unpacked.boot(server.postgres());
    for table in tables {
        assert_eq!(copy.table_digest(table), server.table_digest(table), "{table}");
    }
}

#[test]
fn tar_backups_before_16_have_the_in_place_tablespaces() {
    for postgres in [13, 14, 15].into_iter().filter_map(Postgres::version) {
        let (server, shelf) = (allowing_in_place(&postgres), Shelf::new(&postgres));
        create_in_place(&server);
        let packed = if postgres.major() < 15 { "-Z lz4" } else { "-Z server-lz4" };
        shelf.backup(&server, &format!("-Ft -D alone {packed}")).succeeds();
        assert_restores(&server, &shelf.path("alone"), &["inside"]);

        let location = server.create_tablespace("outside");
        server.create_noise_table("outside", "outside", 100);
        assert_eq!(shelf.backup(&server, &format!("-Ft -D both {packed}")).succeeds(), "");
        shelf.pgbase("verify both").succeeds();
        assert_restores(&server, &shelf.path("both"), &["inside", "outside"]);
        let mapping = format!("-T{}={}", location.display(), shelf.path("space").display());
        let copy = shelf.restore(&format!("both {mapping}"), "out");
        assert_eq!(copy.table_digest("inside"), server.table_digest("inside"));
    }
}

#[test]
fn where_only_the_servers_map_will_do_the_catalog_is_asked() {
    let Some(postgres) = Postgres::version(15) else { return };
    let (server, shelf) = (allowing_in_place(&postgres), Shelf::new(&postgres));
    server.create_tablespace("far");
    let long = shelf.path(&"long".repeat(30));
    for directory in [&long, &shelf.path("kept")] {
        fs::create_dir(directory).unwrap();
        give_to_server(directory);
    }
    server.sql(&format!("CREATE TABLESPACE farther LOCATION '{}'", long.display()));
    server.create_noise_table("noise", "farther", 100);
    let kept = |name| format!("-X fetch -t server:{}/{name}", shelf.path("kept").display());
    shelf.backup(&server, "-Ft -D tar").succeeds();
    assert_restores(&server, &shelf.path("tar"), &["noise"]);
    shelf.backup(&server, &kept("first")).succeeds();

    create_in_place(&server);
    for flags in ["-Ft -D refused", &kept("second")] {
        shelf.backup(&server, flags).fails_naming(&["in-place tablespace", "--source-dir"]);
    }
}
