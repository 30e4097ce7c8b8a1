//! Backups that do not come to the client's disk.

use pgbase_testkit::Scratch;

use crate::fixtures::{self, Source};
use crate::output::{Output, names_in};
use crate::program::{Launch, backup};

/// Runs a backup that must write nothing here, and returns the command that the server got.
fn command_sent(source: &Source, flags: &str) -> String {
    let here = Scratch::new();
    let label = here.path().to_str().unwrap();
    backup(source.port(), flags).args(["-l", label]).current_dir(&here).succeeds();
    assert_eq!(names_in(here.path()), [""; 0]);
    source.log().lines().find(|line| line.contains(label)).expect("no BASE_BACKUP").to_owned()
}

#[test]
fn the_client_blackhole_receives_and_discards() {
    let Some(source) = fixtures::with_tablespace() else { return };
    for flags in ["-X none", "-Fp -X fetch", "-Ft -X none", "-Ft -Z client-lz4 -X fetch"] {
        let sent = command_sent(source, &format!("-t client-blackhole {flags}"));
        assert!(!sent.contains("blackhole") && !sent.contains("lz4"), "{sent}");
    }
}

#[test]
fn the_server_blackhole_has_two_names() {
    let Some(source) = fixtures::with_tablespace() else { return };
    for name in ["server-blackhole", "blackhole"] {
        let sent = command_sent(source, &format!("-t {name} -X none"));
        assert!(sent.contains("TARGET 'blackhole'"), "{sent}");
    }
}

#[test]
fn the_server_writes_a_backup_to_its_own_path() {
    let Some(source) = fixtures::with_tablespace() else { return };
    let scratch = Scratch::new();
    let mut output = Output::new(source);
    output.directory = scratch.server_dir("it's here");
    let mut command = backup(source.port(), "-X fetch -Z lz4");
    command.arg(format!("--target=server:{}", output.name())).succeeds();
    assert!(output.directory.join("base.tar.lz4").exists());

    command.fails_naming(&["not empty", output.name()]);
    output.assert_restores();
}

#[test]
fn a_target_refuses_what_it_cannot_do() {
    let Some(source) = fixtures::simple() else { return };
    for (flags, named) in [
        ("-t client-blackhole -X stream", "stream"),
        ("-t client-blackhole -X none -R", "-R|recovery"),
        ("-t server-blackhole -X stream", "stream"),
        ("-t server-blackhole -X none -Z client-gzip", "compress"),
        ("-t server-blackhole -X none -Fp", "format"),
        ("-t nowhere -X none", "nowhere"),
    ] {
        backup(source.port(), flags).fails_naming(&[named]);
    }
    let output = Output::new(source);
    output.backup("-t server-blackhole -X none").fails_naming(&["target"]);
    output.assert_absent();
}
