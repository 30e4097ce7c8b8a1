//! What a repository takes, records and refuses.

use pgbase_client::WalMethod;
use pgbase_core::{Backup, Event, Phase};
use pgbase_repo::{RepositoryError, RepositoryMerge, RepositoryTarget, Settings, Timestamp};
use pgbase_storage::Storage;

use crate::made_up::MadeUp;
use crate::support::*;

#[test]
fn a_record_says_what_the_server_did() {
    let Some(cluster) = cluster() else { return };
    let (storage, repository) = in_memory(Settings::new());
    let target = RepositoryTarget::new(&repository).unwrap();
    let id = target.id().clone();
    let report = Backup::new(source(&cluster).label("it's: Monday"), target).run().unwrap();
    let full = repository.record(&id, &never()).unwrap();
    assert_eq!((full.start_lsn, full.end_lsn), (report.start_lsn(), report.end_lsn()));
    assert_eq!((&*full.label, &full.parent), ("it's: Monday", &None));
    assert_eq!(repository.system_identifier(&never()).unwrap(), Some(full.system_identifier));
    for object in &full.objects {
        let stored = get(&*storage, &format!("backups/{id}/{}", object.name));
        assert_eq!(stored.len() as u64, object.size);
    }

    cluster.sql("DELETE FROM big WHERE id = 7");
    let child = back_up(&repository, &cluster, Some(&id)).unwrap();
    assert_eq!(child.parent, Some(id));
    assert!(child.stored_size() < full.stored_size() / 4, "{child:?}");
    assert!(child.cluster_size.abs_diff(full.cluster_size) < 1 << 20, "{child:?} {full:?}");
    assert!(names(&*storage, "leases/").is_empty());
}

#[test]
fn what_could_not_be_restored_is_refused_and_leaves_nothing() {
    let Some(cluster) = cluster() else { return };
    let (storage, repository) = in_memory(Settings::new());
    let first = back_up(&repository, &cluster, None).unwrap().id;
    let second = back_up(&repository, &cluster, Some(&first)).unwrap().id;
    let before = names(&*storage, "");
    let target = || RepositoryTarget::new(&repository).unwrap();
    let on_first =
        || source(&cluster).incremental(repository.prior_manifest(&first, &never()).unwrap());
    let other = cluster.postgres().cluster().own_system_identifier().start();
    for (backup, words) in [
        (Backup::new(on_first(), target()), "needs a parent"),
        (Backup::new(on_first(), target().parent("gone".parse().unwrap())), "no backup gone"),
        (Backup::new(on_first(), target().parent(second.clone())), "does not build on"),
        (Backup::new(source(&cluster).wal(WalMethod::None), target()), "its own WAL"),
        (Backup::new(on_first(), target().parent(first.clone())).manifest(None), "a manifest"),
        (Backup::new(source(&other), target()), "belongs to the cluster"),
    ] {
        let error = backup.run().unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(names(&*storage, ""), before, "{words}");
    }

    // The lease and then the parent go while a backup runs.
    for prefix in ["leases/".to_owned(), format!("backups/{first}/")] {
        let (shared, target) = (storage.clone(), target().parent(first.clone()));
        let own = format!("backups/{}/", target.id());
        let backup = Backup::new(on_first(), target).observer(move |event| {
            if let Event::Phase(Phase::Check) = event {
                names(&*shared, &prefix).iter().for_each(|it| shared.delete(it, &never()).unwrap());
            }
        });
        let error = backup.run().unwrap_err();
        let cause = error.downcast_ref();
        assert!(matches!(
            cause,
            Some(RepositoryError::LeaseLost | RepositoryError::NoSuchBackup(_))
        ));
        assert!(names(&*storage, &own).is_empty());
    }
}

#[test]
fn a_backup_does_not_end_before_it_does_on_the_servers_clock() {
    let (_, repository) = in_memory(Settings::new());
    let source = MadeUp { files: vec![("base/1".into(), 1)], pattern: vec![0], threads: 1 };
    let record = repository.record(&source.back_up(&repository).unwrap(), &never()).unwrap();
    let seconds = record.end_time.as_second() - record.start_time.as_second();
    assert!((3590..3900).contains(&seconds), "{record:?}");
}

#[test]
fn a_backup_is_the_newest_though_an_earlier_one_had_a_fast_clock() {
    let Some(cluster) = cluster() else { return };
    let (_, repository) = in_memory(Settings::new());
    let tomorrow = Timestamp::from_second(Timestamp::now().as_second() + 86_400).unwrap();
    let target = RepositoryTarget::new(&repository).unwrap().times(tomorrow, tomorrow);
    let first = target.id().clone();
    Backup::new(source(&cluster), target).run().unwrap();
    let second = back_up(&repository, &cluster, Some(&first)).unwrap().id;
    let third = back_up(&repository, &cluster, None).unwrap().id;
    let merged = RepositoryMerge::new(&repository).backup(second.clone()).run().unwrap().record.id;
    let catalog = repository.catalog(&never()).unwrap();
    let listed: Vec<_> = catalog.backups().iter().map(|record| &record.id).collect();
    assert_eq!(listed, [&first, &second, &merged, &third]);
    assert!(catalog.get(&third).unwrap().end_time < tomorrow);
}
