//! Small files that are synced with their file system.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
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

#[test]
fn a_file_said_to_be_tiny_is_whole_however_it_goes_on() {
    let (dir, ring) = (scratch(), batching(0, true));
    let mut expected = Vec::new();
    for length in [100, 64 * KIB, 64 * KIB + 1, 2 * MIB] {
        for between in ["nothing", "flush", "fill"] {
            for wait in [false, true] {
                let path = dir.path().join(format!("{length}-{between}-{wait}"));
                let bytes = data(expected.len() as u64, length);
                let mut writer = ring.create(&path, Some(100)).unwrap();
                writer.append(&bytes[..50]).unwrap();
                let mut done = 50;
                if between == "flush" {
                    writer.flush().unwrap();
                    assert_holds(&path, &bytes[..done]);
                } else if between == "fill" {
                    let copy = |room: &mut [u8]| (&mut *room).write(&bytes[50..60]);
                    done += writer.fill(copy).unwrap();
                }
                bytes[done..].chunks(30 * KIB).for_each(|piece| writer.append(piece).unwrap());
                if wait {
                    writer.finish().unwrap();
                    assert_holds(&path, &bytes);
                } else {
                    writer.close_in_background().unwrap();
                }
                expected.push((path, bytes));
            }
        }
    }
    write(&ring, dir.path(), 7).discard();
    expected.push((dir.path().join("7"), Vec::new()));
    ring.drain().unwrap();
    expected.iter().for_each(|(path, bytes)| assert_holds(path, bytes));
}

#[test]
fn a_write_that_fails_after_the_close_fails_the_drain() {
    let Some(mount) = Mount::new(FileSystem::Ext4, 32) else { return };
    let ring = batching(0, false);
    let last = write(&ring, mount.path(), 7);
    let mut filler = File::create(mount.path().join("filler")).unwrap();
    while filler.write_all(&[1; 256 * KIB]).and_then(|()| filler.sync_data()).is_ok() {}
    while filler.write_all(&[1; KIB]).is_ok() {}
    // The failure may come as early as this.
    let _ = last.close_in_background();
    assert_eq!(ring.drain().unwrap_err().kind(), ErrorKind::StorageFull);
}
