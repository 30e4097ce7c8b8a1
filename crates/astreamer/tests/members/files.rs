//! The file writers, and syncing.

use std::fs::{self, File};

use astreamer::{
    ByteSink, CancelToken, Error, FileWriter, Flush, SyncMethod, sync_directories, sync_path,
    sync_tree,
};
use tempfile::tempdir;

use crate::support::*;

#[test]
fn the_file_writer_writes_and_names_its_file() {
    let top = tempdir().unwrap();
    let path = top.path().join("out");
    let mut writer = Box::new(FileWriter::new(File::create(&path).unwrap(), &path));
    writer.write(b"one").unwrap();
    writer.flush(Flush::Durable).unwrap();
    writer.write(b"two").unwrap();
    writer.finish().unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"onetwo");
    let mut read_only = FileWriter::new(File::open(&path).unwrap(), "shown");
    assert_fails(read_only.write(b"x"), &["could not write \"shown\""]);

    let (_reader, pipe) = std::io::pipe().unwrap();
    let mut pipe = FileWriter::new(std::os::fd::OwnedFd::from(pipe).into(), "pipe");
    pipe.flush(Flush::PassOn).unwrap();
    assert_fails(pipe.flush(Flush::Durable), &["could not sync \"pipe\""]);
}

#[test]
fn syncing_names_what_is_missing_and_can_be_cancelled() {
    let root = tempdir().unwrap();
    feed(extractor(&root), &sample()).unwrap();
    let (absent, going, cancelled) =
        (root.path().join("absent"), CancelToken::new(), CancelToken::new());
    cancelled.cancel();
    for method in [SyncMethod::Fsync, SyncMethod::Syncfs] {
        sync_tree(&root, method, &going).unwrap();
        assert_fails(sync_tree(&absent, method, &going), &["absent"]);
        assert!(matches!(sync_tree(&root, method, &cancelled), Err(Error::Cancelled)));
    }
    sync_directories(&root, &going).unwrap();
    sync_path(&root).unwrap();
    sync_path(root.path().join("top/block")).unwrap();
    assert_fails(sync_path(&absent), &["absent"]);
}

#[cfg(feature = "dio-writer")]
mod ring {
    use std::io::ErrorKind;
    use std::os::unix::fs::MetadataExt;
    use std::sync::Arc;

    use astreamer::Extractor;
    use dio_writer::Ring;
    use pgbase_testkit::{FileSystem, Mount, Scratch, noise};

    use super::*;

    #[test]
    fn contents_and_times_are_right() {
        let (root, ring) = (Scratch::new(), Arc::new(Ring::new().unwrap()));
        let entries = [0, 8192, (3 << 20) + 17, 2 << 20].map(|n| file(n.to_string(), noise(5, n)));
        let extractor = Extractor::new(root.path(), ring.clone()).unwrap().preserve_mtime(true);
        feed(extractor, &entries).unwrap();
        ring.drain().unwrap();
        for (member, contents) in entries {
            let path = root.join(member.as_path());
            assert_eq!(path.metadata().unwrap().mtime(), member.mtime());
            assert!(fs::read(path).unwrap() == contents);
        }
    }

    #[test]
    fn a_full_disk_keeps_its_path_and_kind() {
        let Some(mount) = Mount::new(FileSystem::Tmpfs, 1) else { return };
        let ring = Arc::new(Ring::new().unwrap());
        let extractor = Extractor::new(mount.path(), ring.clone()).unwrap();
        let fed = feed(extractor, &[file("large", vec![1; 4 << 20])]);
        let error = fed.and_then(|()| Ok(ring.drain()?)).unwrap_err();
        assert_eq!(error.to_string().matches("large").count(), 1, "{error}");
        let Error::Io { path, cause, .. } = error else { panic!("{error}") };
        assert_eq!(
            (path, cause.kind()),
            (Some(mount.path().join("large")), ErrorKind::StorageFull)
        );
    }
}
