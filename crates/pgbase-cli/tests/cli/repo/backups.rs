//! `pgbase repo init`, `backup` and `list`.

use std::fs;
use std::process::Command;

use pgbase_testkit::{Cluster, Postgres, RunCommand, give_to_server};
use serde_json::Value;

use super::place::{Place, id, report};
use crate::fixtures::shelf::summarizing;
use crate::program::{Launch, assert_names};

fn start(postgres: &Postgres) -> Cluster {
    let server = summarizing(postgres).start();
    server.create_noise_table("noise", "pg_default", 1500);
    server
}

fn change(server: &Cluster, round: usize) {
    server.sql(&format!("UPDATE noise SET id = -id WHERE id % 97 = {round}"));
}

#[track_caller]
fn assert_builds_on(report: &Value, parent: &Value) {
    assert_eq!(report["backup"]["parent"], id(parent), "{report}");
}

#[track_caller]
fn assert_full_because(report: &Value, cause: &str) {
    assert_eq!(report["backup"]["kind"], "full", "{report}");
    assert_names(report["reason"].as_str().unwrap(), &[cause]);
}

#[test]
fn all_three_sources_extend_one_chain() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (server, place) = (start(&postgres), Place::new(""));
    server.write_file("scratch.tmp", "not wanted");
    let mut reports = vec![place.back_up(&server, "-l sunday\u{1b}[2J")];
    assert_full_because(&reports[0], "no backup yet");
    let first_digest = server.table_digest("noise");
    for (round, flags) in ["-j 2", "--local", "--incremental --exclude *.tmp"].iter().enumerate() {
        change(&server, round);
        reports.push(place.back_up(&server, flags));
        assert_builds_on(&reports[round + 1], &reports[round]);
    }

    let listed = place.list();
    assert_eq!(listed, reports.iter().map(|it| it["backup"].clone()).collect::<Vec<_>>());
    let size = |index: usize, key: &str| listed[index][key].as_u64().unwrap();
    assert!(size(3, "stored_size") < size(0, "stored_size") / 2);
    assert!(size(3, "cluster_size").abs_diff(size(0, "cluster_size")) < 1 << 20);
    let table = place.command("list").run();
    assert_names(&table, &["PARENT", "TIMELINE", "incremental", "sunday", "MiB", id(&reports[3])]);
    assert!(!table.contains('\u{1b}'), "{table}");

    let newest = place.restore(&server, "newest", "");
    assert_eq!(newest.table_digest("noise"), server.table_digest("noise"));
    assert!(!place.path("newest/scratch.tmp").exists());
    assert!(place.path("newest/pg_wal/00000002.history").exists());
    let oldest = place.restore(&server, "oldest", &format!("--backup {}", id(&reports[0])));
    assert_eq!(oldest.table_digest("noise"), first_digest);
    assert_full_because(&place.back_up(&server, "--full"), "asked for");
}

#[test]
fn a_server_without_summaries_gets_full_backups_from_every_source() {
    let Some(postgres) = Postgres::version(13) else { return };
    let (server, place) = (crate::fixtures::roomy(&postgres).start(), Place::new("-Z lz4"));
    server.create_noise_table("noise", "pg_default", 300);
    for (round, flags) in ["", "-j 2", "--local"].iter().enumerate() {
        change(&server, round);
        assert_full_because(&place.back_up(&server, flags), "PostgreSQL 17");
        let copy = place.restore(&server, &round.to_string(), "");
        assert_eq!(copy.table_digest("noise"), server.table_digest("noise"));
    }
    let output = place.backup(&server, "--incremental --json").output().unwrap();
    assert!(!output.status.success());
    assert_names(&String::from_utf8(output.stdout).unwrap(), &["needs_full_backup"]);
    assert_eq!(place.list().len(), 3);
}

#[test]
fn the_parent_is_the_newest_true_ancestor() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (mut server, place) = (start(&postgres), Place::new(""));
    let promoted = server.standby();
    let first = place.back_up(&server, "");
    server.stop();
    Command::new("cp").arg("-a").arg(server.data_dir()).arg(place.path("cold")).run();
    server.start();
    change(&server, 1);
    promoted.catch_up_with(&server);
    promoted.promote();
    let second = place.back_up(&server, "");

    // The new timeline left before the second backup.
    change(&promoted, 2);
    assert_builds_on(&place.back_up(&promoted, ""), &first);
    let copy = place.restore(&server, "of-promoted", "");
    assert_eq!(copy.table_digest("noise"), promoted.table_digest("noise"));
    drop((copy, promoted));

    let third = place.back_up(&server, "");
    assert_builds_on(&third, &second);

    // A cold copy stays on the timeline, and writes other WAL past the positions of both.
    let cold = postgres.boot(place.path("cold"));
    cold.create_noise_table("other", "pg_default", 9000);
    let end = third["end_lsn"].as_str().unwrap();
    assert_eq!(cold.sql(&format!("SELECT pg_current_wal_flush_lsn() > '{end}'")), "t");
    assert_builds_on(&place.back_up(&cold, ""), &first);
    let copy = place.restore(&server, "of-cold", "");
    for table in ["noise", "other"] {
        assert_eq!(copy.table_digest(table), cold.table_digest(table));
    }
}

#[test]
fn nothing_builds_on_a_chain_that_has_lost_a_part() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (server, place) = (start(&postgres), Place::new(""));
    let [first, second, third] = [(); 3].map(|()| place.back_up(&server, ""));
    let objects = |report: &Value| place.path("repo/backups").join(id(report));

    fs::remove_file(objects(&second).join("backup_manifest")).unwrap();
    assert_names(&place.command("list").succeeds(), &[id(&third), "is missing"]);
    place.command("restore -D out").fails_naming(&[id(&second), "is missing"]);
    let fourth = place.back_up(&server, "");
    assert_builds_on(&fourth, &first);

    fs::write(objects(&fourth).join("0001.tar.zst"), "cut").unwrap();
    assert_names(&place.command("list").succeeds(), &[id(&fourth), "is cut short"]);
    assert_builds_on(&place.back_up(&server, ""), &first);

    fs::remove_dir_all(objects(&first)).unwrap();
    place.command("restore -D out").fails_naming(&[id(&first), "cannot be restored"]);
    assert!(!place.path("out").exists());
    assert_full_because(&place.back_up(&server, ""), "is whole");
}

#[test]
fn an_idle_standby_builds_on_a_backup_from_before_its_restartpoint() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (server, place) = (start(&postgres), Place::new(""));
    let standby = server.standby();
    let [first, ..] = [1, 2].map(|round| {
        server.sql("CHECKPOINT");
        change(&server, round);
        standby.catch_up_with(&server);
        place.back_up(&standby, "")
    });
    for flags in ["", "-j2", ""] {
        assert_eq!(place.back_up(&standby, flags)["backup"]["kind"], "incremental");
    }
    assert_eq!(place.list().last().unwrap()["parent"], id(&first));
    let copy = place.restore(&server, "copy", "");
    assert_eq!(copy.table_digest("noise"), server.table_digest("noise"));
}

#[test]
fn a_repository_inside_the_cluster_is_refused_and_one_without_its_settings_is_mended() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (server, place) = (start(&postgres), Place::new(""));
    let inside = server.data_dir().join("backups");
    place.command("init --repo").arg(&inside).succeeds();
    give_to_server(&inside);
    for flags in ["", "-j2", "--local"] {
        place.backup(&server, flags).arg("--repo").arg(&inside).fails_naming(&["is inside"]);
    }
    fs::remove_dir_all(inside).unwrap();

    place.back_up(&server, "");
    fs::remove_file(place.path("repo/repository.json")).unwrap();
    place.command("init -Z lz4").fails_naming(&[".tar.zst", "another codec"]);
    place.command("init").succeeds();
    place.command("verify").run();
}

#[test]
fn another_cluster_is_refused_before_its_checkpoint() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (server, place) = (start(&postgres), Place::new(""));
    let other = summarizing(&postgres).own_system_identifier().start();
    place.back_up(&server, "");
    let checkpoint = || other.sql("SELECT checkpoint_lsn FROM pg_control_checkpoint()");
    let before = checkpoint();
    for flags in ["", "--full", "-j 2"] {
        place.backup(&other, flags).fails_naming(&["system identifier", "of its own"]);
    }
    assert_eq!((checkpoint(), place.list().len()), (before, 1));
}

#[test]
fn runs_at_once_all_restore() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (server, place) = (start(&postgres), Place::new(""));
    for round in 0..2 {
        change(&server, round);
        let runs = ["", "-j 2"].map(|flags| place.backup(&server, flags).launch());
        runs.into_iter().for_each(|run| drop(run.succeeds()));
    }
    let listed = place.list();
    assert_eq!(listed.len(), 4);
    for backup in &listed {
        let id = backup["id"].as_str().unwrap();
        place.command(&format!("restore -N -D {id} --backup {id}")).succeeds();
        postgres.verify_backup(place.path(id)).unwrap();
    }
    let copy = place.boot(&server, listed[3]["id"].as_str().unwrap());
    assert_eq!(copy.table_digest("noise"), server.table_digest("noise"));
}

#[test]
fn a_place_that_is_no_repository_of_this_release_is_refused_by_name() {
    let place = Place::new("-Z zstd:5");
    assert_eq!(report(&mut place.command("init -Z zstd:5"))["compression"], "zstd:level=5");
    place.command("init -Z gzip").fails_naming(&["already", "other settings"]);
    place.command("init --repo .").fails_naming(&["not empty", "repo/repository.json"]);
    place.command("init --repo new -Z server-zstd").fails_naming(&["not by the server"]);
    place.command("init --repo new -Z zstd:99").fails_naming(&["99"]);
    place.command("list --repo absent").fails_naming(&["absent", "no repository"]);
    place.command("list --repo s3:/bucket").fails_naming(&["--repo", "not a URL"]);
    place.command("list").env("PGBASE_REPO", "").fails_naming(&["--repo or PGBASE_REPO"]);
    place.command("restore -D out").fails_naming(&["has no backup"]);
    place.command("restore -D out --backup ../x").fails_naming(&["not a backup id"]);

    let path = place.path("repo/repository.json");
    let settings = fs::read_to_string(&path).unwrap();
    fs::write(&path, settings.replace("\"version\": 1", "\"version\": 2")).unwrap();
    place.command("list").fails_naming(&["format version 2", "upgrade"]);
    fs::write(&path, settings.replace("level=5", "level=6")).unwrap();
    place.command("list").fails_naming(&["repository.json", "damaged"]);
}

#[cfg(all(feature = "age", feature = "object-store"))]
#[test]
fn an_encrypted_bucket_needs_its_key_only_to_restore() {
    use pgbase_testkit::{HttpProxy, S3Server};

    use crate::encryption::Key;

    let Some(postgres) = Postgres::at_least(17) else { return };
    let (Some(s3), Some(key), Some(wrong)) = (S3Server::shared(), Key::new(), Key::new()) else {
        return;
    };
    let (server, prefix, flaky) = (start(&postgres), s3.prefix(), HttpProxy::flaky(s3.port()));
    let mut variables = S3Server::variables(s3.port());
    variables.push(("PGBASE_REPO", prefix.url()));
    let place = Place::with_variables(&key.encrypt_to(), variables);
    let first = place.back_up(&server, "");
    change(&server, 1);
    let second = report(place.backup(&server, "-j 2").envs(S3Server::variables(flaky.port())));
    assert_builds_on(&second, &first);

    place.command("restore -D out").fails_naming(&["key|identity"]);
    place.command(&format!("restore -D out {}", wrong.identity())).fails_naming(&["key|identity"]);
    assert!(!place.path("out").exists());
    let mut restore = place.command("restore -N -D out");
    restore.env("PGBASE_IDENTITY", &key.file).envs(S3Server::variables(flaky.port())).succeeds();
    assert_eq!(place.boot(&server, "out").table_digest("noise"), server.table_digest("noise"));
}
