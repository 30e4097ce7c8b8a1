//! Directories in which a server has run.

use pgbase_testkit::{Cluster, Postgres};

use super::{BOTH, Via, delta, quiet};
use crate::program::{Launch, assert_names};

fn assert_follows(follower: &Cluster, primary: &Cluster, change: &str) {
    primary.sql(change);
    follower.catch_up_with(primary);
    assert_eq!(follower.table_digest("noise"), primary.table_digest("noise"));
}

#[test]
fn an_old_primary_follows_the_new_one_without_hints_or_checksums() {
    let Some(postgres) = Postgres::newest() else { return };
    let mut old = quiet(&postgres).data_checksums(false).setting("wal_log_hints", "off").start();
    old.create_noise_table("noise", "pg_default", 500);
    let new = old.standby();
    new.catch_up_with(&old);
    new.promote();
    old.sql("DELETE FROM noise WHERE id % 3 = 0; CREATE TABLE diverged AS SELECT 1");
    old.sql("SELECT pg_create_physical_replication_slot('forgotten', true)");
    old.sql("CHECKPOINT");
    new.sql("UPDATE noise SET id = -id WHERE id % 7 = 0");
    old.crash();

    delta(&new, Via::Sql, old.data_dir(), "-R").succeeds();
    postgres.verify_backup(old.data_dir()).unwrap();
    let follower = postgres.boot(old.data_dir());
    assert_follows(&follower, &new, "DELETE FROM noise WHERE id % 5 = 0");
    assert_eq!(follower.sql("SELECT to_regclass('diverged') IS NULL"), "t");
    assert_eq!(follower.sql("SELECT count(*) FROM pg_replication_slots"), "0");
}

#[test]
fn a_stale_replica_catches_up_and_stays_one_only_if_asked() {
    let Some(postgres) = Postgres::version(13) else { return };
    let primary = quiet(&postgres).start();
    primary.create_noise_table("noise", "pg_default", 500);
    let mut replica = primary.standby();
    replica.stop();
    for via in BOTH {
        primary.sql("UPDATE noise SET id = id + 1000 WHERE id % 9 = 0");
        delta(&primary, via, replica.data_dir(), "-R").succeeds();
        postgres.verify_backup(replica.data_dir()).unwrap();
        let mut follower = postgres.boot(replica.data_dir());
        assert_follows(&follower, &primary, "UPDATE noise SET id = id + 1 WHERE id % 11 = 0");
        follower.stop();
    }
    let said = delta(&primary, Via::Sql, replica.data_dir(), "").succeeds();
    assert_names(&said, &["start as a primary"]);
    assert_eq!(postgres.boot(replica.data_dir()).sql("SELECT pg_is_in_recovery()"), "f");
}
