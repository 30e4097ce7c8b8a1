//! `--exclude`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use pgbase_testkit::{Postgres, give_to_server};

use crate::fixtures::{self, Source, roomy};
use crate::output::{Output, names_in};
use crate::program::{Launch, assert_names, backup};

#[test]
fn excluded_files_are_in_neither_the_backup_nor_its_manifest() {
    let Some(postgres) = Postgres::at_least(15) else { return };
    let source = Source::new(roomy(&postgres)).with_tablespace();
    for directory in ["log", "log/old", "dumps", "notes"] {
        fs::create_dir(source.data_dir().join(directory)).unwrap();
        give_to_server(source.data_dir().join(directory));
    }
    for file in ["log/today", "log/old/1", "dumps/1", "notes/a.bak", "notes/dumps", "notes/log"] {
        source.write_file(file, "text");
    }
    source.write_file(OsStr::from_bytes(b"notes/\xff.bak"), "text");

    for flags in ["-Fp", "-Ft -Z server-zstd:1 -X fetch", "-Ft -R --no-check"] {
        let output = Output::new(&source);
        let patterns = "--exclude log/* --exclude dumps/ --exclude *.bak --exclude /var/log";
        let stderr = output.backup(&format!("{flags} {patterns}")).succeeds();
        assert_names(&stderr, &["warning", "\"/var/log\" matched nothing"]);
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
        output.assert_restores_after(|data_dir| {
            assert_eq!(fs::read_dir(data_dir.join("log")).unwrap().count(), 0);
            assert!(!data_dir.join("dumps").exists());
            assert_eq!(names_in(&data_dir.join("notes")), ["dumps", "log"]);
        });
    }
}

#[test]
fn what_a_cluster_needs_cannot_be_excluded() {
    let Some(source) = fixtures::with_tablespace() else { return };
    let output = Output::new(source);
    for pattern in ["pg_wal", "*.conf", "base/5/*"] {
        output.backup("").args(["--exclude", pattern]).fails_naming(&[pattern, "needs"]);
    }
    output.backup("--exclude [").fails_naming(&["invalid exclusion"]);
    backup(source.port(), "-t blackhole -X none --exclude log").fails_naming(&["excluded"]);

    // Nothing but the files themselves shows that these patterns are harmful.
    for table in ["noise", "noise_in_space"] {
        let path = source.sql(&format!("SELECT pg_relation_filepath('{table}')"));
        for flags in ["-Fp", "-Ft -Z server-lz4 --no-check --no-manifest"] {
            let mut command = output.backup(flags);
            command.args(["--exclude", path.rsplit('/').next().unwrap()]);
            command.fails_naming(&[&path, "needs"]);
            output.assert_absent();
        }
    }
    for flags in ["-X stream", "-X fetch"] {
        output.backup(flags).arg("--exclude=*.done").fails_naming(&["pg_wal/", "needs"]);
        output.assert_absent();
    }
}
