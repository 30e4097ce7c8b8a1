//! Outputs that lie inside one another or inside a backup, and URLs that are none.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use pgbase_testkit::{RunCommand, Scratch};

use crate::fixtures::{self, Source};
use crate::output::{Output, names_in};
use crate::program::{Launch, backup, pgbase};

fn listing(directory: &Scratch) -> String {
    Command::new("sh").args(["-c", "find . | sort"]).current_dir(directory).run()
}

/// `command` in `scratch`, with `@` in `flags` for that directory and `OLD` for the tablespace.
fn within(scratch: &Scratch, source: &Source, mut command: Command, flags: &str) -> Command {
    let old = source.tablespace.as_deref().unwrap_or(Path::new("")).to_str().unwrap();
    let flags = flags.replace("OLD", old).replace('@', scratch.path().to_str().unwrap());
    command.current_dir(scratch).args(flags.split(' '));
    command
}

#[test]
fn the_parts_of_one_backup_stay_apart() {
    let Some(source) = fixtures::with_tablespace() else { return };
    let scratch = Scratch::new();
    fs::create_dir(scratch.join("empty")).unwrap();
    symlink("empty", scratch.join("link")).unwrap();
    let before = listing(&scratch);
    for flags in [
        "-D data -T OLD=@/data/space",
        "-D space/data -T OLD=@/space",
        "-D data -T OLD=@/space --waldir @/data/wal",
        "-D wal/data -T OLD=@/space --waldir @/wal",
        "-D data -T OLD=@/wal/space --waldir @/wal",
        "-D data -T OLD=@/space --waldir @/space/wal",
        "-D empty -T OLD=@/link/space",
        "-D link -T OLD=@/space --waldir @/absent/../empty/wal",
    ] {
        // No server listens on this port, so the refusal comes before any connection.
        within(&scratch, source, backup(1, ""), flags).fails_naming(&["is inside"]);
        assert_eq!(listing(&scratch), before, "{flags}");
    }

    within(&scratch, source, backup(source.port(), "-N"), "-Ft -D tar").succeeds();
    for flags in ["-o out -T OLD=@/out/space", "-o link/out -T OLD=@/empty"] {
        let before = listing(&scratch);
        within(&scratch, source, pgbase("combine tar"), flags).fails_naming(&["is inside"]);
        assert_eq!(listing(&scratch), before, "{flags}");
    }
}

#[test]
fn nothing_is_written_inside_a_finished_backup() {
    let Some(source) = fixtures::with_tablespace() else { return };
    let scratch = Scratch::new();
    let run = |command, flags: &str| within(&scratch, source, command, flags);
    let take = |flags: &str| run(backup(source.port(), "-N"), flags);
    take("-D plain -T OLD=@/space --waldir @/wal").succeeds();
    take("-Ft -D tar").succeeds();
    take("-Ft -Z lz4 -D input").succeeds();
    symlink("plain/base", scratch.join("link")).unwrap();

    let before = listing(&scratch);
    let places = "plain/new plain/pg_twophase tar/new/deep link/new link/../new absent/../tar/new \
                  plain/pg_tblspc/../new plain/pg_wal/new space/new";
    for place in places.split(' ') {
        for mut command in [
            take(&format!("-D {place} -T OLD=@/other")),
            take(&format!("-Ft -D {place}")),
            take(&format!("-D other -T OLD=@/another --waldir @/{place}")),
            run(pgbase("combine input"), &format!("-o {place} -T OLD=@/other")),
            run(pgbase("extract tar/pg_wal.tar"), &format!("-C {place}")),
        ] {
            command.fails_naming(&["inside the backup"]);
        }
    }
    for place in ["plain/new", "tar/new", "link/new", "space/new"] {
        take(&format!("-D other -T OLD=@/{place}")).fails_naming(&["inside the backup"]);
        run(pgbase("combine input"), &format!("-o other -T OLD=@/{place}"))
            .fails_naming(&["inside the backup"]);
    }
    for place in ["plain", "tar", "space"] {
        run(pgbase("extract tar/pg_wal.tar -C"), place).fails_naming(&["inside the backup"]);
    }
    for place in ["plain", "tar", "plain/pg_twophase"] {
        let receive =
            pgbase(&format!("receivewal -h 127.0.0.1 -p {} -U postgres -n", source.port()));
        run(receive, &format!("-D {place}")).fails_naming(&["inside the backup"]);
    }
    assert_eq!(listing(&scratch), before);

    take("-D tar/absent/../../beside -T OLD=@/beside-space").succeeds();
    for name in ["plain", "tar", "beside"] {
        run(pgbase("verify"), name).succeeds();
    }
    source.assert_restored_in(&source.postgres().boot(scratch.join("beside")));
}

#[test]
fn nothing_is_written_inside_a_backup_that_is_being_taken() {
    let Some(source) = fixtures::simple() else { return };
    let (output, proxy) = (Output::new(source), source.stalling_proxy());
    let mut running = output.backup_from(proxy.port(), "").launch();
    running.wait_until("the backup begins", || output.directory.join("backup_label").exists());
    let inner = output.directory.join("inner");
    backup(source.port(), "-D").arg(&inner).fails_naming(&["inside the backup"]);
    assert!(!inner.exists());
}

#[test]
fn a_stray_manifest_does_not_make_a_backup() {
    let Some(source) = fixtures::simple() else { return };
    let restored = Output::new(source);
    restored.backup("-N").succeeds();
    let _running = restored.assert_restores();
    assert!(restored.directory.join("backup_manifest").exists());

    let home = Scratch::new();
    fs::copy(restored.directory.join("backup_manifest"), home.join("backup_manifest")).unwrap();
    for directory in [restored.directory.join("backups"), home.join("backups")] {
        backup(source.port(), "-N -Ft -D").arg(&directory).succeeds();
        pgbase("verify").arg(&directory).succeeds();
    }
}

#[test]
fn a_mistyped_url_does_not_become_a_directory() {
    let Some(source) = fixtures::simple() else { return };
    let scratch = Scratch::new();
    let run = |mut command: Command, place: &str| {
        command.current_dir(&scratch).arg(place);
        command
    };
    let mistyped = "s3:/vault/one|s3:vault|S3:/vault|gs//vault|az;//vault| s3://vault|://vault|\
                    s3:\\\\vault|https:/vault|s3+http://me:secret@vault|me@vault:/backups";
    let take_urls = [
        "backup -D",
        "backup -Ft -D",
        "backup -D out -i",
        "verify",
        "combine -o out",
        "combine absent -o",
    ];
    let take_paths = [
        "extract absent -C",
        "extract",
        "receivewal -D",
        "backup -Ft -D - --spool-dir",
        "backup -D out --source-dir",
        "verify absent -m",
        "verify absent -w",
        "man -C",
    ];
    let command = |flags: &str| match flags.split_once(' ') {
        Some(("backup", flags)) => backup(source.port(), flags),
        Some(("receivewal", flags)) => pgbase(&format!("receivewal -h 127.0.0.1 -p 1 -n {flags}")),
        _ => pgbase(flags),
    };
    for place in mistyped.split('|') {
        for flags in take_urls.into_iter().chain(take_paths) {
            let said = run(command(flags), place).fails_naming(&["URL", "\"./\""]);
            assert!(!said.contains("secret"), "{said}");
        }
    }
    for flags in take_paths {
        run(command(flags), "s3://vault/one").fails_naming(&["must be a local path"]);
    }
    assert_eq!(names_in(scratch.path()), [""; 0]);

    for place in ["./s3:/vault/one", "db1:5432", "2030-01-01T10:00/s3:"] {
        run(backup(source.port(), "-N -Ft -Z lz4 -D"), place).succeeds();
        run(pgbase("verify"), place).succeeds();
    }
}

#[test]
fn the_library_takes_no_url_for_a_directory() {
    use pgbase::{Context, DirectoryStore, DirectoryTarget, Extract, Store, Target, TargetError};
    let (url, context) = ("s3:/vault/one", Context::new());
    for error in [
        DirectoryStore::new(url).prepare(&context).unwrap_err(),
        DirectoryTarget::new(url).prepare(&context).unwrap_err(),
        Extract::new(std::io::empty(), url).run().unwrap_err(),
    ] {
        assert!(matches!(error.downcast_ref(), Some(TargetError::Url { .. })), "{error}");
    }
}
