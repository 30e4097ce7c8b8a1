//! Writers that are dropped while they are open.

use std::fs::File;
use std::io::Write;

use crate::common::*;

#[test]
fn a_dropped_writer_keeps_all_its_data() {
    let bytes = data(1, 3 * MIB + 5);
    each_engine(|builder, dir| {
        let ring = builder.batch_small_files_after(0).sync_on_close(true).build().unwrap();
        for len in [7, 100 * KIB, bytes.len()] {
            for size in [None, Some(len as u64), Some(8 << 20)] {
                let path = dir.join(format!("{len}-{size:?}"));
                let mut writer = ring.create(&path, size).unwrap();
                writer.write_all(&bytes[..len]).unwrap();
                drop(writer);
                ring.drain().unwrap();
                assert_holds(&path, &bytes[..len]);
            }
        }
    });
}

#[test]
fn a_dropped_positional_writer_keeps_all_its_data() {
    let bytes = data(2, 8 * MIB);
    each_engine(|builder, dir| {
        let (ring, path) = (builder.build().unwrap(), dir.join("f"));
        let file = File::create_new(&path).unwrap();
        let writer = ring.positional(file, &path, Some(bytes.len() as u64)).unwrap();
        writer.write_at(0, &bytes).unwrap();
        drop(writer);
        ring.drain().unwrap();
        assert_holds(&path, &bytes);
    });
}

#[cfg(feature = "tokio")]
#[test]
fn a_task_that_never_shuts_its_writer_down_loses_nothing() {
    use std::pin::Pin;
    use std::task::{Context, Waker};
    use tokio::io::{AsyncWrite, AsyncWriteExt};

    let bytes = data(3, 2 * MIB + 9);
    each_engine(|builder, dir| {
        let ring = builder.build().unwrap();
        for mid_flush in [false, true] {
            let path = dir.join(mid_flush.to_string());
            let mut writer = ring.create(&path, None).unwrap();
            crate::tasks::block_on(AsyncWriteExt::write_all(&mut writer, &bytes)).unwrap();
            if mid_flush {
                let _ = Pin::new(&mut writer).poll_flush(&mut Context::from_waker(Waker::noop()));
            }
            drop(writer);
            ring.drain().unwrap();
            assert_holds(&path, &bytes);
        }
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_dropped_file_that_fails_spares_the_others_and_fails_the_drain() {
    use pgbase_testkit::{FileSystem, Mount, wait_until};

    let Some(mount) = Mount::new(FileSystem::Ext4, 32) else { return };
    let (ring, dir) = (dio_writer::Ring::new().unwrap(), scratch());
    let path = mount.path().join("dropped");
    let mut dropped = ring.create(&path, None).unwrap();
    dropped.append(&data(1, 500 * KIB)).unwrap();
    let mut filler = File::create(mount.path().join("filler")).unwrap();
    while filler.write_all(&[1; 256 * KIB]).and_then(|()| filler.sync_data()).is_ok() {}
    while filler.write_all(&[1; KIB]).is_ok() {}
    drop(dropped);
    wait_until("the dropped file is closed", || {
        let mut descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        !descriptors.any(|it| it.path().read_link().is_ok_and(|target| target == path))
    });

    let mut other = ring.create(dir.path().join("other"), None).unwrap();
    other.append(b"data").unwrap();
    other.finish().unwrap();
    let error = ring.drain().unwrap_err();
    assert_eq!((error.kind(), error.path()), (std::io::ErrorKind::StorageFull, Some(&*path)));
}
