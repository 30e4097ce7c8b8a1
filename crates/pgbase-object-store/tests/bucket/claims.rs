//! No backup is overwritten, and no two runs share a prefix.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use pgbase_core::{CancelToken, Context, Event, Store, TargetError};
use pgbase_object_store::BucketStore;
use pgbase_testkit::{HttpFault, HttpProxy, S3Server, wait_until};

use crate::support::*;

#[track_caller]
fn target_error(error: &pgbase_core::Error) -> &TargetError {
    error.downcast_ref().unwrap_or_else(|| panic!("not a TargetError: {error}"))
}

#[test]
fn a_prefix_that_holds_anything_is_refused_and_left_alone() {
    let Some(server) = S3Server::shared() else { return };
    for name in [MANIFEST, "notes.txt", "monday/base.tar"] {
        let prefix = server.prefix();
        prefix.put(name, b"old");
        let outcome =
            back_up(store(&prefix, server.port()), &Context::new(), &[(MANIFEST, b"new")]);
        let error = outcome.unwrap_err();
        assert!(
            matches!(target_error(&error), TargetError::PrefixNotEmpty { entry, .. } if entry == name)
        );
        assert_eq!((prefix.objects(), prefix.get(name)), (vec![name.into()], b"old".into()));
    }
}

#[test]
fn a_prefix_inside_a_finished_backup_is_refused() {
    let Some(server) = S3Server::shared() else { return };
    for name in [MANIFEST, "backup_manifest.age"] {
        let prefix = server.prefix();
        prefix.put(name, b"{}");
        let url = format!("{}/deep/inner/", prefix.url());
        let mut inner =
            BucketStore::from_variables(&url, S3Server::variables(server.port())).unwrap();
        let error = inner.prepare(&Context::new()).unwrap_err();
        let TargetError::PrefixInsideBackup { backup, .. } = target_error(&error) else {
            panic!("{error}")
        };
        assert_eq!((backup, prefix.objects()), (&prefix.url(), vec![name.into()]));
    }
}

#[test]
fn a_prefix_is_not_confused_with_one_that_starts_like_it() {
    let Some(server) = S3Server::shared() else { return };
    let prefix = server.prefix();
    for name in ["day 10:00 ä+%41", "day 1", "day"] {
        let url = format!("{}/{name}/", prefix.url());
        let store =
            || BucketStore::from_variables(&url, S3Server::variables(server.port())).unwrap();
        back_up(store(), &Context::new(), &[(MANIFEST, name.as_bytes())]).unwrap();
        assert_eq!(get(&store(), MANIFEST).unwrap(), name.as_bytes());
        assert!(prefix.objects().contains(&format!("{name}/{MANIFEST}")));
    }
}

#[test]
fn a_name_is_stored_and_listed_as_it_is() {
    const NAME: &str = "día #1 [100%]~.tar";
    let Some(server) = S3Server::shared() else { return };
    let prefix = server.prefix();
    let store = || store(&prefix, server.port());
    back_up(store(), &Context::new(), &[(NAME, b"contents")]).unwrap();
    assert_eq!(prefix.objects(), [NAME]);
    assert_eq!(store().list(&CancelToken::new()).unwrap(), [NAME]);
    assert_eq!(get(&store(), NAME).unwrap(), b"contents");
}

#[test]
fn a_claim_above_other_backups_brings_no_advice_to_remove_them() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, deeper) = (server.prefix(), "tuesday/backup_manifest");
    let mut killed = store(&prefix, server.port());
    killed.prepare(&Context::new()).unwrap();
    prefix.put(deeper, b"{}");

    let error = store(&prefix, server.port()).prepare(&Context::new()).unwrap_err();
    assert!(
        matches!(target_error(&error), TargetError::PrefixNotEmpty { entry, .. } if entry == deeper)
    );
    assert!(!error.to_string().contains("remove"), "{error}");
    killed.abort().unwrap();
    assert_eq!(prefix.objects(), [deeper]);
}

#[test]
fn a_second_run_is_refused_and_does_not_disturb_the_first() {
    let Some(server) = S3Server::shared() else { return };
    let prefix = server.prefix();
    let mut first = store(&prefix, server.port());
    start(&mut first, &Context::new()).unwrap();
    put(&first, MANIFEST, b"first").unwrap();
    let second = back_up(store(&prefix, server.port()), &Context::new(), &[(MANIFEST, b"second")]);
    assert_names(&second.unwrap_err(), &["another run", &prefix.objects()[0], "remove all"]);
    first.commit().unwrap();
    assert_eq!((prefix.objects(), prefix.get(MANIFEST)), (vec![MANIFEST.into()], b"first".into()));
}

#[test]
fn of_runs_that_all_found_the_prefix_empty_at_most_one_goes_on() {
    const RUNS: usize = 4;
    let Some(server) = S3Server::shared() else { return };
    let arrived = AtomicUsize::new(0);
    let proxy = HttpProxy::start(server.port(), move |request| {
        if request.is("PUT", "pgbase_claim") {
            arrived.fetch_add(1, SeqCst);
            wait_until("every run writes its claim", || arrived.load(SeqCst) >= RUNS);
        }
        HttpFault::None
    });
    let (prefix, winners) = (server.prefix(), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..RUNS {
            scope.spawn(|| {
                let mut store = store(&prefix, proxy.port());
                match store.prepare(&Context::new()) {
                    Ok(()) => winners.lock().unwrap().push(store),
                    Err(error) => {
                        assert!(matches!(target_error(&error), TargetError::Claimed { .. }));
                        store.abort().unwrap();
                    }
                }
            });
        }
    });
    // None is possible too, if the losers take seconds to withdraw.
    let winners = winners.into_inner().unwrap().len();
    assert!(winners <= 1);
    assert_eq!(prefix.objects().len(), winners);
}

#[test]
fn a_run_whose_claim_was_removed_overwrites_nothing() {
    let Some(server) = S3Server::shared() else { return };
    let prefix = server.prefix();
    let mut slow = store(&prefix, server.port());
    start(&mut slow, &Context::new()).unwrap();
    put(&slow, MANIFEST, b"slow").unwrap();
    prefix.delete(&prefix.objects()[0]);
    back_up(store(&prefix, server.port()), &Context::new(), &[(MANIFEST, b"quick")]).unwrap();

    assert!(matches!(target_error(&slow.commit().unwrap_err()), TargetError::ClaimLost { .. }));
    slow.abort().unwrap();
    assert_eq!((prefix.get(MANIFEST), prefix.uploads()), (b"quick".into(), vec![]));
}

#[test]
fn a_claim_that_cannot_be_removed_does_not_spoil_the_backup() {
    let Some(server) = S3Server::shared() else { return };
    let proxy = HttpProxy::start(server.port(), |request| {
        if request.method == "DELETE" { HttpFault::Reply(403, "") } else { HttpFault::None }
    });
    let (prefix, warning) = (server.prefix(), Arc::new(Mutex::new(String::new())));
    let seen = Arc::clone(&warning);
    let context = Context::new().with_observer(move |event| {
        if let Event::Warning { message: text, .. } = event {
            *seen.lock().unwrap() += text;
        }
    });
    back_up(store(&prefix, proxy.port()), &context, &[(MANIFEST, b"{}")]).unwrap();
    assert!(warning.lock().unwrap().contains(&prefix.objects()[1]));

    let mut store = store(&prefix, server.port());
    assert_eq!(store.list(&CancelToken::new()).unwrap(), [MANIFEST]);
    let error = store.prepare(&context).unwrap_err();
    assert!(matches!(target_error(&error), TargetError::PrefixNotEmpty { .. }));
}

#[test]
fn credentials_that_only_read_leave_nothing_to_clean_up() {
    let Some(server) = S3Server::shared() else { return };
    let proxy = HttpProxy::start(server.port(), |request| {
        if request.method == "GET" { HttpFault::None } else { HttpFault::Reply(403, "") }
    });
    let mut store = store(&server.prefix(), proxy.port());
    assert_names(&store.prepare(&Context::new()).unwrap_err(), &["could not write", "403"]);
    store.abort().unwrap();
}
