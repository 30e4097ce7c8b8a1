//! Directories and targets that would make a backup unsafe.

use std::fs;
use std::process::Command;

use pgbase_core::{Backup, DirectoryStore, TarTarget, TargetError};
use pgbase_local::{LocalError, LocalSource};
use pgbase_testkit::{Postgres, RunCommand, Scratch};

use crate::{config, directory, discard, small, source, source_in};

#[test]
fn only_the_servers_own_directory_is_taken() {
    let Some(postgres) = Postgres::newest() else { return };
    let (server, scratch) = (small(&postgres).start(), Scratch::new());
    server.sql(
        "CREATE ROLE plain LOGIN; GRANT EXECUTE ON FUNCTION pg_backup_start, pg_backup_stop TO plain;
         ALTER ROLE plain SET statement_timeout = 20",
    );
    let (standby, copy) = (server.standby(), scratch.join("copy"));
    Command::new("cp").arg("-a").args([server.data_dir(), &copy]).run();
    let plain = config(&server).set("user", "plain").unwrap().set("dbname", "postgres").unwrap();
    let as_plain = |path: &_| {
        LocalSource::new(plain.clone(), path).checkpoint(pgbase_client::Checkpoint::Fast)
    };
    let assert_wrong = |source, why: &str| {
        let error = discard(source).run().unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(LocalError::WrongDirectory { .. })), "{error}");
        assert!(error.to_string().contains(why), "{error}");
    };
    assert_wrong(as_plain(standby.data_dir()), "postmaster.pid");
    assert_wrong(source_in(&standby, server.data_dir()), "postmaster.pid");
    assert_wrong(source_in(&server, scratch.path()), "no postmaster.pid");
    assert_wrong(source_in(&server, &copy), "a copy");

    // As a copy looks from a container, in which the original cannot be seen.
    let lock = fs::read_to_string(copy.join("postmaster.pid")).unwrap();
    let lock = lock.replace(server.data_dir().to_str().unwrap(), copy.to_str().unwrap());
    fs::write(copy.join("postmaster.pid"), lock).unwrap();
    assert_wrong(source_in(&server, &copy), "differs");
    assert_wrong(as_plain(&copy), "checkpoint");
    discard(as_plain(server.data_dir())).run().unwrap();
}

#[test]
fn a_target_inside_the_source_is_refused_before_anything_is_made() {
    let Some(postgres) = Postgres::newest() else { return };
    let (server, scratch) = (small(&postgres).start(), Scratch::new());
    let (space, data) = (server.create_tablespace("space"), server.data_dir());
    let in_space = fs::read_dir(&space).unwrap().next().unwrap().unwrap().path().join("new");
    std::os::unix::fs::symlink(data.join("base"), scratch.join("link")).unwrap();
    let (out, from) = (scratch.join("out"), || source(&server));
    let before = data.metadata().unwrap().modified().unwrap();
    for backup in [
        Backup::new(from(), directory(&data.join("new/deep"), &[])),
        Backup::new(from(), directory(&scratch.join("absent/../link/../new"), &[])),
        Backup::new(from(), directory(&out, &[]).wal_directory(data.join("new"))),
        Backup::new(from(), directory(&out, &[(space.clone(), in_space)])),
        Backup::new(from(), TarTarget::new(DirectoryStore::new(data.join("new")))),
    ] {
        let error = backup.run().unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(TargetError::InsideSource { .. })), "{error}");
    }
    assert_eq!(data.metadata().unwrap().modified().unwrap(), before);
    let unmapped = Backup::new(from(), directory(&out, &[])).run().unwrap_err();
    assert!(matches!(unmapped.downcast_ref(), Some(TargetError::NotEmpty { .. })), "{unmapped}");
    assert!(discard(from().label("a\nb")).run().unwrap_err().to_string().contains("line break"));
}

#[test]
fn a_tablespace_that_is_not_mounted_here_fails_the_backup() {
    let Some(postgres) = Postgres::newest() else { return };
    let server = small(&postgres).start();
    let location = server.create_tablespace("elsewhere");
    fs::rename(&location, location.with_extension("hidden")).unwrap();
    fs::create_dir(&location).unwrap();
    let error = discard(source(&server)).run().unwrap_err();
    assert!(
        matches!(error.downcast_ref(), Some(LocalError::UnreachableTablespace { .. })),
        "{error}"
    );
}
