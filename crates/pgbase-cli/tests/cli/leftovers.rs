//! Sources that hold files with our temporary names, as one restored from a killed run does.

use std::fs::{self, File};
use std::path::Path;

use pgbase_testkit::{Cluster, Postgres, RunCommand, Scratch};

use crate::fixtures::{Source, roomy};
use crate::output::{Output, names_in};
use crate::program::{Launch, backup, pgbase};

const LEFTOVERS: [&str; 8] = [
    "pgbase_unfinished",
    "pgbase_unfinished.1",
    "backup_manifest.partial",
    "backup_manifest.1.partial",
    "global/pg_control.partial",
    "global/pg_control.1.partial",
    "base.tar.partial",
    "pgbase_claim_00.partial",
];

fn litter(cluster: &Cluster) {
    for name in LEFTOVERS {
        cluster.write_file(name, name);
    }
}

#[track_caller]
fn assert_has_the_leftovers_alone(data_dir: &Path) {
    for name in LEFTOVERS {
        assert_eq!(fs::read_to_string(data_dir.join(name)).unwrap(), name);
    }
    let names = [names_in(data_dir), names_in(&data_dir.join("global"))].concat();
    let ours =
        names.iter().filter(|name| name.starts_with("pgbase_") || name.ends_with(".partial"));
    assert_eq!(ours.count(), LEFTOVERS.len(), "{names:?}");
}

#[test]
fn a_source_with_our_temporary_names_is_backed_up_and_restored() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let cluster = roomy(&postgres).setting("summarize_wal", "on").start();
    litter(&cluster);
    let local = format!("--source-dir {}", cluster.data_dir().display());
    let judge = |data_dir: &Path| {
        assert_has_the_leftovers_alone(data_dir);
        postgres.verify_backup(data_dir).unwrap();
        assert_eq!(postgres.boot(data_dir).table_digest("t"), cluster.table_digest("t"));
    };
    cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 1000)");

    for flags in ["-Fp".into(), "-Ft".into(), format!("-Fp {local}"), format!("-Ft {local}")] {
        let scratch = Scratch::new();
        let succeeds =
            |mut command: std::process::Command| command.current_dir(&scratch).succeeds();
        succeeds(backup(cluster.port(), &format!("-N {flags} -D full")));
        cluster.sql("INSERT INTO t SELECT generate_series(1, 1000)");
        succeeds(backup(cluster.port(), &format!("-N {flags} -i full -D next")));
        succeeds(pgbase("verify full"));
        succeeds(pgbase("verify next"));
        succeeds(pgbase("combine -N full next -o out"));
        judge(&scratch.join("out"));
        if flags == "-Fp" {
            succeeds(pgbase("combine -N --in-place full next"));
            assert_has_the_leftovers_alone(&scratch.join("full"));
        }

        // Nobody is told to remove a finished backup.
        let mut again = backup(cluster.port(), "-D full");
        let said = again.current_dir(&scratch).fails_naming(&["not empty"]);
        assert!(!said.contains("unfinished run"), "{said}");
    }

    let scratch = Scratch::new();
    let stream = scratch.join("stream");
    backup(cluster.port(), "-Ft -D -").launch_into(File::create(&stream).unwrap()).succeeds();
    pgbase("extract -N -C").arg(scratch.join("extracted")).arg(stream).succeeds();
    judge(&scratch.join("extracted"));

    // One that lacks a manifest on purpose is not taken for unfinished.
    backup(cluster.port(), "-N --no-manifest -D").arg(scratch.join("bare")).succeeds();
    pgbase("combine -N --no-manifest bare -o out").current_dir(&scratch).succeeds();
    assert_has_the_leftovers_alone(&scratch.join("out"));

    // Nor is one that another tool took, with these files in its manifest.
    let mut stock = cluster.command("pg_basebackup");
    stock.args(["-Ft", "-Ncfast", "-D", "stock"]).current_dir(&scratch).run();
    pgbase("combine -N stock -o restored").current_dir(&scratch).succeeds();
    judge(&scratch.join("restored"));
}

#[test]
fn a_killed_backup_of_such_a_source_is_still_unfinished() {
    let Some(postgres) = Postgres::at_least(15) else { return };
    let source = Source::new(roomy(&postgres));
    litter(&source);
    let output = Output::new(&source);
    // The manifest comes after all files.
    let fault = pgbase_testkit::Fault::stall().after("PostgreSQL-Backup-Manifest-Version");
    let proxy = pgbase_testkit::Proxy::start(source.port(), fault);
    let mut running = output.backup_from(proxy.port(), "").launch();
    let has = |name: &str| output.directory.join(name).exists();
    running.wait_until("the files arrive", || LEFTOVERS.into_iter().all(has));
    output.backup("").fails_naming(&["another run"]);
    drop(running);

    output.assert_unusable();
    pgbase("verify").arg(&output.directory).fails_naming(&["unfinished backup"]);
    output.backup("").fails_naming(&["unfinished run"]);
}

#[test]
fn a_kill_between_the_last_renames_leaves_a_cluster_whose_backups_restore() {
    let Some(postgres) = Postgres::newest() else { return };
    let (cluster, scratch) = (roomy(&postgres).start(), Scratch::new());
    let killed = scratch.join("killed");
    backup(cluster.port(), "-N -D").arg(&killed).succeeds();
    fs::rename(killed.join("backup_manifest"), killed.join("backup_manifest.partial")).unwrap();
    fs::write(killed.join("pgbase_unfinished"), "").unwrap();
    pgbase("verify").arg(&killed).fails_naming(&["unfinished backup"]);

    let booted = postgres.boot(&killed);
    booted.sql("CREATE TABLE t AS SELECT 1");
    for (name, flags) in [("plain", "--no-manifest"), ("tar", "-Ft")] {
        backup(booted.port(), &format!("-N {flags} -D {name}")).current_dir(&scratch).succeeds();
        let out = scratch.join(format!("{name}.out"));
        pgbase("combine -N --no-manifest -o").arg(&out).arg(scratch.join(name)).succeeds();
        assert_eq!(postgres.boot(&out).sql("TABLE t"), "1");
    }
}
