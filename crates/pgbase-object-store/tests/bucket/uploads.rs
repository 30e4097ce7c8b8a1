//! Writing: parts, back-pressure, retries, and what a failure leaves.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use astreamer::Codec;
use pgbase_core::{CancelToken, Context, Error, Event, NewObject, Store, Tablespace};
use pgbase_object_store::BucketError;
use pgbase_testkit::{HttpFault, HttpProxy, S3Server, noise, wait_until};

use crate::support::*;

const FORBIDDEN: HttpFault =
    HttpFault::Reply(403, "<Error><Code>AccessDenied</Code><Message>No.</Message></Error>");

/// One request of each step of a backup of `base.tar` and a manifest.
const STEPS: [(&str, &str); 6] = [
    ("PUT", "pgbase_claim"),
    ("POST", "base.tar?uploads"),
    ("PUT", "base.tar?partNumber=2"),
    ("PUT", "backup_manifest?partNumber"),
    ("POST", "base.tar?uploadId"),
    ("POST", "backup_manifest?uploadId"),
];

#[test]
fn objects_go_up_in_equal_parts_and_appear_only_at_commit_the_manifest_last() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, proxy) = (server.prefix(), HttpProxy::start(server.port(), |_| HttpFault::None));
    let (large, exact) = (noise(1, 16 * MIB + 1), noise(2, 8 * MIB));
    let objects = [("1.tar", &exact[..]), ("2.tar", b""), ("base.tar", &large), (MANIFEST, b"{}")];
    let mut writer = store(&prefix, proxy.port());
    start(&mut writer, &Context::new()).unwrap();
    std::thread::scope(|scope| {
        for (name, bytes) in &objects[..3] {
            scope.spawn(|| put(&writer, name, bytes).unwrap());
        }
    });
    put(&writer, MANIFEST, b"{}").unwrap();
    assert!(matches!(&prefix.objects()[..], [claim] if claim.starts_with("pgbase_claim_")));
    assert_eq!(prefix.uploads().len(), 4);
    writer.commit().unwrap();

    let names = ["1.tar", "2.tar", MANIFEST, "base.tar"];
    assert_eq!(prefix.objects(), names);
    assert_eq!(writer.list(&CancelToken::new()).unwrap(), names);
    assert!(prefix.uploads().is_empty());
    for (name, bytes) in objects {
        assert!(prefix.get(name) == bytes && get(&writer, name).unwrap() == bytes, "{name}");
    }
    let requests: Vec<_> = proxy.log().into_iter().map(|entry| entry.0).collect();
    let part =
        |number| requests.iter().find(|it| it.is("PUT", &format!("base.tar?partNumber={number}&")));
    let sizes = [1, 2, 3, 4].map(|number| part(number).map(|it| it.length() as usize));
    assert_eq!(sizes, [Some(8 * MIB), Some(8 * MIB), Some(1), None]);
    assert!(requests.iter().rfind(|it| it.method == "POST").unwrap().target.contains(MANIFEST));
}

#[test]
fn a_bad_network_changes_nothing() {
    let Some(server) = S3Server::shared() else { return };
    let bytes = noise(3, 17 * MIB);
    let (prefix, proxy) = (server.prefix(), HttpProxy::flaky(server.port()));
    let objects = [("base.tar", &bytes[..]), (MANIFEST, b"{}")];
    back_up(store(&prefix, proxy.port()), &Context::new(), &objects).unwrap();
    assert_eq!(prefix.objects(), [MANIFEST, "base.tar"]);
    assert!(prefix.uploads().is_empty());
    assert!(prefix.get("base.tar") == bytes);
    assert!(get(&store(&prefix, proxy.port()), "base.tar").unwrap() == bytes);
    for fault in
        [HttpFault::BUSY, HttpFault::DropRequest, HttpFault::DropReply, HttpFault::CutReply]
    {
        assert!(proxy.count(&fault) > 1, "{fault:?}");
    }
}

#[test]
fn a_completion_that_fails_late_or_loses_its_reply_is_repeated() {
    let Some(server) = S3Server::shared() else { return };
    let late = HttpFault::Reply(200, "<Error><Code>InternalError</Code></Error>");
    let gone =
        HttpFault::Reply(404, "<Error><Code>NoSuchUpload</Code><Message>.</Message></Error>");
    let faults = Mutex::new(vec![gone, HttpFault::DropReply, late]);
    let proxy = HttpProxy::start(server.port(), move |request| {
        let completes = request.is("POST", "uploadId");
        completes.then(|| faults.lock().unwrap().pop()).flatten().unwrap_or(HttpFault::None)
    });
    let prefix = server.prefix();
    back_up(store(&prefix, proxy.port()), &Context::new(), &[(MANIFEST, b"{}")]).unwrap();
    assert_eq!(proxy.log().iter().filter(|entry| entry.1 != HttpFault::None).count(), 3);
    assert_eq!(prefix.get(MANIFEST), b"{}");
}

#[test]
fn an_archive_that_the_service_only_claims_to_have_gets_no_manifest() {
    let Some(server) = S3Server::shared() else { return };
    let reply = "<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>";
    let proxy = HttpProxy::start(server.port(), move |request| {
        if request.is("POST", "uploadId") { HttpFault::Reply(200, reply) } else { HttpFault::None }
    });
    let (prefix, objects) = (server.prefix(), [("base.tar", &b"data"[..]), (MANIFEST, b"{}")]);
    let error = back_up(store(&prefix, proxy.port()), &Context::new(), &objects).unwrap_err();
    assert!(matches!(bucket_error(&error), BucketError::NotStored { bytes: 4, .. }));
    prefix.assert_empty();
}

#[test]
fn a_refusal_at_any_step_leaves_nothing() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, bytes) = (server.prefix(), noise(4, 9 * MIB));
    for (method, text) in STEPS {
        let proxy = HttpProxy::start(server.port(), move |request| {
            if request.is(method, text) { FORBIDDEN } else { HttpFault::None }
        });
        let objects = [("base.tar", &bytes[..]), (MANIFEST, b"{}")];
        let error = back_up(store(&prefix, proxy.port()), &Context::new(), &objects).unwrap_err();
        assert_names(&error, &[&prefix.url(), "AccessDenied: No."]);
        assert_eq!(proxy.count(&FORBIDDEN), 1, "a refusal is not retried");
        prefix.assert_empty();
    }
}

#[test]
fn cancelling_at_any_stalled_step_leaves_nothing() {
    let Some(server) = S3Server::shared() else { return };
    let bytes = noise(5, 9 * MIB);
    let stall_and_cancel = |(method, text): (&'static str, &'static str)| {
        let (prefix, cancel) = (server.prefix(), CancelToken::new());
        let context = Context::new().with_cancel_token(&cancel);
        let proxy = HttpProxy::start(server.port(), move |request| {
            if !request.is(method, text) {
                return HttpFault::None;
            }
            cancel.cancel();
            HttpFault::Stall
        });
        let objects = [("base.tar", &bytes[..]), (MANIFEST, b"{}")];
        let outcome = back_up(store(&prefix, proxy.port()), &context, &objects);
        assert!(matches!(outcome, Err(Error::Cancelled)), "{text}: {outcome:?}");
        prefix.assert_empty();
    };
    std::thread::scope(|scope| {
        for step in STEPS {
            scope.spawn(move || stall_and_cancel(step));
        }
    });
}

#[test]
fn cancelling_once_the_manifest_is_being_completed_keeps_the_backup() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, cancel) = (server.prefix(), CancelToken::new());
    let (context, cancelled) = (Context::new().with_cancel_token(&cancel), cancel.clone());
    let proxy = HttpProxy::start(server.port(), move |request| {
        if request.is("POST", "backup_manifest?uploadId") {
            cancel.cancel();
        }
        HttpFault::None
    });
    let objects = [("base.tar", &b"data"[..]), (MANIFEST, b"{}")];
    back_up(store(&prefix, proxy.port()), &context, &objects).unwrap();
    assert!(cancelled.is_cancelled());
    assert_eq!(prefix.objects(), [MANIFEST, "base.tar"]);
}

#[test]
fn a_writer_waits_while_its_parts_are_in_flight() {
    let Some(server) = S3Server::shared() else { return };
    let proxy = HttpProxy::start(server.port(), |request| {
        if request.is("PUT", "partNumber") { HttpFault::Stall } else { HttpFault::None }
    });
    let (prefix, cancel, taken) = (server.prefix(), CancelToken::new(), AtomicUsize::new(0));
    let mut store =
        store(&prefix, proxy.port()).part_size(5 << 20).concurrency(NonZeroUsize::new(3).unwrap());
    start(&mut store, &Context::new().with_cancel_token(&cancel)).unwrap();
    let mut sink = store.create(&NewObject::new("base.tar")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let is_full = || proxy.count(&HttpFault::Stall) == 3 && taken.load(SeqCst) >= 19;
            wait_until("three parts are in flight", is_full);
            // Time for a writer that does not wait to show it.
            std::thread::sleep(Duration::from_millis(300));
            cancel.cancel();
        });
        while taken.load(SeqCst) < 100 && sink.write(&vec![0; MIB]).is_ok() {
            taken.fetch_add(1, SeqCst);
        }
    });
    assert_eq!((taken.into_inner(), proxy.count(&HttpFault::Stall)), (19, 3));
    drop(sink);
    store.abort().unwrap();
    prefix.assert_empty();
}

#[test]
fn an_outage_ends_the_patience_and_an_abort_that_fails_keeps_the_claim() {
    let Some(server) = S3Server::shared() else { return };
    let proxy = HttpProxy::start(server.port(), |request| {
        if request.target.contains("uploadId") { HttpFault::BUSY } else { HttpFault::None }
    });
    let prefix = server.prefix();
    let mut store = store(&prefix, proxy.port()).patience(Duration::from_millis(300));
    start(&mut store, &Context::new()).unwrap();
    let error = put(&store, "base.tar", b"data").unwrap_err();
    assert_names(&error, &["could not upload", "base.tar", "503", "SlowDown", "gave up"]);
    assert_names(&store.abort().unwrap_err(), &["remove any objects", &prefix.url()]);
    assert!(matches!(&prefix.objects()[..], [claim] if claim.starts_with("pgbase_claim_")));
}

#[test]
fn only_an_archive_that_certainly_cannot_fit_is_refused() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, warnings) = (server.prefix(), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&warnings);
    let context = Context::new().with_observer(move |event| {
        counter.fetch_add(matches!(event, Event::Warning { .. }).into(), SeqCst);
    });
    let mut store = store(&prefix, server.port());
    store.prepare(&context).unwrap();
    let with = |bytes| {
        info().with_tablespaces(vec![Tablespace::new(7, "/t").with_estimated_bytes(Some(bytes))])
    };
    store.begin(&with(40 << 40)).unwrap();
    assert_eq!(warnings.load(SeqCst), 0);
    store
        .begin(&with(60 << 40).with_compression(Some(astreamer::Compression::new(Codec::Zstd))))
        .unwrap();
    store.begin(&with(60 << 40).with_incremental(true)).unwrap();
    assert_eq!(warnings.load(SeqCst), 2);
    let error = store.begin(&with(60 << 40)).unwrap_err();
    assert!(
        matches!(bucket_error(&error), BucketError::TooLarge { url, .. } if url.ends_with("/7.tar"))
    );
    store.abort().unwrap();

    assert_names(&store.part_size(4 << 20).prepare(&context).unwrap_err(), &["5 to 5120 MiB"]);
    prefix.assert_empty();
}

#[test]
fn a_store_is_made_used_and_dropped_inside_a_callers_runtime() {
    let Some(server) = S3Server::shared() else { return };
    let prefix = server.prefix();
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        back_up(store(&prefix, server.port()), &Context::new(), &[(MANIFEST, b"{}")]).unwrap();
        let reader = store(&prefix, server.port()).open(MANIFEST, &CancelToken::new()).unwrap();
        assert_eq!(read_all(reader).unwrap(), b"{}");
    });
}
