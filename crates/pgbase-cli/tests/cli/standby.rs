//! Backups of a standby, which cannot switch WAL segments to end one.

use std::fs;

use pgbase_testkit::{Cluster, Postgres};

use crate::fixtures::{Source, roomy};
use crate::output::Output;
use crate::program::Launch;

/// Turns a source into a standby of itself, and returns its primary too.
fn with_standby(mut source: Source) -> (Source, Cluster) {
    let standby = source.standby();
    let primary = std::mem::replace(&mut source.cluster, standby);
    if source.tablespace.is_some() {
        let query = "SELECT pg_tablespace_location(oid) FROM pg_tablespace WHERE spcname = 'space'";
        source.tablespace = Some(source.sql(query).into());
    }
    (source, primary)
}

/// Boots the backup on its own: as a standby it would get any WAL that it lacks from the primary.
#[track_caller]
fn assert_restores_alone(output: &Output) -> Cluster {
    output
        .assert_restores_after(|data_dir| fs::remove_file(data_dir.join("standby.signal")).unwrap())
}

fn backs_up_idle_and_busy(postgres: &Postgres) {
    let (standby, primary) = with_standby(Source::new(postgres.cluster()).with_tablespace());
    primary.pgbench_run(20);
    standby.catch_up_with(&primary);
    for flags in ["-Fp", "-Ft", "-Fp -X fetch"] {
        let output = Output::new(&standby);
        output.backup(flags).succeeds();
        assert_eq!(assert_restores_alone(&output).pgbench_transactions(), 20, "{flags}");
    }

    let load = primary.pgbench_load();
    for flags in ["-Fp", "-Ft"] {
        let output = Output::new(&standby);
        output.backup(flags).succeeds();
        assert_restores_alone(&output);
    }
    load.stop();
}

#[test]
fn a_standby_idle_and_busy() {
    let Some(postgres) = Postgres::newest() else { return };
    backs_up_idle_and_busy(&postgres);
}

#[test]
fn a_standby_of_version_13_idle_and_busy() {
    let Some(postgres) = Postgres::version(13) else { return };
    backs_up_idle_and_busy(&postgres);
}

#[test]
fn a_standby_whose_primary_is_gone() {
    let Some(postgres) = Postgres::newest() else { return };
    let (standby, mut primary) = with_standby(Source::new(postgres.cluster()));
    primary.pgbench_run(20);
    standby.catch_up_with(&primary);
    primary.stop();
    let output = Output::new(&standby);
    output.backup("").succeeds();
    assert_eq!(assert_restores_alone(&output).pgbench_transactions(), 20);
}

#[test]
fn a_promotion_fails_a_running_backup_and_the_next_is_on_the_new_timeline() {
    let Some(postgres) = Postgres::newest() else { return };
    let (standby, _primary) = with_standby(Source::new(roomy(&postgres)));
    let proxy = standby.stalling_proxy();
    let output = Output::new(&standby);
    let mut running = output.backup_from(proxy.port(), "").launch();
    running.wait_until("the stall", || proxy.strikes() > 0);
    standby.promote();
    proxy.resume();
    running.fails_naming(&["promoted"]);
    output.assert_absent();

    standby.pgbench_run(20);
    for flags in ["-Fp", "-Ft", "-Fp -X fetch"] {
        let output = Output::new(&standby);
        output.backup(flags).succeeds();
        let copy = output.assert_restores();
        assert!(copy.data_dir().join("pg_wal/00000002.history").exists(), "{flags}");
        assert_eq!(copy.pgbench_transactions(), 20, "{flags}");
    }
}
