//! Reading: ranges side by side, resuming, and objects that change or vanish.

use std::io::{ErrorKind, Read};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use pgbase_core::{CancelToken, Error, Store};
use pgbase_object_store::BucketError;
use pgbase_testkit::{HttpFault, HttpProxy, S3Server, noise, wait_until};

use crate::support::*;

#[test]
fn ranges_are_fetched_side_by_side() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, bytes) = (server.prefix(), noise(1, 16 * MIB + 1));
    prefix.put("base.tar", &bytes);
    let (asked, overlapped) = (AtomicUsize::new(0), std::sync::Arc::new(AtomicBool::new(false)));
    let seen = overlapped.clone();
    // Each download's second range is held for a while, in which its third must be asked for.
    let proxy = HttpProxy::start(server.port(), move |request| {
        match request.header("range").map(|range| range.starts_with("bytes=8388608-")) {
            Some(true) => {
                asked.fetch_add(1, SeqCst);
                std::thread::sleep(Duration::from_millis(500));
                asked.fetch_sub(1, SeqCst);
            }
            Some(false) if asked.load(SeqCst) > 0 => seen.store(true, SeqCst),
            _ => {}
        }
        HttpFault::None
    });
    // Other tests may have the process's read-ahead for a moment.
    wait_until("two ranges overlap", || {
        assert!(get(&store(&prefix, proxy.port()), "base.tar").unwrap() == bytes);
        overlapped.load(SeqCst)
    });
}

#[test]
fn a_broken_download_goes_on_where_it_stopped() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, bytes) = (server.prefix(), noise(2, 4 * MIB));
    prefix.put("base.tar", &bytes);
    let ranges = AtomicUsize::new(0);
    let proxy = HttpProxy::start(server.port(), move |request| {
        let cuts = request.method == "GET" && ranges.fetch_add(1, SeqCst) < 3;
        if cuts { HttpFault::CutReply } else { HttpFault::None }
    });
    assert!(get(&store(&prefix, proxy.port()), "base.tar").unwrap() == bytes);
    let start = |range: &str| range[6..].split('-').next().unwrap().parse().unwrap();
    let starts: Vec<usize> =
        proxy.log().iter().filter_map(|entry| entry.0.header("range").map(start)).collect();
    assert!(starts.len() == 4 && starts.is_sorted_by(|a, b| a < b), "{starts:?}");
}

#[test]
fn a_silent_connection_is_given_up_and_tried_again() {
    let Some(server) = S3Server::shared() else { return };
    let prefix = server.prefix();
    prefix.put(MANIFEST, b"{}");
    let is_first = AtomicBool::new(true);
    let proxy = HttpProxy::start(server.port(), move |request| {
        let stalls = request.method == "GET" && is_first.swap(false, SeqCst);
        if stalls { HttpFault::Stall } else { HttpFault::None }
    });
    let store = store(&prefix, proxy.port()).patience(Duration::from_secs(10));
    assert_eq!(get(&store, MANIFEST).unwrap(), b"{}");
    assert_eq!(proxy.count(&HttpFault::Stall), 1);
}

#[test]
fn an_object_that_is_replaced_or_removed_is_an_error() {
    let Some(server) = S3Server::shared() else { return };
    let prefix = server.prefix();
    let store = store(&prefix, server.port());
    let open = || store.open("base.tar", &CancelToken::new());
    // Opening fetches the first range.
    prefix.put("base.tar", &noise(3, 8 * MIB + 1));
    let mut reader = open().unwrap();
    prefix.put("base.tar", &noise(4, 8 * MIB + 1));
    let error = read_all(&mut reader).unwrap_err();
    assert!(matches!(bucket_error(&error), BucketError::Changed { .. }), "{error}");
    assert!(reader.read(&mut [0]).is_err(), "a failure is not followed by the end");

    let reader = open().unwrap();
    prefix.delete("base.tar");
    assert_names(&read_all(reader).unwrap_err(), &[&prefix.url(), "base.tar"]);
    let error = open().err().unwrap();
    assert!(matches!(&error, Error::Io { cause, .. } if cause.kind() == ErrorKind::NotFound));
    assert!(store.open("../base.tar", &CancelToken::new()).is_err());
}

#[test]
fn every_stalled_read_can_be_cancelled() {
    let Some(server) = S3Server::shared() else { return };
    let prefix = server.prefix();
    prefix.put(MANIFEST, b"{}");
    for (method, text) in [("GET", "list-type"), ("GET", MANIFEST)] {
        let cancel = CancelToken::new();
        let trigger = cancel.clone();
        let proxy = HttpProxy::start(server.port(), move |request| {
            if !request.is(method, text) {
                return HttpFault::None;
            }
            trigger.cancel();
            HttpFault::Stall
        });
        let store = store(&prefix, proxy.port());
        let outcome = store.list(&cancel).and_then(|_| store.open(MANIFEST, &cancel));
        assert!(matches!(outcome.and_then(read_all), Err(Error::Cancelled)), "{method} {text}");
    }
}
