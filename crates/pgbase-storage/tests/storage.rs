//! The storages of this crate, the suite that judges them, and the readers.

use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use astreamer::{CancelToken, Error, ErrorKind, Result};
use pgbase_storage::{
    DirectoryStorage, Listing, MemoryStorage, RangeReader, SeekableObject, Storage, Upload,
    conformance,
};

fn put(storage: &dyn Storage, name: &str, bytes: &[u8]) -> Result<()> {
    let mut upload = storage.create(name, None, &CancelToken::new())?;
    upload.write(bytes)?;
    upload.publish()
}

#[test]
fn memory_conforms() {
    conformance::check(&MemoryStorage::new()).unwrap();
}

#[test]
fn a_directory_conforms_and_is_left_empty() {
    let root = tempfile::tempdir().unwrap();
    conformance::check(&DirectoryStorage::new(root.path())).unwrap();
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
}

#[test]
fn a_directory_refuses_names_that_leave_it_or_would_be_hidden() {
    let top = tempfile::tempdir().unwrap();
    let (storage, cancel) = (DirectoryStorage::new(top.path().join("root")), CancelToken::new());
    fs::create_dir(top.path().join("root")).unwrap();
    let outside = top.path().join("outside");
    fs::write(&outside, "kept").unwrap();
    for name in
        ["../outside", outside.to_str().unwrap(), "", "a//b", "a/", "a\n", ".pgbase_upload_1"]
    {
        let read = storage.read(name, 0..1, &cancel).map(drop);
        for outcome in [read, put(&storage, name, b""), storage.delete(name, &cancel)] {
            assert!(outcome.unwrap_err().to_string().contains("invalid filename"), "{name:?}");
        }
    }
    assert!(storage.list("../", &cancel).is_err() && storage.list("a", &cancel).is_err());
    assert!(outside.exists());
}

#[test]
fn a_missing_root_or_a_broken_link_does_not_pass_for_an_empty_directory() {
    let top = tempfile::tempdir().unwrap();
    let (missing, cancel) = (top.path().join("missing"), CancelToken::new());
    let storage = DirectoryStorage::new(&missing);
    assert!(storage.list("a/", &cancel).is_err());
    assert!(put(&storage, "a/b", b"").is_err() && !missing.exists());
    std::os::unix::fs::symlink(&missing, top.path().join("link")).unwrap();
    assert!(DirectoryStorage::new(top.path()).list("", &cancel).is_err());
}

#[test]
fn writers_and_deleters_share_a_subdirectory() {
    let root = tempfile::tempdir().unwrap();
    let storage = &DirectoryStorage::new(root.path());
    std::thread::scope(|scope| {
        for name in ["a/b/1", "a/b/2", "a/b/3"] {
            scope.spawn(move || {
                for _ in 0..100 {
                    put(storage, name, b"").unwrap();
                    storage.delete(name, &CancelToken::new()).unwrap();
                }
            });
        }
    });
}

#[test]
#[cfg(all(target_os = "linux", not(pgbase_portable)))]
fn an_upload_that_is_never_dropped_leaves_nothing() {
    let root = tempfile::tempdir().unwrap();
    let storage = DirectoryStorage::new(root.path());
    let mut upload = storage.create("a/b", None, &CancelToken::new()).unwrap();
    upload.write(&vec![1; 5 << 20]).unwrap();
    upload.finish().unwrap();
    std::mem::forget(upload);
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
}

#[test]
fn a_listing_removes_only_the_old_uploads_of_dead_writers() {
    let root = tempfile::tempdir().unwrap();
    let leave = |directory: &str, is_old: bool| {
        fs::create_dir(root.path().join(directory)).unwrap();
        let file = fs::File::create(root.path().join(directory).join(".pgbase_upload_1")).unwrap();
        if is_old {
            file.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        file
    };
    let (_dead, _new, live) = (leave("dead", true), leave("new", false), leave("live", true));
    live.lock().unwrap();
    let listing = DirectoryStorage::new(root.path()).list("", &CancelToken::new());
    assert_eq!(listing.unwrap().count(), 0);
    let kept = ["dead", "new", "live"].map(|name| root.path().join(name).exists());
    assert_eq!(kept, [false, true, true]);
}

#[test]
#[cfg(all(target_os = "linux", not(pgbase_portable)))]
fn a_large_object_stays_out_of_the_page_cache() {
    let Some(fincore) = pgbase_testkit::require_program("fincore", "util-linux-extra") else {
        return;
    };
    // The usual temporary directory may be in memory.
    let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let bytes: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(100_000);
    put(&DirectoryStorage::new(root.path()), "a", &bytes).unwrap();
    let mut fincore = std::process::Command::new(fincore);
    let cached = fincore.args(["-nb", "-oRES"]).arg(root.path().join("a")).output().unwrap();
    let cached: u64 = String::from_utf8(cached.stdout).unwrap().trim().parse().unwrap();
    assert!(cached < 1 << 20, "{cached}");
    assert!(fs::read(root.path().join("a")).unwrap() == bytes);
}

#[test]
fn what_root_writes_goes_to_the_owner_of_the_directory() {
    use std::os::unix::fs::{MetadataExt, chown};
    let root = tempfile::tempdir().unwrap();
    if chown(&root, Some(4321), Some(4322)).is_err() {
        return pgbase_testkit::skip_unsupported("only root can give a directory away");
    }
    put(&DirectoryStorage::new(root.path()), "a/b/c", b"").unwrap();
    for name in ["a", "a/b", "a/b/c"] {
        let status = root.path().join(name).metadata().unwrap();
        assert_eq!((status.uid(), status.gid()), (4321, 4322), "{name}");
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    None,
    AbsenceHasNoKind,
    LosesLastByte,
    IgnoresRangeStart,
    PublishesAtFinish,
    Replaces,
    ConflictHasNoKind,
    ListsOnePage,
    ListsLookalikes,
    DeleteNeedsObject,
    CancelledIsNotFound,
}

/// Memory with one fault, which also notes the ranges that are read.
#[derive(Clone)]
struct Faulty {
    inner: MemoryStorage,
    fault: Fault,
    ranges: Arc<Mutex<Vec<Range<u64>>>>,
}

impl Faulty {
    fn new(fault: Fault) -> Self {
        Self { inner: MemoryStorage::new(), fault, ranges: Arc::default() }
    }
}

impl Storage for Faulty {
    fn location(&self) -> String {
        "faulty".into()
    }

    fn list(&self, prefix: &str, cancel: &CancelToken) -> Result<Listing> {
        let stem = prefix.trim_end_matches('/').to_owned();
        Ok(match self.fault {
            Fault::ListsOnePage => Box::new(self.inner.list(prefix, cancel)?.take(1000)),
            Fault::ListsLookalikes => {
                let all = self.inner.list("", cancel)?;
                Box::new(all.filter(move |it| it.as_ref().unwrap().name.starts_with(&stem)))
            }
            _ => self.inner.list(prefix, cancel)?,
        })
    }

    fn read(&self, name: &str, range: Range<u64>, cancel: &CancelToken) -> Result<RangeReader> {
        self.ranges.lock().unwrap().push(range.clone());
        match self.fault {
            Fault::AbsenceHasNoKind => {
                self.inner.read(name, range, cancel).map_err(|_| Error::other("no such object"))
            }
            Fault::IgnoresRangeStart => self.inner.read(name, 0..range.end - range.start, cancel),
            Fault::CancelledIsNotFound if cancel.is_cancelled() => {
                Err(Error::new(ErrorKind::NotFound, "no answer"))
            }
            _ => self.inner.read(name, range, cancel),
        }
    }

    fn create(&self, name: &str, _: Option<u64>, _: &CancelToken) -> Result<Box<dyn Upload>> {
        let (storage, name) = (self.clone(), name.into());
        Ok(Box::new(FaultyUpload { storage, name, bytes: Vec::new(), is_published: false }))
    }

    fn delete(&self, name: &str, cancel: &CancelToken) -> Result<()> {
        if self.fault == Fault::DeleteNeedsObject {
            self.inner.read(name, 0..0, cancel)?;
        }
        self.inner.delete(name, cancel)
    }
}

struct FaultyUpload {
    storage: Faulty,
    name: String,
    bytes: Vec<u8>,
    is_published: bool,
}

impl Upload for FaultyUpload {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        if self.storage.fault == Fault::PublishesAtFinish { self.publish() } else { Ok(()) }
    }

    fn publish(&mut self) -> Result<()> {
        let Faulty { inner, fault, .. } = &self.storage;
        match fault {
            _ if std::mem::replace(&mut self.is_published, true) => return Ok(()),
            Fault::Replaces => inner.delete(&self.name, &CancelToken::new())?,
            Fault::LosesLastByte => drop(self.bytes.pop()),
            _ => {}
        }
        put(inner, &self.name, &self.bytes).map_err(|error| match fault {
            Fault::ConflictHasNoKind => Error::other("conflict"),
            _ => error,
        })
    }
}

#[test]
fn the_suite_names_the_promise_that_each_fault_breaks() {
    for (fault, promise) in [
        (Fault::AbsenceHasNoKind, "an absent object is not found"),
        (Fault::LosesLastByte, "reads as it was written"),
        (Fault::IgnoresRangeStart, "of its range"),
        (Fault::PublishesAtFinish, "out of sight"),
        (Fault::Replaces, "never replaced"),
        (Fault::ConflictHasNoKind, "never replaced"),
        (Fault::ListsOnePage, "a listing has exactly"),
        (Fault::ListsLookalikes, "a listing has exactly"),
        (Fault::DeleteNeedsObject, "a deleted object"),
        (Fault::CancelledIsNotFound, "a cancelled call"),
    ] {
        let message = conformance::check(&Faulty::new(fault)).unwrap_err().to_string();
        assert!(message.contains(promise) && message.len() < 1000, "{fault:?}: {message}");
    }
}

#[test]
fn the_suite_leaves_a_storage_that_is_in_use_alone() {
    let storage = MemoryStorage::new();
    put(&storage, "precious", b"").unwrap();
    assert_eq!(conformance::check(&storage).unwrap_err().kind(), ErrorKind::AlreadyExists);
    storage.read("precious", 0..0, &CancelToken::new()).unwrap();
}

#[test]
fn a_reader_that_disagrees_with_the_size_is_corrupt() {
    for size in [2, 4] {
        let cause = RangeReader::new(&b"abc"[..], 0..u64::MAX, size).read_to_end(&mut Vec::new());
        assert_eq!(Error::io("read", cause.unwrap_err()).kind(), ErrorKind::Corrupt);
    }
}

#[test]
fn a_seekable_object_asks_for_little_after_a_jump_and_seldom_in_order() {
    let (storage, cancel) = (Faulty::new(Fault::None), CancelToken::new());
    let bytes: Vec<u8> = (0..4_000_000_u32).map(|index| (index % 251) as u8).collect();
    put(&storage, "a", &bytes).unwrap();
    let mut object = SeekableObject::open(Arc::new(storage.clone()), "a", &cancel).unwrap();
    assert_eq!(object.seek(SeekFrom::End(0)).unwrap(), 4_000_000);
    for position in [0, 9000, 3_000_000, 3_050_000, 1000] {
        let mut piece = [0; 512];
        object.seek(SeekFrom::Start(position)).unwrap();
        object.read_exact(&mut piece).unwrap();
        assert_eq!(piece, bytes[position as usize..][..512]);
    }
    let ranges = std::mem::take(&mut *storage.ranges.lock().unwrap());
    assert_eq!(ranges, [0, 3_000_000, 1000].map(|start| start..start + (128 << 10)));

    let mut rest = Vec::new();
    object.read_to_end(&mut rest).unwrap();
    assert!(rest == bytes[1512..]);
    assert_eq!(storage.ranges.lock().unwrap().len(), 3);
    object.seek(SeekFrom::End(5)).unwrap();
    assert_eq!(object.read(&mut [0]).unwrap(), 0);

    storage.delete("a", &cancel).unwrap();
    put(&storage, "a", b"another").unwrap();
    object.rewind().unwrap();
    assert!(object.read(&mut [0]).unwrap_err().to_string().contains("changed"));
}
