//! Real file systems, on loop mounts.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dio_writer::{Engine, Ring};
use pgbase_testkit::{FileSystem, Mount, require_program};

use crate::common::*;
use crate::model;

/// The automatic choice, unless the environment forces one.
fn automatic() -> Option<Ring> {
    if std::env::var_os("DIO_WRITER_ENGINE").is_some() {
        pgbase_testkit::skip("DIO_WRITER_ENGINE is set");
        return None;
    }
    Some(Ring::new().unwrap())
}

fn exercise(kind: FileSystem, megabytes: u64, buffered_because: Option<&str>) {
    let (Some(mount), Some(ring)) = (Mount::new(kind, megabytes), automatic()) else { return };
    round_trip(&ring, mount.path());
    let [choice] = &ring.engines()[..] else { panic!("{ring:?}") };
    assert_eq!(choice.path(), mount.path().join("small"));
    match buffered_because {
        Some(word) => {
            assert!(choice.engine() == Engine::Buffered && choice.reason().contains(word))
        }
        None => assert_eq!(choice.engine(), engines()[0], "{choice}"),
    }
    for (seed, engine) in (100..).zip(engines()) {
        let builder = Ring::builder().engine(engine);
        // Older kernels have no O_DIRECT on tmpfs.
        match builder.clone().build().unwrap().create(mount.path().join(engine.to_string()), None) {
            Err(error) => assert!(matches!(kind, FileSystem::Tmpfs), "{error}"),
            Ok(_) => model::run(builder, mount.path(), seed),
        }
    }
}

#[test]
fn ext4() {
    exercise(FileSystem::Ext4, 64, None);
}

#[test]
fn xfs() {
    exercise(FileSystem::Xfs, 320, None);
}

#[test]
fn btrfs() {
    exercise(FileSystem::Btrfs, 256, Some("btrfs"));
}

#[test]
fn tmpfs() {
    exercise(FileSystem::Tmpfs, 64, Some("tmpfs"));
}

#[test]
fn each_file_system_gets_its_own_choice() {
    let Some(plain) = Mount::new(FileSystem::Ext4, 64) else { return };
    // Journalling data turns ext4's direct I/O off, and statx says so.
    let Some(journalled) = Mount::with_options(FileSystem::Ext4, 64, &["data=journal"]) else {
        return;
    };
    let Some(ring) = automatic() else { return };
    round_trip(&ring, journalled.path());
    round_trip(&ring, plain.path());
    let chosen: Vec<_> = ring.engines().iter().map(|choice| choice.engine()).collect();
    assert_eq!(chosen, [Engine::Buffered, engines()[0]]);
}

#[test]
fn only_btrfs_goes_without_preallocation() {
    for (kind, allocated) in [(FileSystem::Xfs, true), (FileSystem::Btrfs, false)] {
        let (Some(mount), Some(ring)) = (Mount::new(kind, 320), automatic()) else { continue };
        let mut writer = ring.create(mount.path().join("f"), Some(40 << 20)).unwrap();
        writer.append(&data(1, MIB)).unwrap();
        writer.sync().unwrap();
        let blocks = || fs::metadata(mount.path().join("f")).unwrap().blocks() * 512;
        assert_eq!(blocks() >= 40 << 20, allocated);
        writer.finish().unwrap();
        assert!(blocks() < 2 << 20);
    }
}

#[test]
fn a_full_disk_names_its_file_and_fails_the_ring_for_good() {
    for kind in [FileSystem::Ext4, FileSystem::Tmpfs] {
        let Some(mount) = Mount::new(kind, 16) else { continue };
        let (path, bytes) = (mount.path().join("big"), data(1, 20 * MIB));
        let engines = if let FileSystem::Tmpfs = kind { vec![Engine::Buffered] } else { engines() };
        for engine in engines {
            for size in [None, Some(bytes.len() as u64)] {
                let ring = Ring::builder().engine(engine).build().unwrap();
                let elsewhere = scratch();
                let mut bystander = ring.create(elsewhere.path().join("other"), None).unwrap();
                let mut writer = ring.create(&path, size).unwrap();
                let _ = writer.append(&bytes).and_then(|()| writer.close_in_background());
                for error in [
                    ring.drain().unwrap_err(),
                    bystander.append(b"x").unwrap_err(),
                    bystander.sync().unwrap_err(),
                    bystander.close_in_background().unwrap_err(),
                    ring.create(elsewhere.path().join("next"), None).unwrap_err(),
                    ring.drain().unwrap_err(),
                ] {
                    assert_eq!(error.kind(), ErrorKind::StorageFull, "{engine}: {error}");
                    assert_eq!(error.path().unwrap(), path);
                }
                assert_eq!(fs::metadata(&path).unwrap().len(), 0);
                fs::remove_file(&path).unwrap();
            }
        }
    }
}

#[test]
fn preallocation_does_not_starve_files_that_fit() {
    let Some(mount) = Mount::new(FileSystem::Ext4, 32) else { return };
    for engine in engines() {
        let ring = Ring::builder().engine(engine).build().unwrap();
        let mut writer = ring.create(mount.path().join("first"), None).unwrap();
        writer.append(&data(1, 2 * MIB)).unwrap();
        round_trip(&ring, mount.path());
        writer.finish().unwrap();
        fs::remove_file(mount.path().join("first")).unwrap();
    }
}

fn cached_bytes(fincore: &Path, path: &Path) -> usize {
    let output = Command::new(fincore).args(["-bno", "RES"]).arg(path).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

#[test]
fn the_page_cache_stays_small() {
    let Some(fincore) = require_program("fincore", "util-linux-extra") else { return };
    let Some(mount) = Mount::new(FileSystem::Ext4, 96) else { return };
    let (large, small) = (mount.path().join("large"), mount.path().join("small"));
    for (engine, sync) in engines().into_iter().zip([true, false, false]) {
        let ring = Ring::builder().engine(engine).sync_on_close(sync).build().unwrap();
        let mut writer = ring.create(&large, None).unwrap();
        writer.append(&data(1, 40 * MIB)).unwrap();
        writer.sync().unwrap();
        let allowed = if engine == Engine::Buffered { 20 * MIB } else { 0 };
        assert!(cached_bytes(&fincore, &large) <= allowed, "{engine}");
        writer.close_in_background().unwrap();

        let mut writer = ring.create(&small, Some(100_000)).unwrap();
        writer.append(&data(1, 100_000)).unwrap();
        assert!(cached_bytes(&fincore, &small) >= 100_000);
        writer.close_in_background().unwrap();
        ring.drain().unwrap();
        for path in [&large, &small] {
            assert_eq!(cached_bytes(&fincore, path), 0, "{engine}: {path:?}");
            fs::remove_file(path).unwrap();
        }
    }
}

/// Stalls every write to a mount while it lives.
struct Frozen<'a>(PathBuf, &'a Mount);

impl<'a> Frozen<'a> {
    fn new(mount: &'a Mount) -> Option<Self> {
        let program = require_program("fsfreeze", "util-linux")?;
        assert!(Command::new(&program).arg("-f").arg(mount.path()).status().unwrap().success());
        Some(Self(program, mount))
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let _ = Command::new(&self.0).arg("-u").arg(self.1.path()).status();
    }
}

#[test]
fn a_wait_on_a_stalled_disk_is_cancelled() {
    let Some(mount) = Mount::new(FileSystem::Ext4, 32) else { return };
    for engine in engines() {
        let asked = Arc::new(AtomicUsize::new(0));
        let third_time = move || asked.fetch_add(1, Ordering::Relaxed) == 2;
        let builder = Ring::builder().engine(engine).buffers(2, 1 << 20).cancel_when(third_time);
        let ring = builder.build().unwrap();
        let path = mount.path().join(engine.to_string());
        let mut writer = ring.create(&path, None).unwrap();

        let Some(frozen) = Frozen::new(&mount) else { return };
        let appended = writer.append(&data(1, 3 * MIB));
        let closed = writer.close_in_background();
        let drained = ring.drain();
        drop(frozen);

        assert!([appended, closed, drained].into_iter().all(|r| r.unwrap_err().is_cancelled()));
        drop(ring);
        assert_holds(&path, b"");
    }
}

#[cfg(feature = "tokio")]
#[test]
fn a_stalled_disk_does_not_block_the_runtime() {
    use std::pin::Pin;
    use std::task::{Context, Poll, Waker};
    use tokio::io::{AsyncWrite, AsyncWriteExt};

    let Some(mount) = Mount::new(FileSystem::Ext4, 32) else { return };
    let cx = &mut Context::from_waker(Waker::noop());
    for engine in engines() {
        let ring = Ring::builder().engine(engine).buffers(2, 1 << 20).build().unwrap();
        let path = |name| mount.path().join(format!("{engine}-{name}"));
        let mut small = ring.create(path("small"), Some(5)).unwrap();
        let mut large = ring.create(path("large"), None).unwrap();
        let bytes = data(1, MIB);

        let Some(frozen) = Frozen::new(&mount) else { return };
        assert!(matches!(Pin::new(&mut small).poll_write(cx, b"small"), Poll::Ready(Ok(5))));
        assert!(Pin::new(&mut small).poll_shutdown(cx).is_pending());
        assert!(matches!(Pin::new(&mut large).poll_write(cx, &bytes), Poll::Ready(Ok(MIB))));
        assert!(Pin::new(&mut large).poll_write(cx, &bytes).is_pending());
        drop(frozen);

        crate::tasks::block_on(small.shutdown()).unwrap();
        crate::tasks::block_on(large.shutdown()).unwrap();
        assert_holds(&path("small"), b"small");
        assert_holds(&path("large"), &bytes);
    }
}

#[test]
fn a_new_positional_file_is_preallocated() {
    let Some(mount) = Mount::new(FileSystem::Ext4, 32) else { return };
    let file = File::create_new(mount.path().join("f")).unwrap();
    Ring::new().unwrap().positional(file, "f", Some(8 << 20)).unwrap().finish().unwrap();
    assert!(fs::metadata(mount.path().join("f")).unwrap().blocks() * 512 >= 8 << 20);
}
