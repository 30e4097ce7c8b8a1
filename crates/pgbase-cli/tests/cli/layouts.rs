//! Where files go and how they are listed: `--waldir`, manifests, modes, and unusual clusters.

mod omissions;

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use pgbase_testkit::{Fault, Postgres, Proxy, RunCommand, Scratch};

use crate::fixtures::{self, END_OF_MANIFEST, Source, roomy};
use crate::output::{Output, names_in, segments_in};
use crate::program::{Launch, assert_names, backup};

#[test]
fn waldir_holds_the_wal_and_goes_with_a_failure() {
    let Some(source) = fixtures::simple() else { return };
    for method in ["-X stream", "-X fetch --sync-method=syncfs"] {
        let (output, scratch) = (Output::new(source), Scratch::new());
        let wal = scratch.join("wal");
        let flags = format!("{method} --waldir={}", wal.display());
        let proxy = Proxy::start(source.port(), Fault::cut().after(END_OF_MANIFEST));
        output.backup_from(proxy.port(), &flags).fails_naming(&["connection"]);
        output.assert_absent();
        assert!(!wal.exists());

        output.backup(&flags).succeeds();
        assert_eq!(fs::read_link(output.directory.join("pg_wal")).unwrap(), wal);
        assert!(wal.join("archive_status").is_dir() && !segments_in(&output.directory).is_empty());

        let (second, before) = (Output::new(source), names_in(&wal));
        second.backup(&flags).fails_naming(&["not empty", wal.to_str().unwrap()]);
        second.assert_absent();
        assert_eq!(names_in(&wal), before);
        output.assert_restores();
    }
}

#[test]
fn manifest_options() {
    let Some(source) = fixtures::simple() else { return };
    let manifest = |flags: &str| {
        let output = Output::new(source);
        output.backup(flags).arg("-N").succeeds();
        source.postgres().verify_backup(&output.directory).unwrap();
        fs::read_to_string(output.directory.join("backup_manifest")).unwrap()
    };
    for algorithm in ["crc32c", "SHA224", "sha256", "SHA384", "Sha512"] {
        let manifest = manifest(&format!("--manifest-checksums={algorithm}"));
        let named = format!("\"Checksum-Algorithm\": \"{}\"", algorithm.to_uppercase());
        assert_eq!(manifest.matches(&named).count(), manifest.matches("\"Size\"").count());
    }
    // With -R the manifest is ours, and without it the server's.
    for rewritten in ["", "-R"] {
        let flags = format!("--manifest-checksums=none --manifest-force-encode {rewritten}");
        let manifest = manifest(&flags);
        assert!(!manifest.contains("\"Path\"") && !manifest.contains("Checksum-Algorithm"));
    }

    let output = Output::new(source);
    assert_names(&output.backup("--no-manifest -v").succeeds(), &["files: checksums"]);
    assert!(!output.directory.join("backup_manifest").exists());
    source.assert_restored_in(&source.postgres().boot(&output.directory));
}

#[test]
fn rate_estimate_and_page_checks_reach_both_generations_of_server() {
    for postgres in [Postgres::version(14), Postgres::newest()].into_iter().flatten() {
        let mut cluster = roomy(&postgres).start();
        cluster.create_noise_table("noise", "pg_default", 100);
        let relation = cluster.data_dir().join(cluster.sql("SELECT pg_relation_filepath('noise')"));
        cluster.stop();
        let file = fs::File::options().write(true).open(relation).unwrap();
        file.write_all_at(b"bit rot", 5000).unwrap();
        cluster.start();
        let last_command = || {
            let log = cluster.log();
            log.lines().rfind(|line| line.contains("BASE_BACKUP")).unwrap().to_owned()
        };

        backup(cluster.port(), "-t client-blackhole -Xn").fails_naming(&["checksum"]);
        assert!(last_command().contains("PROGRESS") && !last_command().contains("MAX_RATE"));
        let flags = "-t client-blackhole -Xn --no-verify-checksums --no-estimate-size -r 500.5M";
        backup(cluster.port(), flags).succeeds();
        assert!(!last_command().contains("PROGRESS") && last_command().contains("MAX_RATE 512512"));
    }
}

#[test]
fn a_group_readable_cluster_with_large_segments_whatever_the_umask() {
    let Some(postgres) = Postgres::newest() else { return };
    let builder =
        postgres.cluster().initdb_arg("--allow-group-access").setting("min_wal_size", "64MB");
    let source = Source::new(builder.initdb_arg("--wal-segsize=32")).with_tablespace();
    Command::new("chmod").arg("g+r").arg(source.data_dir().join(fixtures::NOISE_FILE)).run();
    for (format, umask) in [("-Fp", "077"), ("-Ft", "000")] {
        let (output, scratch) = (Output::new(&source), Scratch::new());
        let mut inner = output.backup(&format!("{format} -R"));
        let mut trees = vec![output.directory.clone()];
        if format == "-Fp" {
            inner.arg("--waldir").arg(scratch.join("wal"));
            trees.extend([output.tablespace.clone(), scratch.join("wal")]);
        }
        let mut command = pgbase_testkit::clean_command("sh");
        command.args(["-c", &format!("umask {umask}; exec \"$0\" \"$@\"")]);
        command.arg(inner.get_program()).args(inner.get_args()).succeeds();

        let odd = "( -type d ! -perm 750 -o -type f ! -perm 640 ) -printf %m:%p\\n".split(' ');
        assert_eq!(Command::new("find").args(trees).args(odd).run(), "");
        output.assert_restores_after(|data_dir| {
            let segment = data_dir.join("pg_wal").join(&segments_in(data_dir)[0]);
            assert_eq!(segment.metadata().unwrap().len(), 32 << 20);
        });
    }
}

#[test]
fn in_place_tablespaces() {
    for postgres in [Postgres::version(15), Postgres::newest()].into_iter().flatten() {
        let cluster = roomy(&postgres).setting("allow_in_place_tablespaces", "on").start();
        cluster.sql("CREATE TABLESPACE inside LOCATION ''");
        cluster.create_noise_table("noise", "inside", 100);
        let digest = cluster.table_digest("noise");
        let scratch = Scratch::new();
        let (plain, tar) = (scratch.join("plain"), scratch.join("tar"));

        assert_eq!(backup(cluster.port(), "-D").arg(&plain).succeeds(), "");
        postgres.verify_backup(&plain).unwrap();
        assert_eq!(postgres.boot(&plain).table_digest("noise"), digest);

        let stderr = backup(cluster.port(), "-Ft -D").arg(&tar).succeeds();
        assert_eq!(stderr, "");
        let unpacked = pgbase_testkit::Unpacked::new(&tar);
        postgres.verify_backup(unpacked.data_dir()).unwrap();
        assert_eq!(unpacked.boot(&postgres).table_digest("noise"), digest);
    }
}

#[test]
fn tablespaces_with_an_equals_sign_or_a_long_location() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = roomy(&postgres).start();
    let old = cluster.create_tablespace("a=b");
    let scratch = Scratch::new();
    let escaped = |path: &std::path::Path| path.to_str().unwrap().replace('=', r"\=");
    let mapping = format!("-T{}={}", escaped(&old), escaped(&scratch.join("c=d")));
    backup(cluster.port(), "-D").arg(scratch.join("plain")).arg(mapping).succeeds();
    assert!(names_in(&scratch.join("c=d"))[0].starts_with("PG_"));

    let long = scratch.server_dir("long".repeat(30));
    cluster.sql(&format!("CREATE TABLESPACE far LOCATION '{}'", long.display()));
    backup(cluster.port(), "-Ft -R -D").arg(scratch.join("tar")).succeeds();
    let mut tar = Command::new("tar");
    let map = tar.arg("-xOf").arg(scratch.join("tar/base.tar")).arg("tablespace_map").run();
    assert!(map.contains(long.to_str().unwrap()), "{map}");
}
