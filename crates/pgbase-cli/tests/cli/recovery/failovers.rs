//! Archiving and recovery after a primary has failed.

use std::fs;

use pgbase_testkit::{Cluster, MAJORS, Postgres, RunCommand, wait_until};

use super::{Site, add, promoted, rows, switch};
use crate::program::Launch;

/// Waits until the server has archived all that it means to.
#[track_caller]
fn await_drained(server: &Cluster) {
    wait_until("nothing waits for the archiver", || {
        let entries = fs::read_dir(server.data_dir().join("pg_wal/archive_status")).unwrap();
        !entries.flatten().any(|it| it.path().extension().is_some_and(|it| it == "ready"))
    });
}

#[test]
fn a_standby_that_always_archives_follows_a_failover() {
    for postgres in [Postgres::version(MAJORS[0]), Postgres::newest()].into_iter().flatten() {
        let site = Site::new(postgres, "");
        let mut primary = site.builder().setting("archive_mode", "always").start();
        primary.sql("CREATE TABLE t (n int)");
        let heir = primary.standby();
        let follower = heir.standby();
        site.back_up(&primary, "");
        add(&primary, 1);
        follower.catch_up_with(&primary);
        primary.crash();
        heir.promote();
        add(&heir, 2);
        switch(&heir);
        follower.catch_up_with(&heir);
        await_drained(&follower);
        assert_eq!(site.objects(".partial").len(), 2, "{:?}", site.objects("wal/"));
        site.command("verify").succeeds();
        assert_eq!(rows(&site.recover(&[])), "12");
        assert_eq!(rows(&site.recover(&["--target-timeline", "1"])), "1");
    }
}

#[test]
fn two_promotions_within_one_segment_both_archive_and_the_longer_end_counts() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(postgres, "");
    let mut primary = site.start();
    let (early, mut late) = (primary.standby(), primary.standby());
    site.back_up(&primary, "");
    add(&primary, 1);
    early.catch_up_with(&primary);
    early.promote();
    wait_until("its last segment is archived", || site.objects(".partial").len() == 1);
    let time = add(&primary, 2);
    add(&primary, 3);
    late.catch_up_with(&primary);
    primary.crash();
    // By this file the second server knows that timeline 2 is taken.
    let history = "pg_wal/00000002.history";
    late.sql("ALTER SYSTEM SET recovery_target_timeline = 1");
    late.restart();
    late.write_file(history, fs::read(early.data_dir().join(history)).unwrap());
    late.promote();
    await_drained(&late);
    assert_eq!(site.objects(".partial").len(), 2);
    assert_eq!(rows(&site.recover(&["--target-timeline", "1", "--target-time", &time])), "12");
    assert_eq!(rows(&site.recover(&[])), "123");
}

#[test]
fn a_standby_is_not_sent_past_a_fork() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(postgres, "");
    let old = site.start();
    site.back_up(&old, "");
    let fork = add(&old, 1);
    add(&old, 2);
    switch(&old);
    let new = site.recover(&["--target-time", &fork, "--keep-archiving"]);
    wait_until("the history is archived", || !site.objects("00000002.history").is_empty());
    site.refuses(&["--standby", &new.conninfo()], &["no segment of timeline 2", "repo check"]);

    site.at(&new, "check").run();
    let standby = site.boot(&["--standby", &new.conninfo()]);
    add(&new, 7);
    standby.catch_up_with(&new);
    assert_eq!(rows(&standby), "17");
}

#[test]
fn a_restore_in_place_spares_the_commits_that_a_crash_left_unarchived() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(postgres, "");
    let mut server = site.start();
    site.back_up(&server, "");
    add(&server, 1);
    switch(&server);
    add(&server, 2);
    let last = server.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
    server.crash();
    let restore = || {
        let mut command = site.command("restore -N --delta -D");
        command.arg(server.data_dir());
        command
    };
    restore().fails_naming(&["commits that the archive lacks", &last]);

    let partial = site.scratch.join(format!("{last}.partial"));
    fs::copy(server.data_dir().join("pg_wal").join(&last), &partial).unwrap();
    site.command("wal-push").arg(partial).succeeds();
    restore().succeeds();
    server.start();
    assert_eq!(rows(&promoted(server)), "12");
}
