//! Stages that would leave a backup which verifies and is of no use.

use pgbase::astreamer::{Blackhole, Filter};
use pgbase::*;
use pgbase_testkit::{Cluster, Postgres, Scratch};

use crate::memory::{MemoryStore, Replay};
use crate::source;

fn dropping(
    backup: Backup,
    unwanted: impl Fn(&Member) -> bool + Copy + Send + Sync + 'static,
) -> Backup {
    backup.stage(move |_, next| Ok(Box::new(Filter::new(move |member| !unwanted(member), next))))
}

#[test]
fn a_stage_that_guts_a_backup_fails_it() {
    let Some(postgres) = Postgres::newest() else { return };
    let good = Replay::record(source(&Cluster::new(&postgres)));
    let scratch = Scratch::new();
    let discard = || Backup::new(good.clone(), BlackholeTarget);

    let is_large_at_the_top = |it: &Member| it.size() > 1 << 20 && !it.path().contains(&b'/');
    let plain = Backup::new(good.clone(), DirectoryTarget::new(scratch.join("data")));
    let error = dropping(plain, is_large_at_the_top).run().unwrap_err();
    assert!(matches!(error.downcast_ref(), Some(CheckError::Wal(_))), "{error}");
    assert!(!scratch.join("data").exists());

    for name in [names::LABEL, names::CONTROL_FILE, names::VERSION_FILE] {
        let is_it = move |member: &Member| member.path() == name.as_bytes();
        let error = dropping(discard(), is_it).run().unwrap_err();
        assert!(
            matches!(error.downcast_ref(), Some(StageError::DroppedNeededFile { path, .. }) if path == name),
            "{error}"
        );
        dropping(discard(), is_it).skip_checks(true).run().unwrap();
    }

    for (forgotten, skip) in [(Archive::Base, false), (Archive::Wal, true)] {
        let store = MemoryStore::default();
        let backup = Backup::new(good.clone(), TarTarget::new(store.clone())).skip_checks(skip);
        let backup = backup.stage(move |place, next| {
            Ok(if place.archive() == forgotten { Box::new(Blackhole) } else { next })
        });
        let error = backup.run().unwrap_err();
        assert!(
            matches!(error.downcast_ref(), Some(StageError::Unfinished { archive, .. }) if *archive == forgotten),
            "{error}"
        );
        assert!(store.committed.lock().unwrap().is_empty());
    }
}
