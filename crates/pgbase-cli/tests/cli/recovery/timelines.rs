//! Recovery across forks.

use pgbase_testkit::{Postgres, wait_until};

use super::{Site, add, promoted, report, rows, switch};
use crate::program::{Launch, assert_names};

#[test]
fn the_backup_is_chosen_by_history_and_the_timeline_by_time() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(postgres, "");
    let old = site.start();
    let ancestor = site.back_up(&old, "--full");
    let fork = add(&old, 1);
    let after_fork = add(&old, 2);
    add(&old, 3);
    let stranger = site.back_up(&old, "--full");
    switch(&old);

    let new = site.recover(&["--target-time", &fork, "--keep-archiving"]);
    wait_until("the history is archived", || !site.objects("00000002.history").is_empty());
    // Timeline 2 has no segment yet, and timeline 1's copy of its first one goes past the fork.
    assert_eq!(rows(&site.recover(&[])), "1");

    let on_new = add(&new, 7);
    add(&new, 8);
    switch(&new);
    let restored = report(&mut site.restore(&[]).0);
    assert_eq!(restored["backup"]["id"], *ancestor);
    assert_eq!(restored["recovery"]["timeline"], 2);
    let newest = site.recover(&[]);
    assert_eq!(rows(&newest), "178");
    assert_eq!(newest.sql("SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)"), "00000003");
    assert_eq!(rows(&site.recover(&["--target-time", &on_new])), "17");
    assert_eq!(rows(&site.recover(&["--target-time", &after_fork])), "12");
    assert_eq!(rows(&site.recover(&["--backup", &stranger])), "123");
    site.refuses(
        &["--backup", &stranger, "--target-timeline", "2"],
        &["does not descend", "timeline 2: "],
    );

    add(&old, 4);
    switch(&old);
    assert_names(&site.restore(&["--dry-run"]).0.succeeds(), &["timeline 1 was written later"]);
    assert_eq!(rows(&site.recover(&["--target-timeline", "1"])), "1234");

    // The only backup that leads to the highest timeline is not among the newest.
    assert_eq!(
        report(&mut site.command("expire --keep-full 1"))["kept"],
        serde_json::json!([ancestor, stranger])
    );
    assert_eq!(rows(&site.recover(&[])), "178");
}

#[test]
fn a_failover_is_followed_and_a_standbys_backup_does_not_stand_by() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(postgres, "");
    let mut primary = site.start();
    let standby = primary.standby();
    add(&primary, 1);
    standby.catch_up_with(&primary);
    site.back_up(&standby, "--full");
    switch(&primary);
    let before = add(&primary, 2);
    add(&primary, 3);
    standby.catch_up_with(&primary);
    primary.crash();
    standby.promote();
    wait_until("the last segment is archived", || !site.objects(".partial").is_empty());
    assert_eq!(rows(&site.recover(&[])), "123");

    add(&standby, 4);
    switch(&standby);
    site.at(&standby, "check").succeeds();
    assert_eq!(rows(&site.recover(&["--target-time", &before])), "12");
    let copy = promoted(site.boot(&[]));
    assert_eq!(rows(&copy), "1234");
    assert_eq!(copy.sql("SHOW primary_conninfo"), "");
}
