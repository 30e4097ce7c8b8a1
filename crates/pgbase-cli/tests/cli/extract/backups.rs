//! `pgbase extract` on backups: their tablespaces and their manifests.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use pgbase_testkit::{Postgres, RunCommand, Scratch};

use crate::fixtures::{self, Source, roomy};
use crate::output::names_in;
use crate::program::{Launch, backup, pgbase};

fn extract(scratch: &Scratch, flags: &str) -> Command {
    let mut command = pgbase(&format!("extract -N {flags}"));
    command.current_dir(scratch);
    command
}

fn shell(scratch: &Scratch, script: &str) {
    Command::new("sh").args(["-ec", script]).current_dir(scratch).run();
}

fn mapping(old: &Path, new: &Path) -> String {
    format!("-T{}={}", old.display(), new.display())
}

fn oid_of_tablespace(source: &Source) -> String {
    source.sql("SELECT max(oid) FROM pg_tablespace")
}

/// Expects a cluster that verifies and boots, and in which a `DELETE` leaves the source alone.
#[track_caller]
fn assert_is_a_copy_apart(source: &Source, data_dir: &Path) {
    pgbase("verify").arg(data_dir).succeeds();
    source.postgres().verify_backup(data_dir).unwrap();
    let copy = source.postgres().boot(data_dir);
    source.assert_restored_in(&copy);
    let file = source.data_dir().join(source.sql("SELECT pg_relation_filepath('noise_in_space')"));
    let size = file.metadata().unwrap().len();
    copy.sql("DELETE FROM noise_in_space");
    copy.sql("VACUUM noise_in_space");
    assert_eq!(copy.sql("SELECT pg_relation_size('noise_in_space')"), "0");
    assert!(size > 0 && file.metadata().unwrap().len() == size);
}

#[test]
fn a_copy_gets_its_own_tablespace_in_either_order_and_verifies() {
    let Some(source) = fixtures::with_tablespace() else { return };
    let (old, oid) = (source.tablespace.as_ref().unwrap(), oid_of_tablespace(source));
    for is_stock in [false, true] {
        let scratch = Scratch::new();
        let mut take =
            if is_stock { source.command("pg_basebackup") } else { backup(source.port(), "") };
        take.args(["-Ft", "-Ncfast", "-D", "tar"]).current_dir(&scratch);
        take.args(is_stock.then_some("--manifest-checksums=SHA224")).run();

        extract(&scratch, "tar/base.tar -C data").fails_naming(&[old.to_str().unwrap(), "-T"]);
        for (new, cause) in [(old, "not empty"), (&scratch.join("data/space"), "is inside")] {
            extract(&scratch, "tar/base.tar -C data").arg(mapping(old, new)).fails_naming(&[cause]);
        }
        assert_eq!(names_in(scratch.path()), ["tar"]);

        let mut steps = [
            format!("tar/base.tar -C data {}", mapping(old, &scratch.join("space"))),
            format!("tar/{oid}.tar -C space"),
        ];
        if is_stock {
            steps.reverse();
        }
        for flags in steps.iter().map(String::as_str).chain(["tar/pg_wal.tar -C data/pg_wal"]) {
            assert_eq!(extract(&scratch, flags).succeeds(), "");
        }
        // A second copy may not share the first one's tablespace, before or after that has run.
        let second = format!("tar/base.tar -C second {}", mapping(old, &scratch.join("space")));
        extract(&scratch, &second).fails_naming(&["not empty"]);
        assert_is_a_copy_apart(source, &scratch.join("data"));
        extract(&scratch, &second).fails_naming(&["not empty"]);
        assert!(!scratch.join("second").exists());
    }
}

#[test]
fn links_in_an_archive_are_mapped_too() {
    let Some(source) = fixtures::with_tablespace() else { return };
    let (scratch, old) = (Scratch::new(), source.tablespace.as_ref().unwrap());
    let mut take = backup(source.port(), "-N --manifest-checksums=SHA256 -D plain");
    take.arg(mapping(old, &scratch.join("first"))).current_dir(&scratch).succeeds();
    shell(&scratch, "tar -cf plain.tar -C plain .; tar -cf space.tar -C first .");
    extract(&scratch, "plain.tar -C data").fails_naming(&["/first", "-T"]);
    let moved = mapping(&scratch.join("first"), &scratch.join("second"));
    extract(&scratch, "plain.tar -C data").arg(moved).succeeds();
    extract(&scratch, "space.tar -C second").succeeds();
    assert_is_a_copy_apart(source, &scratch.join("data"));
    pgbase("verify").arg(scratch.join("plain")).succeeds();

    for (link, target) in [("pg_wal", "/srv/wal"), ("pg_tblspc/1", "../../first")] {
        let tree = Scratch::new();
        fs::create_dir(tree.join("pg_tblspc")).unwrap();
        symlink(target, tree.join(link)).unwrap();
        shell(&scratch, &format!("tar -cf links.tar -C {} .", tree.path().display()));
        extract(&scratch, "links.tar -C links").fails_naming(&[link, "-T"]);
    }
}

#[test]
fn the_oldest_server_with_a_backslash_in_its_map_and_a_base_archive_from_a_pipe() {
    let Some(postgres) = Postgres::version(13) else { return };
    let (cluster, scratch) = (roomy(&postgres).start(), Scratch::new());
    let old = cluster.create_tablespace(r"a\b");
    cluster.sql(r#"CREATE TABLE t TABLESPACE "a\b" AS SELECT 1"#);
    let oid = cluster.sql("SELECT max(oid) FROM pg_tablespace");
    backup(cluster.port(), "-N -Ft -X fetch -D tar").current_dir(&scratch).succeeds();
    let mut base = extract(&scratch, "- -m tar/backup_manifest -C data");
    base.stdin(File::open(scratch.join("tar/base.tar")).unwrap());
    base.arg(mapping(&old, &scratch.join("space"))).succeeds();
    extract(&scratch, &format!("tar/{oid}.tar -C data/pg_tblspc/{oid}")).succeeds();
    postgres.verify_backup(scratch.join("data")).unwrap();
    assert_eq!(postgres.boot(scratch.join("data")).sql("TABLE t"), "1");
}

/// Flips a bit `offset` bytes after where `text` first stands in the file `from`.
fn damage(scratch: &Scratch, from: &str, to: &str, text: &str, offset: usize) {
    let found = Command::new("grep").args(["-aboFm1", text]).arg(scratch.join(from)).run();
    let at: usize = found.split(':').next().unwrap().parse().unwrap();
    let mut bytes = fs::read(scratch.join(from)).unwrap();
    bytes[at + offset] ^= 1;
    fs::write(scratch.join(to), bytes).unwrap();
}

#[test]
fn a_stream_is_checked_against_the_manifest_in_it() {
    let Some(postgres) = Postgres::newest() else { return };
    let (cluster, scratch) = (roomy(&postgres).start(), Scratch::new());
    cluster.write_file("notes", "text");
    cluster.sql("CREATE TABLE t AS SELECT 1");
    let refused = |words: &[&str]| {
        extract(&scratch, "bad -C data").fails_naming(words);
        assert!(!scratch.join("data").exists());
    };
    for algorithm in ["SHA256", "CRC32C"] {
        let mut take =
            backup(cluster.port(), &format!("-Ft -D - --manifest-checksums={algorithm}"));
        take.launch_into(File::create(scratch.join("good")).unwrap()).succeeds();
        damage(&scratch, "good", "bad", "START WAL LOCATION", 0);
        refused(&["backup_label", "checksum"]);
        extract(&scratch, &format!("good -C {algorithm}")).succeeds();
        postgres.verify_backup(scratch.join(algorithm)).unwrap();
        assert_eq!(postgres.boot(scratch.join(algorithm)).sql("TABLE t"), "1");
    }
    extract(&scratch, "bad --no-check -C saved").succeeds();
    damage(&scratch, "good", "bad", "# Do not edit this file manually", 3);
    refused(&["postgresql.auto.conf", "checksum"]);
    damage(&scratch, "good", "bad", "\"Last-Modified\": \"", 21);
    refused(&["manifest"]);
    for name in ["notes", "backup_label", "global/pg_control"] {
        shell(&scratch, &format!("tar --delete {name} <good >bad"));
        refused(&[name, "not received"]);
    }
    shell(&scratch, "cp good bad; touch stowaway; tar -rf bad stowaway");
    refused(&["stowaway", "not in the manifest"]);
    // The header of the first record in the first segment.
    damage(&scratch, "good", "bad", "pg_wal/0000", 512 + 40 + 4);
    refused(&["WAL"]);
}

#[test]
fn an_archive_is_checked_against_the_manifest_beside_it() {
    let Some(source) = fixtures::with_tablespace() else { return };
    let (scratch, oid) = (Scratch::new(), oid_of_tablespace(source));
    backup(source.port(), "-N -Ft -D tar").current_dir(&scratch).succeeds();
    let file = source.sql("SELECT pg_relation_filenode('noise_in_space')");
    let space = format!("tar/{oid}.tar");
    damage(&scratch, &space, &space, &format!("/{file}"), 4096);
    extract(&scratch, &format!("{space} -C space")).fails_naming(&[&file, "checksum"]);
    damage(&scratch, "tar/pg_wal.tar", "tar/pg_wal.tar", "0000", 512 + 40 + 4);
    extract(&scratch, "tar/pg_wal.tar -C wal").fails_naming(&["WAL"]);
    assert_eq!(names_in(scratch.path()), ["tar"]);
}

#[test]
fn a_manifest_that_is_stale_for_good_reason_is_no_obstacle() {
    let Some(source) = fixtures::simple() else { return };
    let scratch = Scratch::new();
    let mut stock = source.command("pg_basebackup");
    stock.args(["-Ft", "-Xfetch", "-cfast", "-R", "-D", "-"]);
    stock.launch_into(File::create(scratch.join("standby.tar")).unwrap()).succeeds();
    extract(&scratch, "standby.tar -C standby").succeeds();
    source.postgres().boot(scratch.join("standby")).stop();

    shell(&scratch, "tar -cf started.tar -C standby .");
    extract(&scratch, "started.tar -C started").succeeds();
    source.assert_restored_in(&source.postgres().boot(scratch.join("started")));

    backup(source.port(), "-N -Ft -Z lz4 -D tar").current_dir(&scratch).succeeds();
    shell(&scratch, "tar -cf bundle.tar -C tar .");
    extract(&scratch, "bundle.tar -C unbundled").succeeds();
    pgbase("verify").arg(scratch.join("unbundled")).succeeds();
}

#[cfg(feature = "age")]
#[test]
fn an_encrypted_backup_is_extracted_with_its_manifest() {
    let Some(source) = fixtures::with_tablespace() else { return };
    let Some(keygen) = pgbase_testkit::require_program("age-keygen", "age") else { return };
    let (scratch, oid) = (Scratch::new(), oid_of_tablespace(source));
    Command::new(&keygen).arg("-o").arg(scratch.join("key")).run();
    let recipient = Command::new(&keygen).arg("-y").arg(scratch.join("key")).run();
    let mut take = backup(source.port(), &format!("-N -X fetch --encrypt-to {recipient} -D tar"));
    take.current_dir(&scratch).succeeds();
    let moved = mapping(source.tablespace.as_ref().unwrap(), &scratch.join("space"));
    extract(&scratch, "--identity key tar/base.tar.age -C data").arg(moved).succeeds();
    extract(&scratch, &format!("--identity key tar/{oid}.tar.age -C space")).succeeds();
    assert_is_a_copy_apart(source, &scratch.join("data"));
}
