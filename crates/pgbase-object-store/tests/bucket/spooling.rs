//! Parts that do not fit in memory.

use pgbase_core::{Context, NewObject, Store};
use pgbase_object_store::BucketError;
use pgbase_testkit::{HttpProxy, S3Server, Scratch, noise};

use crate::support::*;

#[test]
fn objects_that_share_too_little_memory_arrive_whole_over_a_bad_network() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, proxy, spool) = (server.prefix(), HttpProxy::flaky(server.port()), Scratch::new());
    let store = store(&prefix, proxy.port()).part_size(5 << 20).memory_limit(2 << 20);
    let mut store = store.spool_directory(spool.path());
    start(&mut store, &Context::new()).unwrap();
    let objects =
        [("1.tar", noise(1, 6 * MIB)), ("2.tar", noise(2, 6 * MIB)), ("3.tar", noise(3, 6 * MIB))];
    let mut sinks = objects.each_ref().map(|it| store.create(&NewObject::new(it.0)).unwrap());
    for start in (0..6 * MIB).step_by(700_001) {
        for (sink, (_, bytes)) in sinks.iter_mut().zip(&objects) {
            sink.write(&bytes[start..bytes.len().min(start + 700_001)]).unwrap();
        }
    }
    assert_eq!(std::fs::read_dir(spool.path()).unwrap().count(), 0, "a kill would leave a file");
    sinks.into_iter().for_each(|sink| sink.finish().unwrap());
    store.commit().unwrap();
    assert!(objects.iter().all(|(name, bytes)| prefix.get(name) == *bytes));
}

#[test]
fn the_directory_is_needed_only_beyond_the_limit_and_then_is_named() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, scratch, bytes) = (server.prefix(), Scratch::new(), noise(1, MIB + 1));
    let store = || {
        store(&prefix, server.port()).memory_limit(1 << 20).spool_directory(scratch.join("absent"))
    };
    let error = back_up(store(), &Context::new(), &[("base.tar", &bytes)]).unwrap_err();
    assert!(matches!(bucket_error(&error), BucketError::Spool { .. }));
    assert_names(&error, &["absent", "No such file", "--spool-dir"]);
    prefix.assert_empty();
    // The second needs the memory that the first gave back.
    back_up(store(), &Context::new(), &[("1.tar", &bytes[1..]), ("2.tar", &bytes[1..])]).unwrap();
}
