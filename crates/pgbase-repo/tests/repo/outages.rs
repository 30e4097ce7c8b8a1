//! A storage that fails at any call loses no backup, leaves no half of one, and is not taken for damage.

use std::sync::Arc;

use pgbase_core::{ErrorKind, Result};
use pgbase_repo::{DamagedRepository, Repository, RepositoryMerge, RepositoryVerify};
use pgbase_testkit::effort;

use crate::faulty::Faulty;
use crate::made_up::MadeUp;
use crate::shelf::Shelf;
use crate::support::*;

fn assert_outage(error: &pgbase_core::Error, call: usize) {
    assert!(error.to_string().contains("the storage is down"), "call {call}: {error}");
    assert_eq!(error.kind(), ErrorKind::Transient, "call {call}: {error}");
}

#[test]
fn a_backup_that_fails_at_any_call_is_whole_or_unlisted() {
    let source = || {
        let files = vec![("base/1".into(), 5 << 20), ("base/2".into(), 100)];
        MadeUp { files, pattern: vec![1; 1 << 20], threads: 2 }
    };
    for keys in [Keys::none(), Keys::generate()] {
        for lasts in [false, true] {
            for call in 0.. {
                let (storage, _) = in_memory(keys.settings());
                let faulty =
                    Faulty::new(storage.clone(), call..if lasts { usize::MAX } else { call + 1 });
                let outcome =
                    Repository::open(faulty.clone(), &never()).and_then(|it| source().back_up(&it));
                let repository = keys.open(storage.clone());
                let catalog = repository.catalog(&never()).unwrap();
                for record in catalog.backups() {
                    let reader = repository.stored(record).open(&never()).unwrap();
                    reader.read_file("base/1", std::io::sink()).unwrap();
                    reader.read_file("base/2", std::io::sink()).unwrap();
                }
                match outcome {
                    Ok(_) => assert_eq!(catalog.backups().len(), 1),
                    Err(error) => {
                        assert_outage(&error, call);
                        assert!(lasts || names(&*storage, "backups/").is_empty(), "call {call}");
                    }
                }
                if faulty.calls() <= call {
                    assert!(call > 30);
                    break;
                }
            }
        }
    }
}

/// Runs `command` on copies of the shelf, failing a sample of its calls, one in each run.
fn sweep(command: impl Fn(&Repository) -> Result<()>) {
    let Some(shelf) = Shelf::shared() else { return };
    let run = |failing| {
        let storage = shelf.copy();
        let faulty = Faulty::new(storage.clone(), failing);
        let outcome = Repository::open(faulty.clone(), &never())
            .and_then(|it| command(&shelf.keys.unlock(it)));
        (storage, faulty.calls(), outcome)
    };
    let (_, calls, outcome) = run(0..0);
    outcome.unwrap();
    let (before, mut failures) = (names(&*shelf.copy(), "backups/"), 0);
    // The last calls, which commit, are never left out.
    for call in (0..calls - 8).step_by((calls / (10 * effort())) | 1).chain(calls - 8..calls) {
        if let (storage, _, Err(error)) = run(call..call + 1) {
            assert!(error.downcast_ref::<DamagedRepository>().is_none(), "call {call}: {error}");
            assert_outage(&error, call);
            assert_eq!(names(&*storage, "backups/"), before, "call {call}");
            failures += 1;
        }
    }
    assert!(failures > 5, "{failures}");
}

#[test]
fn verify_does_not_take_an_outage_for_damage() {
    sweep(|repository| RepositoryVerify::new(repository).run().map(drop));
}

#[test]
fn a_merge_that_fails_leaves_the_repository_as_it_was() {
    sweep(|repository| RepositoryMerge::new(repository).run().map(drop));
}

#[test]
fn a_storage_that_can_only_be_read_is_enough_to_verify_and_print() {
    let Some(shelf) = Shelf::shared() else { return };
    let repository = shelf.keys.open(Arc::new(Faulty::read_only(shelf.copy())));
    assert_eq!(RepositoryVerify::new(&repository).run().unwrap().restorable().count(), 3);
    assert!(cat(&repository, None, "PG_VERSION").unwrap().starts_with(b"1"));
    assert_eq!(RepositoryMerge::new(&repository).run().unwrap_err().kind(), ErrorKind::Denied);
}
