//! Expiry beside other runs, in each order, on a storage whose clock is far from the host's.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use astreamer::lock;
use jiff::Timestamp;
use pgbase_core::{CancelToken, Error, ErrorKind, Result};
use pgbase_storage::{Entry, Listing, MemoryStorage, RangeReader, Storage, Upload};

use super::{Expire, ExpiryPlan, Retention};
use crate::lease::Removal;
use crate::{BackupId, BackupRecord, Lease, Needs, Repository, RepositoryError, Settings, object};

type Hook = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Stage {
    objects: MemoryStorage,
    /// Seconds since 1970, so decades behind the host.
    clock: AtomicU64,
    written: Mutex<HashMap<String, u64>>,
    is_read_only: AtomicBool,
    is_full: AtomicBool,
    /// If not zero, the deletion of this number and all later ones fail.
    dies_at: AtomicUsize,
    deletions: AtomicUsize,
    /// Runs once, before the first call whose verb and name hold these two.
    hook: Mutex<Option<(&'static str, &'static str, Hook)>>,
}

impl Stage {
    fn before(&self, verb: &'static str, part: &'static str, hook: impl FnOnce() + Send + 'static) {
        *lock(&self.hook) = Some((verb, part, Box::new(hook)));
    }

    fn enter(&self, verb: &str, name: &str) {
        let hook = lock(&self.hook).take_if(|it| it.0 == verb && name.contains(it.1));
        if let Some((.., hook)) = hook {
            hook();
        }
    }

    fn names(&self, prefix: &str) -> Vec<String> {
        self.objects.list(prefix, &never()).unwrap().map(|entry| entry.unwrap().name).collect()
    }
}

impl Storage for Stage {
    fn location(&self) -> String {
        "stage".into()
    }

    fn list(&self, prefix: &str, cancel: &CancelToken) -> Result<Listing> {
        let time =
            |name: &str| SystemTime::UNIX_EPOCH + Duration::from_secs(lock(&self.written)[name]);
        let dated = |it: Entry| Entry::new(&it.name, it.stored_size, time(&it.name));
        let entries: Vec<_> = self.objects.list(prefix, cancel)?.map(|it| it.map(dated)).collect();
        Ok(Box::new(entries.into_iter()))
    }

    fn read(&self, name: &str, range: Range<u64>, cancel: &CancelToken) -> Result<RangeReader> {
        self.objects.read(name, range, cancel)
    }

    fn create(
        &self,
        name: &str,
        size: Option<u64>,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Upload>> {
        self.enter("create", name);
        if self.is_read_only.load(SeqCst) || (self.is_full.load(SeqCst) && size != Some(0)) {
            return Err(Error::new(ErrorKind::Denied, "it cannot be written"));
        }
        lock(&self.written).insert(name.into(), self.clock.load(SeqCst));
        self.objects.create(name, size, cancel)
    }

    fn delete(&self, name: &str, cancel: &CancelToken) -> Result<()> {
        self.enter("delete", name);
        if (1..=self.deletions.fetch_add(1, SeqCst) + 1).contains(&self.dies_at.load(SeqCst)) {
            return Err(Error::other("it is dead"));
        }
        self.objects.delete(name, cancel)
    }
}

fn never() -> CancelToken {
    CancelToken::new()
}

fn id(text: &str) -> BackupId {
    text.parse().unwrap()
}

/// Begins a backup as the target does. Its letter gives its age.
fn begin(repository: &Repository, name: &str, parent: Option<&str>) -> (Lease, BackupRecord) {
    let needs = parent.into_iter().chain([name]).map(id).fold(Needs::new(), Needs::backup);
    let lease = repository.lease_for_writing(needs, &never()).unwrap();
    object::write(repository.storage(), &id(name).object("0.tar"), b"data", &never()).unwrap();
    let end_time = Timestamp::from_second(name.as_bytes()[0].into()).unwrap();
    (lease, BackupRecord { parent: parent.map(id), end_time, ..BackupRecord::example(name) })
}

/// The full backup `a`, its child `b`, and the full backup `c`.
fn scene() -> (Arc<Stage>, Repository) {
    let stage = Arc::new(Stage::default());
    let repository = Repository::init(Arc::clone(&stage), Settings::new(), &never()).unwrap();
    for (name, parent) in [("a", None), ("b", Some("a")), ("c", None)] {
        let (lease, record) = begin(&repository, name, parent);
        lease.commit(&record, &never()).unwrap();
    }
    (stage, repository)
}

fn expire(repository: &Repository) -> Result<ExpiryPlan> {
    Expire::new(repository, Retention::FullBackups(1)).run()
}

/// The listed backups, each of which must be whole.
fn listed(stage: &Stage, repository: &Repository) -> String {
    let catalog = repository.catalog(&never()).unwrap();
    for backup in catalog.backups() {
        catalog.chain(&backup.id).unwrap();
        assert!(stage.names("backups/").contains(&backup.id.object("0.tar")), "{}", backup.id);
    }
    catalog.backups().iter().map(|backup| backup.id.as_str()).collect()
}

fn is_lost<T>(outcome: Result<T>) -> bool {
    outcome.is_err_and(|error| error.downcast_ref() == Some(&RepositoryError::LeaseLost))
}

#[test]
fn a_running_backup_keeps_its_objects_and_parents() {
    let (stage, repository) = scene();
    let (lease, record) = begin(&repository, "d", Some("b"));
    stage.clock.store(299, SeqCst);
    assert_eq!(expire(&repository).unwrap().leased(), [id("a"), id("b")]);
    lease.commit(&record, &never()).unwrap();
    drop(lease);
    assert_eq!(listed(&stage, &repository), "abcd");
    assert_eq!(stage.names("leases/"), [""; 0]);
}

#[test]
fn a_dead_run_lapses_and_a_stalled_one_cannot_commit() {
    let (stage, repository) = scene();
    let (lease, record) = begin(&repository, "d", None);
    stage.clock.store(301, SeqCst);
    assert_eq!(expire(&repository).unwrap().leftovers(), [id("d")]);
    assert_eq!(stage.names("leases/"), [""; 0]);
    assert!(is_lost(lease.commit(&record, &never())));
    assert_eq!(stage.names("backups/"), ["backups/c/0.tar", "backups/c/backup.json"]);
}

#[test]
fn files_that_no_backup_wrote_are_no_leftovers() {
    let (stage, repository) = scene();
    let kept = ["backups/keep/16384.tar", "backups/keep/base.tar"];
    for name in kept {
        crate::object::write(repository.storage(), name, b"mine", &never()).unwrap();
    }
    assert_eq!(expire(&repository).unwrap().leftovers(), []);
    assert_eq!(stage.names("backups/keep/"), kept);
}

#[test]
fn a_run_that_stalls_as_it_commits_takes_its_record_back() {
    let (stage, repository) = scene();
    let (lease, record) = begin(&repository, "d", None);
    let (clock, other) = (Arc::clone(&stage), repository.clone());
    stage.before("create", "d/backup.json", move || {
        clock.clock.store(301, SeqCst);
        expire(&other).unwrap();
    });
    assert!(is_lost(lease.commit(&record, &never())));
    assert_eq!(listed(&stage, &repository), "c");
}

#[test]
fn what_happens_just_before_an_expiry_announces_itself_is_seen() {
    let (stage, repository) = scene();
    let other = repository.clone();
    stage.before("create", ".expiry.", move || {
        other.lease_for_reading(Needs::new().backup(id("b")), &never()).unwrap().leave();
    });
    expire(&repository).unwrap();
    assert_eq!(listed(&stage, &repository), "abc");

    let (stage, repository) = scene();
    let other = repository.clone();
    stage.before("create", ".expiry.", move || {
        let (lease, record) = begin(&other, "B", Some("a"));
        lease.commit(&record, &never()).unwrap();
    });
    expire(&repository).unwrap();
    assert_eq!(listed(&stage, &repository), "Bac");
}

#[test]
fn a_lease_taken_after_an_expiry_looked_waits_if_it_is_concerned() {
    let (stage, repository) = scene();
    let (other, inner) = (repository.clone(), Arc::clone(&stage));
    stage.before("delete", "b/backup.json", move || {
        drop(other.lease_for_reading(Needs::new().backup(id("c")), &never()).unwrap());
        // Only one that waits looks at its token.
        let impatient = never();
        impatient.cancel();
        let waiting = other.lease_for_reading(Needs::new().backup(id("b")), &impatient);
        assert!(waiting.unwrap_err().is_cancelled());
        assert_eq!(inner.names("leases/").len(), 1);
    });
    expire(&repository).unwrap();
    assert!(lock(&stage.hook).is_none());
    assert_eq!(listed(&stage, &repository), "c");
}

#[test]
fn a_stalled_expiry_holds_nobody_up_and_does_not_go_on() {
    let (stage, repository) = scene();
    let removal = Removal { backups: [id("a"), id("b")].into(), wal_before: None };
    let expiry = repository.announce(&removal, &never()).unwrap();
    stage.clock.store(301, SeqCst);
    drop(repository.lease_for_reading(Needs::new().backup(id("b")), &never()).unwrap());
    assert!(is_lost(expiry.check(&never())));
}

#[test]
fn an_expiry_that_dies_at_any_deletion_leaves_whole_backups_and_the_next_finishes() {
    for deletion in 1.. {
        let (stage, repository) = scene();
        stage.deletions.store(0, SeqCst);
        stage.dies_at.store(deletion, SeqCst);
        let outcome = expire(&repository);
        assert!(listed(&stage, &repository).ends_with('c'));
        stage.dies_at.store(0, SeqCst);
        stage.clock.store(301, SeqCst);
        expire(&repository).unwrap();
        assert_eq!(stage.names("").len(), 3, "{:?}", stage.names(""));
        if outcome.is_ok() {
            assert!(deletion > 4);
            break;
        }
    }
}

#[test]
fn a_reader_needs_no_right_to_write_and_an_expiry_no_room() {
    let (stage, repository) = scene();
    stage.is_read_only.store(true, SeqCst);
    assert!(!repository.lease_for_reading(Needs::new(), &never()).unwrap().is_held());
    repository.lease_for_writing(Needs::new(), &never()).unwrap_err();
    let plan = Expire::new(&repository, Retention::FullBackups(1)).dry_run().unwrap();
    assert_eq!(plan.backups(), [id("b"), id("a")]);

    stage.is_read_only.store(false, SeqCst);
    stage.is_full.store(true, SeqCst);
    assert_eq!(expire(&repository).unwrap(), plan);
}

#[test]
fn a_lease_that_cannot_be_read_keeps_everything() {
    let (stage, repository) = scene();
    object::write(&*stage, "leases/0000000000000001.run.json", b"{", &never()).unwrap();
    expire(&repository).unwrap();
    assert_eq!(listed(&stage, &repository), "abc");
}
