//! `pgbase repo expire`.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use pgbase_testkit::{Postgres, wait_until};
use serde_json::json;

use super::{Site, add, promoted, report, rows, switch};
use crate::program::Launch;

#[test]
fn what_is_kept_recovers_and_a_restored_server_keeps_its_wal() {
    let (Some(postgres), Some(key)) = (Postgres::at_least(17), crate::encryption::Key::new())
    else {
        return;
    };
    let site = Site::new(postgres, &key.encrypt_to());
    let identity = key.identity();
    let with_key: Vec<_> = identity.split_whitespace().collect();
    pgbase_testkit::give_to_server(with_key[1]);
    let server = site.start();
    let old = site.back_up(&server, "--full");
    add(&server, 1);
    let old_segment = switch(&server);
    let old_child = site.back_up(&server, "--incremental");
    add(&server, 2);
    let new = site.back_up(&server, "--full");
    let time = add(&server, 3);
    add(&server, 4);
    let new_child = site.back_up(&server, "--incremental");
    add(&server, 5);
    switch(&server);

    let dead = site.repository.join("backups/20200101T000000Z-dead");
    fs::create_dir(&dead).unwrap();
    fs::write(dead.join("0000.tar.zst.age"), "half").unwrap();
    let everything = site.objects("");
    site.command("expire --keep-full 0").fails_naming(&["keep nothing"]);
    site.command("expire --keep-window 0d").fails_naming(&["keep nothing"]);
    site.command("expire").fails_naming(&["--keep-full", "--keep-window"]);
    assert_eq!(
        report(&mut site.command("expire --keep-window 1h --dry-run"))["removed"],
        json!([])
    );
    let preview = report(&mut site.command("expire --keep-full 1 --dry-run"));
    assert_eq!(preview["removed"], json!([old_child, old]));
    assert_eq!(site.objects("").len(), everything.len());

    let (mut restore, waiting) = site.restore(&[&["--backup", &old], &with_key[..]].concat());
    restore.succeeds();
    let expired = report(&mut site.command("expire --keep-full 1"));
    assert_eq!(
        (&expired["removed"], &expired["kept"]),
        (&preview["removed"], &json!([new, new_child]))
    );
    assert!(!dead.exists() && site.objects(&old).is_empty());
    assert_eq!(rows(&promoted(site.postgres.boot(waiting))), "12345");
    wait_until("the lease is released", || site.objects("leases/").is_empty());

    // One that is never started lapses.
    site.restore(&with_key).0.succeeds();
    let long_ago = SystemTime::now() - Duration::from_secs(4 * 86_400);
    File::open(&site.objects("leases/")[0]).unwrap().set_modified(long_ago).unwrap();
    site.command("expire --keep-full 1").succeeds();
    assert!(site.objects(&old_segment).is_empty() && site.objects("leases/").is_empty());
    site.command("check").succeeds();
    assert_eq!(rows(&site.recover(&[&["--target-time", &time], &with_key[..]].concat())), "123");

    site.command("expire --keep-window 1ms").succeeds();
    assert_eq!(rows(&site.recover(&with_key)), "12345");
}
