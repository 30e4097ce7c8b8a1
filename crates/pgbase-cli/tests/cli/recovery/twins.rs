//! Two copies that cannot know of each other both take timeline 2.

use pgbase_testkit::Postgres;

use super::{Site, add, rows, switch};
use crate::program::Launch;

#[test]
fn copies_that_share_a_timelines_number_are_not_mixed() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(postgres, "");
    let old = site.start();
    let ancestor = site.back_up(&old, "--full");
    let first = add(&old, 1);
    let second = add(&old, 2);
    add(&old, 3);
    switch(&old);

    // This one has the very history of the one that will archive.
    let twin = site.recover(&["--target-time", &second]);
    add(&twin, 5);
    let of_twin = site.back_up(&twin, "--full");
    let trial = site.recover(&["--target-time", &first]);
    for _ in 0..8 {
        trial.sql("SELECT pg_create_restore_point('onward'), pg_switch_wal()");
    }
    add(&trial, 6);
    let of_trial = site.back_up(&trial, "--full");

    let heir = site.recover(&["--backup", &ancestor, "--target-time", &second, "--keep-archiving"]);
    for number in [7, 8, 9] {
        add(&heir, number);
        switch(&heir);
    }
    site.refuses(&[], &[&of_trial, "two servers", "--backup"]);
    site.refuses(&["--backup", &of_twin], &[&of_twin, "two servers"]);
    assert_eq!(rows(&site.recover(&["--backup", &ancestor])), "12789");
    assert_eq!(rows(&site.recover(&["--backup", &of_trial, "--target-immediate"])), "16");

    site.at(&trial, "backup -c fast").fails_naming(&["timeline 2", "new repository"]);
    add(&trial, 4);
    let segment = trial.sql("SELECT pg_walfile_name(pg_switch_wal())");
    let mut push = site.command("wal-push");
    push.arg(trial.data_dir().join("pg_wal").join(&segment));
    push.fails_naming(&["00000002.history", "other contents"]);
    assert!(site.objects(&segment).is_empty());
}
