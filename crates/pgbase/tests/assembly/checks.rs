//! What the driver refuses to commit, shown by replaying one real backup with faults added.

use pgbase::astreamer::{Collect, Filter, Inject, TarParser, TarWriter};
use pgbase::*;
use pgbase_testkit::{Cluster, Postgres, Scratch};

use crate::memory::{MemoryStore, Replay};
use crate::source;

type Next = Box<dyn MemberSink>;

fn with_base_through(replay: &Replay, stage: impl FnOnce(Next) -> Next) -> Replay {
    replay.edited(|objects| {
        let (collect, collected) = Collect::new(usize::MAX);
        let mut parser =
            Box::new(TarParser::new(stage(Box::new(TarWriter::new(Box::new(collect))))));
        parser.write(&objects["base.tar"]).unwrap();
        parser.finish().unwrap();
        objects.insert("base.tar".into(), collected.take());
    })
}

fn with_file(replay: &Replay, path: &str, contents: &[u8]) -> Replay {
    let member = Member::file(path, contents.len() as u64);
    with_base_through(replay, |next| Box::new(Inject::new(member, contents.into(), next)))
}

#[test]
fn every_kind_of_mismatch_fails_the_backup_before_commit() {
    let Some(postgres) = Postgres::newest() else { return };
    let good = Replay::record(source(&Cluster::new(&postgres)));
    let start = (good.info.start_lsn().0 % good.info.wal_segment_size().bytes()) as usize;
    let without_version = |next| {
        Box::new(Filter::new(|member: &Member| member.path() != b"PG_VERSION", next)) as Next
    };

    type Expected = fn(&CheckError) -> bool;
    let cases: [(&dyn Fn() -> Replay, Expected); 8] = [
        (
            &|| with_file(&good, "PG_VERSION", b"99\n"),
            |error| matches!(error, CheckError::Checksum { path, .. } if path == "PG_VERSION"),
        ),
        (&|| with_file(&good, "PG_VERSION", b"9\n"), |error| {
            matches!(error, CheckError::Size { expected: 3, actual: 2, .. })
        }),
        (
            &|| with_file(&good, "stray", b""),
            |error| matches!(error, CheckError::Extra { path , .. } if path == "stray"),
        ),
        (
            &|| with_base_through(&good, without_version),
            |error| matches!(error, CheckError::Missing { path , .. } if path == "PG_VERSION"),
        ),
        (&|| good.edited(|objects| drop(objects.remove("backup_manifest"))), |error| {
            matches!(error, CheckError::NoManifest)
        }),
        (&|| good.edited(|objects| drop(objects.remove("pg_wal.tar"))), |error| {
            matches!(error, CheckError::UnfinishedArchive(Archive::Wal))
        }),
        (
            &|| {
                good.edited(|objects| objects.get_mut("pg_wal.tar").unwrap()[512 + start + 20] ^= 1)
            },
            |error| matches!(error, CheckError::Wal(_)),
        ),
        (
            &|| {
                good.edited(|objects| {
                    let manifest = objects.get_mut("backup_manifest").unwrap();
                    let name =
                        manifest.windows(10).position(|window| window == b"PG_VERSION").unwrap();
                    manifest[name] = b'Q';
                })
            },
            |error| matches!(error, CheckError::Manifest(_)),
        ),
    ];
    for (index, (damaged, expected)) in cases.into_iter().enumerate() {
        let store = MemoryStore::default();
        let error = Backup::new(damaged(), TarTarget::new(store.clone())).run().unwrap_err();
        assert!(error.downcast_ref().is_some_and(expected), "case {index}: {error}");
        assert!(store.list(&CancelToken::new()).unwrap().is_empty());
        assert!(store.pending.lock().unwrap().is_empty());
    }

    let report = Backup::new(with_file(&good, "stray", b""), BlackholeTarget)
        .skip_checks(true)
        .run()
        .unwrap();
    assert_eq!((report.files_checked(), report.wal_checked()), (Checked::Unchecked, false));
}

#[test]
fn a_source_without_a_manifest_gets_one_written() {
    let Some(postgres) = Postgres::newest() else { return };
    let recorded = Replay::record(source(&Cluster::new(&postgres)));
    let mut replay = recorded.edited(|objects| drop(objects.remove("backup_manifest")));
    replay.info = replay.info.with_manifest_algorithm(None);
    let scratch = Scratch::new();
    let report = Backup::new(replay, DirectoryTarget::new(scratch.join("data"))).run().unwrap();
    assert_eq!((report.files_checked(), report.wal_checked()), (Checked::Unchecked, true));
    postgres.verify_backup(scratch.join("data")).unwrap();
}
