//! Directories that are not the command's to change.

use std::fs;
use std::process::Command;

use pgbase_testkit::{FileSystem, Mount, Postgres, RunCommand, Scratch, is_root};

use super::{BOTH, Copy, Via, assert_refused, delta, mapping, quiet, shell};
use crate::fixtures;
use crate::program::Launch;

#[test]
fn what_is_not_a_copy_of_the_cluster_is_refused() {
    let (Some(source), Some(postgres)) = (fixtures::simple(), Postgres::newest()) else { return };
    let mut other = postgres.cluster().own_system_identifier().start();
    other.stop();
    for via in BOTH {
        let command = delta(source, via, other.data_dir(), "");
        assert_refused(command, other.data_dir(), &["another cluster"]);
    }
    let copy = Copy::of(source);
    for script in [
        "mv data/global elsewhere; ln -s ../elsewhere data/global",
        "rm data/global; mv elsewhere data/global; echo damaged > data/global/pg_control",
        "rm -r data; mkdir data; echo thesis > data/notes",
        "touch data/pgbase_unfinished",
    ] {
        shell(copy.home.path(), script);
        assert_refused(copy.update(source, Via::Sql, ""), copy.home.path(), &["neither a cluster"]);
    }

    // A run that fails before its first change leaves nothing.
    let absent = copy.home.join("absent");
    delta(&other, Via::Sql, &absent.join("data"), "").fails_naming(&["connect"]);
    assert!(!absent.exists());
}

#[test]
fn a_running_server_and_the_source_are_refused() {
    let Some(postgres) = Postgres::newest() else { return };
    let source = quiet(&postgres).start();
    let location = source.create_tablespace("space");
    source.create_noise_table("noise", "space", 50);
    let (copy, digest) = (Copy::of(&source), source.table_digest("noise"));
    let in_use = ["running server|being backed up|being read"];
    for via in BOTH {
        let home = source.data_dir().parent().unwrap();
        for directory in [source.data_dir(), &source.data_dir().join("new"), home] {
            let mut command = delta(&source, via, directory, "");
            command.args(mapping(&source, &copy.home.join("new"))).fails_naming(&in_use);
        }
        // A copy of the source's directory has the source's links.
        let twin = Copy::new();
        Command::new("cp").arg("-a").arg(&copy.data).arg(&twin.data).run();
        let relink = format!("ln -sfn {} $(echo pg_tblspc/*)", location.display());
        shell(&twin.data, &relink);
        let mut command = delta(&source, via, &twin.data, "");
        command.args(mapping(&source, &location));
        assert_refused(command, &twin.data, &in_use);
    }

    let mut running = postgres.boot(&copy.data);
    copy.update(&source, Via::Sql, "").fails_naming(&["running server"]);
    let lock_file = copy.data.join("postmaster.pid");
    fs::rename(&lock_file, copy.home.join("lock")).unwrap();
    copy.update(&source, Via::Sql, "").fails_naming(&["running server"]);
    fs::rename(copy.home.join("lock"), &lock_file).unwrap();
    assert_eq!([&running, &source].map(|it| it.table_digest("noise")), [digest.clone(), digest]);
    running.stop();

    // The first process is another user's, unless this one is root's.
    fs::write(&lock_file, "1\n").unwrap();
    assert_refused(copy.update(&source, Via::Sql, ""), copy.home.path(), &["running", "process 1"]);
    // What a copy of the running source holds.
    fs::copy(source.data_dir().join("postmaster.pid"), &lock_file).unwrap();
    copy.update(&source, Via::Sql, "").succeeds();
    copy.assert_equals_a_new_backup_of(&source);
}

#[test]
fn a_server_is_known_where_its_processes_cannot_be_seen() {
    let Some(postgres) = Postgres::newest().filter(|_| is_root()) else { return };
    let primary = quiet(&postgres).start();
    let standby = primary.standby();
    standby.catch_up_with(&primary);
    for (source, server, namespace, sign) in [
        (&primary, &primary, "--ipc", "running"),
        (&standby, &standby, "--ipc", "running"),
        (&primary, &standby, "--mount", "shared memory"),
        (&primary, &standby, "--ipc", "\" is in use"),
    ] {
        let update = delta(source, Via::Sql, server.data_dir(), "");
        let mut apart = pgbase_testkit::clean_command("unshare");
        apart.args(["--pid", "--fork", "--mount-proc", namespace]).arg(update.get_program());
        apart.args(update.get_args()).fails_naming(&["running", sign]);
        assert!(server.data_dir().join("global/pg_control").exists());
    }
}

#[test]
fn only_the_tablespace_and_wal_directories_of_the_copy_are_changed() {
    let Some(source) = fixtures::with_tablespace() else { return };
    let (copy, other) = (Copy::of(source), Copy::of(source));
    let home = copy.home.path();
    assert_refused(delta(source, Via::Sql, &copy.data, ""), home, &["-T OLD=NEW"]);

    let mut command = delta(source, Via::Sql, &copy.data, "");
    command.args(mapping(source, &other.space));
    assert_refused(command, other.home.path(), &["not empty", "links to"]);

    let papers = Scratch::new();
    fs::write(papers.join("thesis"), "").unwrap();
    let waldir = |path: &std::path::Path| {
        copy.update(source, Via::Sql, &format!("--waldir {}", path.display()))
    };
    assert_refused(waldir(papers.path()), papers.path(), &["not empty", "links to"]);

    shell(home, "mkdir space/PG_12_201909212");
    assert_refused(copy.update(source, Via::Sql, ""), home, &["PG_12_201909212"]);
    shell(home, "rmdir space/PG_12_201909212; cp -al data last-night");
    assert_refused(copy.update(source, Via::Sql, ""), home, &["also belongs", "last-night"]);

    shell(home, "rm -r last-night data/backup_label; mv data/pg_wal wal; ln -s ../wal data/pg_wal");
    assert_refused(waldir(&copy.data.join("pg_wal")), home, &["inside"]);
    shell(home, "for f in wal/0*; do echo x | dd of=$f bs=1 seek=25 conv=notrunc; done");
    assert_refused(waldir(&home.join("wal")), home, &["another cluster"]);
}

#[test]
fn a_file_system_of_its_own_is_filled_but_a_stray_one_is_not_emptied() {
    let Some(source) = fixtures::simple() else { return };
    let Some(mount) = Mount::in_memory(FileSystem::Ext4, 200) else { return };
    shell(mount.path(), "mkdir -p lost+found");
    delta(source, Via::Sql, mount.path(), "").succeeds();
    assert!(mount.path().join("lost+found").exists());
    source.postgres().verify_backup(mount.path()).unwrap();

    // The mount ends with the namespace, and the file must be there until then.
    let update = delta(source, Via::Sql, mount.path(), "");
    for what in ["-t tmpfs none", "--bind lost+found"] {
        let script = format!(
            r#"mkdir -p stray; mount {what} stray; touch stray/file
               "$@" || test ! -e stray/file || {{ echo spared >&2; exit 1; }}"#
        );
        let mut apart = pgbase_testkit::clean_command("unshare");
        apart.current_dir(mount.path()).args(["--mount", "sh", "-ec", &script, "sh"]);
        apart.arg(update.get_program()).args(update.get_args());
        apart.fails_naming(&["mounted", "spared"]);
    }
}
