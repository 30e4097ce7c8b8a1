//! `-R`: backups that start as standbys.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use pgbase_testkit::{
    Certificate, Cluster, Postgres, RunCommand, Scratch, Unpacked, give_to_server,
};

use crate::fixtures::{self, Source, roomy};
use crate::output::{Output, assert_manifest_is_exact, names_in};
use crate::program::{Launch, assert_names, backup, pgbase};

fn auto_conf(data_dir: &Path) -> String {
    fs::read_to_string(data_dir.join("postgresql.auto.conf")).unwrap()
}

#[track_caller]
fn assert_streams(standby: &Cluster, upstream: &Cluster) {
    assert_eq!(standby.sql("SELECT pg_is_in_recovery()"), "t");
    standby.wait_for(&format!(
        "SELECT count(*) = 1 FROM pg_stat_wal_receiver WHERE status = 'streaming' AND sender_port = {}",
        upstream.port()
    ));
}

#[test]
fn a_standby_over_verified_tls_with_scram_and_a_new_slot_streams() {
    let Some(postgres) = Postgres::newest() else { return };
    let Some(authority) = Certificate::authority("root") else { return };
    let primary = roomy(&postgres)
        .tls(&authority)
        .hba("hostssl replication copier 127.0.0.1/32 scram-sha-256")
        .hba("host replication copier all reject")
        .start();
    let password = r#"it's a \ "secret" # é"#;
    primary.sql(&format!("CREATE ROLE copier LOGIN REPLICATION PASSWORD $${password}$$"));
    let scratch = Scratch::new();
    let (data, root) = (scratch.join("data"), scratch.join("the root's.crt"));
    fs::write(&root, authority.pem()).unwrap();
    give_to_server(&root);

    let stderr = pgbase("backup -v -c fast -R -C -S second -U copier -h localhost -D")
        .arg(&data)
        .args(["-p", &primary.port().to_string()])
        .args(["-d", "hostaddr=127.0.0.1 sslmode=verify-full channel_binding=require"])
        .env("PGSSLROOTCERT", &root)
        // Keeps both the backup and the standby from looking for one in the user's home.
        .env("PGSSLCERT", scratch.join("absent"))
        .env("PGPASSWORD", password)
        .succeeds();
    assert!(!stderr.contains("secret"), "{stderr}");
    assert_names(&auto_conf(&data), &["verify-full", "\nprimary_slot_name = 'second'\n"]);
    postgres.verify_backup(&data).unwrap();

    let standby = postgres.boot(&data);
    assert_streams(&standby, &primary);
    primary.sql("CREATE TABLE later AS SELECT generate_series(1, 1000)");
    standby.catch_up_with(&primary);
    assert_eq!(standby.table_digest("later"), primary.table_digest("later"));
    let session = "SELECT slot_name, usename, ssl FROM pg_replication_slots
        JOIN pg_stat_replication ON pid = active_pid JOIN pg_stat_ssl USING (pid)";
    assert_eq!(primary.sql(session), "second|copier|t");
}

#[test]
fn every_format_gives_a_standby_and_a_manifest_that_describes_it() {
    let Some(source) = fixtures::with_tablespace() else { return };
    for (flags, base) in [
        ("-Fp -Z server-lz4 --manifest-checksums=SHA256", "base"),
        ("-Ft", "base.tar"),
        ("-Ft -Z server-gzip:1 -X fetch", "base.tar.gz"),
        ("-Ft -Z server-lz4:2 --no-check", "base.tar.lz4"),
        ("-Ft -Z client-zstd:1", "base.tar.zst"),
    ] {
        let output = Output::new(source);
        assert_eq!(output.backup(flags).arg("-R").succeeds(), "");
        assert!(names_in(&output.directory).contains(&base.into()), "{flags}");
        let standby = output.assert_restores_after(|data_dir| {
            assert_manifest_is_exact(source.postgres(), data_dir);
            assert!(!auto_conf(data_dir).contains("primary_slot_name"));
        });
        assert_streams(&standby, source);
    }
}

#[test]
fn an_archive_that_is_packed_again_keeps_the_servers_level() {
    let Some(source) = fixtures::simple() else { return };
    let [loose, tight] = ["-5000", "3"].map(|level| {
        let output = Output::new(source);
        output.backup(&format!("-Ft -N -R -Z server-zstd:{level}")).succeeds();
        output.directory.join("base.tar.zst").metadata().unwrap().len()
    });
    assert!(loose > tight * 3 / 2, "{loose} and {tight}");
}

#[test]
fn odd_configuration_files_on_standard_output() {
    for postgres in [Postgres::version(13), Postgres::newest()].into_iter().flatten() {
        let source = Source::new(roomy(&postgres));
        source.write_file("100%d %s %n", "odd");
        let name = "line\nbreak \\ 'quoted'";
        for contents in [Some("work_mem = '7MB' # no line break"), None] {
            match contents {
                Some(contents) => drop(source.write_file("postgresql.auto.conf", contents)),
                None => fs::remove_file(source.data_dir().join("postgresql.auto.conf")).unwrap(),
            }
            let scratch = Scratch::new();
            let archive = File::create(scratch.join("base.tar")).unwrap();
            let mut command = backup(source.port(), "-Ft -D - -R");
            command.env("PGAPPNAME", name).launch_into(archive).succeeds();

            let mut tar = Command::new("tar");
            let listing = tar.args(["--numeric-owner", "-tvf"]).arg(scratch.join("base.tar")).run();
            let mode_and_owner = |name: &str| {
                let line = listing.lines().find(|line| line.ends_with(name)).unwrap();
                line.split(' ').take(2).collect::<Vec<_>>()
            };
            for added in [" standby.signal", " postgresql.auto.conf"] {
                assert_eq!(mode_and_owner(added), mode_and_owner(" postgresql.conf"));
            }

            let unpacked = Unpacked::new(scratch.path());
            assert_manifest_is_exact(&postgres, unpacked.data_dir());
            let standby = unpacked.boot(&postgres);
            assert_streams(&standby, &source);
            assert_eq!(standby.sql("SHOW work_mem") == "7MB", contents.is_some());
            assert!(standby.sql("SHOW primary_conninfo").contains("line\nbreak \\\\ \\'quoted\\'"));
        }
    }
}

#[test]
fn a_standby_of_a_standby_has_one_signal_file_and_follows_the_second() {
    let Some(postgres) = Postgres::newest() else { return };
    let primary = roomy(&postgres).start();
    let scratch = Scratch::new();
    backup(primary.port(), "-R -C -S middle -D").arg(scratch.join("middle")).succeeds();
    let middle = postgres.boot(scratch.join("middle"));

    assert_eq!(backup(middle.port(), "-R -D").arg(scratch.join("slotless")).succeeds(), "");
    let mode = scratch.join("slotless/standby.signal").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    assert_streams(&postgres.boot(scratch.join("slotless")), &middle);

    let tar = scratch.join("tar");
    assert_eq!(backup(middle.port(), "-Ft -R -C -S last -D").arg(&tar).succeeds(), "");
    let listing = Command::new("tar").arg("-tf").arg(tar.join("base.tar")).run();
    assert_eq!(listing.matches("standby.signal").count(), 1);
    let unpacked = Unpacked::new(&tar);
    assert_manifest_is_exact(&postgres, unpacked.data_dir());
    let last = unpacked.boot(&postgres);
    assert_streams(&last, &middle);
    primary.sql("CREATE TABLE later AS SELECT 1");
    last.catch_up_with(&primary);
    assert_eq!(last.table_digest("later"), primary.table_digest("later"));
}

#[test]
fn a_standby_inherits_no_slot_and_no_recovery_target_wherever_they_stand() {
    let Some(postgres) = Postgres::newest() else { return };
    let (source, outside) = (roomy(&postgres).start(), Scratch::new());
    // As after a recovery to a point in time. A primary ignores all of these.
    let stale = "Primary_Slot_Name 'theirs'\nrecovery_target_time = '2000-01-01'\n\
                 recovery_target_timeline = 7\n";
    fs::write(outside.join("shared.conf"), "primary_slot_name = theirs").unwrap();
    give_to_server(outside.join("shared.conf"));
    fs::create_dir(source.data_dir().join("conf.d")).unwrap();
    give_to_server(source.data_dir().join("conf.d"));
    source.write_file("conf.d/stale.conf", stale);
    let main = fs::read_to_string(source.data_dir().join("postgresql.conf")).unwrap();
    let local = format!("-j 4 --source-dir {}", source.data_dir().display());
    let absolute = format!("include '{}'", outside.join("shared.conf").display());

    for (in_main, in_auto, flags, slot) in [
        (stale, "", "", ""),
        ("", stale, "-C -S ours", "ours"),
        ("include_dir 'conf.d'", "", local.as_str(), ""),
        (absolute.as_str(), "", "", ""),
    ] {
        source.write_file("postgresql.conf", format!("{main}\n{in_main}"));
        source.write_file("postgresql.auto.conf", in_auto);
        let scratch = Scratch::new();
        backup(source.port(), &format!("-N -R {flags} -D")).arg(scratch.join("data")).succeeds();
        assert_manifest_is_exact(&postgres, &scratch.join("data"));
        let standby = postgres.boot(scratch.join("data"));
        assert_eq!(standby.sql("SHOW primary_slot_name"), slot);
        source.sql("DROP TABLE IF EXISTS later; CREATE TABLE later AS SELECT random()");
        standby.catch_up_with(&source);
        assert_streams(&standby, &source);
        assert_eq!(standby.table_digest("later"), source.table_digest("later"));
    }
}
