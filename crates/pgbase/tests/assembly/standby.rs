use std::fs;

use pgbase::*;
use pgbase_testkit::{Cluster, Postgres, Scratch};

use crate::memory::Replay;
use crate::source;

#[test]
fn a_source_that_is_no_server_makes_a_standby_once_told_of_one() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = postgres.cluster().setting("wal_keep_size", "1GB").start();
    let (replay, scratch) = (Replay::record(source(&cluster)), Scratch::new());
    let data = scratch.join("data");
    let restore = |config| Backup::new(replay.clone(), DirectoryTarget::new(&data)).standby(config);

    let error = restore(StandbyConfig::new()).run().unwrap_err();
    assert!(matches!(error.downcast_ref(), Some(StageError::NoUpstream)), "{error}");
    let error = restore(StandbyConfig::new().upstream(Upstream::new("host=\0"))).run().unwrap_err();
    assert!(matches!(error.downcast_ref(), Some(StageError::InvalidSetting { .. })), "{error}");
    assert!(!data.exists());

    let upstream = Upstream::new(format!("{} password=hidden", cluster.conninfo()));
    let backup = restore(StandbyConfig::new().upstream(upstream));
    assert!(!format!("{backup:?}").contains("hidden"));
    backup.run().unwrap();
    postgres.verify_backup(&data).unwrap();
    cluster.sql("create table later as select 1");
    let standby = postgres.boot(&data);
    standby.catch_up_with(&cluster);
    assert_eq!(standby.sql("table later"), "1");
}

#[test]
fn a_backup_that_the_server_keeps_refuses_stages() {
    let Some(postgres) = Postgres::at_least(15) else { return };
    let (cluster, scratch) = (Cluster::new(&postgres), Scratch::new());
    let directory = scratch.server_dir("kept");
    let kept = || {
        source(&cluster).wal(WalMethod::None).back_up_on_server(ServerTarget::directory(&directory))
    };
    for backup in [
        kept().standby(StandbyConfig::new()),
        kept().exclude(Exclusion::new("log").unwrap()),
        kept().stage(|_, next| Ok(next)),
    ] {
        let error = backup.run().unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(ClientError::Refused(_))), "{error}");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    }
}
