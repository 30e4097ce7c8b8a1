//! Small files that are synced with their file system.

use std::fs::{self, File};
use std::path::Path;

use dio_writer::Ring;
use pgbase_testkit::{FileSystem, Mount};

use crate::common::*;
use crate::seccomp::refuse;

/// Enough for one sync in the background, and some files after it.
const FILES: u64 = 4500;

fn batching(singles: u64, sync: bool) -> Ring {
    Ring::builder().sync_on_close(sync).batch_small_files_after(singles).build().unwrap()
}

fn contents(number: u64) -> Vec<u8> {
    data(number, number as usize % 300)
}

fn write(ring: &Ring, dir: &Path, number: u64) -> dio_writer::Writer {
    let bytes = contents(number);
    let mut writer = ring.create(dir.join(number.to_string()), Some(bytes.len() as u64)).unwrap();
    writer.append(&bytes).unwrap();
    writer
}

/// How many of the files are whole after a drain and a power loss.
fn survivors(mount: &Mount, sync: bool) -> u64 {
    let ring = batching(10, sync);
    (0..FILES).for_each(|number| write(&ring, mount.path(), number).close_in_background().unwrap());
    ring.drain().unwrap();
    File::open(mount.path()).unwrap().sync_all().unwrap();
    mount.cut_power(false);
    let is_whole = |number: &u64| {
        fs::read(mount.path().join(number.to_string())).is_ok_and(|it| it == contents(*number))
    };
    (0..FILES).filter(is_whole).count() as u64
}

#[test]
fn drained_files_survive_a_power_loss_only_if_synced() {
    for kind in [FileSystem::Ext4, FileSystem::Xfs] {
        for sync in [true, false] {
            let Some(mount) = Mount::new(kind, 320) else { return };
            assert_eq!(survivors(&mount, sync) == FILES, sync, "{kind:?}, sync: {sync}");
        }
    }
}

#[test]
fn a_failed_sync_of_the_file_system_fails_the_ring_if_a_file_depended_on_it() {
    let Some(mount) = Mount::new(FileSystem::Ext4, 32) else { return };
    // The filter stays on this test's thread and those that it starts.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            refuse(libc::SYS_syncfs, libc::EIO);
            let ring = batching(2, true);
            (1..=2).for_each(|number| {
                write(&ring, mount.path(), number).close_in_background().unwrap()
            });
            write(&ring, mount.path(), 3).finish().unwrap();
            ring.drain().unwrap();

            write(&ring, mount.path(), 4).close_in_background().unwrap();
            let error = ring.drain().unwrap_err();
            assert!(error.to_string().contains("sync the file system of"), "{error}");
            assert!(ring.drain().is_err());
        });
    });
}
