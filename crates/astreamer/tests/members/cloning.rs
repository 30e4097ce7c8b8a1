//! Ranges of files reach the extractor as ranges, and are cloned there.

use std::fs::{self, File};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};

use astreamer::{
    Append, Blackhole, ByteCounter, ByteSink, CancelToken, Error, Extractor, Filter, Inject,
    Member, MemberSink, Offload, OpenWriter, RateLimit, Result, StdWriter, Tee, Throttle,
};
use fileclone::{Copier, ErrorKind, Method, Tally};
use pgbase_testkit::{FileSystem, Mount, RunCommand, noise, require_program};
use tempfile::TempDir;

const SIZE: u64 = (3 << 20) + 123;

/// A source file and an empty root on XFS.
struct Fixture {
    directory: TempDir,
    source: File,
    contents: Vec<u8>,
    tally: Arc<Mutex<Tally>>,
}

impl Fixture {
    fn new() -> Option<Self> {
        static XFS: LazyLock<Option<Mount>> = LazyLock::new(|| Mount::new(FileSystem::Xfs, 300));
        let directory = tempfile::tempdir_in(XFS.as_ref()?.path()).unwrap();
        let contents = noise(1, SIZE as usize);
        fs::write(directory.path().join("source"), &contents).unwrap();
        let source = File::open(directory.path().join("source")).unwrap();
        Some(Self { directory, source, contents, tally: Arc::default() })
    }

    fn extractor(&self, copier: Copier, writer: Arc<dyn OpenWriter>) -> Box<dyn MemberSink> {
        let sum = Arc::clone(&self.tally);
        let extractor = Extractor::new(&self.directory, writer).unwrap();
        Box::new(extractor.copy_with(copier, move |tally| *sum.lock().unwrap() += tally))
    }

    fn send_whole(&self, mut chain: Box<dyn MemberSink>) {
        chain.begin(&Member::file("copy", SIZE)).unwrap();
        chain.data_from(&self.source, 0..SIZE).unwrap();
        chain.end().unwrap();
        chain.finish().unwrap();
    }

    fn copy(&self) -> PathBuf {
        self.directory.path().join("copy")
    }

    fn cloned(&self) -> u64 {
        self.tally.lock().unwrap().bytes(Method::Clone)
    }
}

/// The file system's own word on whether a file shares blocks.
fn shares_blocks(path: &Path) -> Option<bool> {
    let filefrag = require_program("filefrag", "e2fsprogs")?;
    Some(std::process::Command::new(filefrag).arg("-sv").arg(path).run().contains("shared"))
}

#[test]
fn clones_survive_every_pass_through_stage() {
    type Stage = fn(Box<dyn MemberSink>) -> Box<dyn MemberSink>;
    let stages: &[(&str, Stage)] = &[
        ("none", |next| next),
        ("filter", |next| Box::new(Filter::new(|_| true, next))),
        ("inject", |next| Box::new(Inject::new(Member::file("other", 0), vec![1], next))),
        ("inject first", |next| Box::new(Inject::first(Member::file("other", 0), vec![1], next))),
        ("append", |next| Box::new(Append::new(Member::file("other", 0), vec![1], next))),
        ("progress", |next| Box::new(ByteCounter::new(|_| {}, next))),
        ("tee, first", |next| Box::new(Tee::new(next, Box::new(Blackhole)))),
        ("tee, second", |next| Box::new(Tee::new(Box::new(Blackhole), next))),
        ("offload", |next| Box::new(Offload::members(&CancelToken::new(), next).unwrap())),
        ("throttle", |next| {
            // Low enough to cut the range into pieces, and not a round number.
            let limit = RateLimit::new(NonZeroU64::new(30_000_001).unwrap());
            Box::new(Throttle::new(limit, &CancelToken::new(), next))
        }),
        #[cfg(feature = "checksum")]
        ("checksum of other files", |next| {
            Box::new(astreamer::Digester::per_member(|_| None, |_, _| Ok(()), next))
        }),
    ];
    for (name, stage) in stages {
        let Some(fixture) = Fixture::new() else { return };
        fixture.send_whole(stage(fixture.extractor(Copier::automatic(), Arc::new(StdWriter))));
        assert_eq!(fixture.cloned(), SIZE, "{name}");
        assert_ne!(shares_blocks(&fixture.copy()), Some(false), "{name}");
        assert!(fs::read(fixture.copy()).unwrap() == fixture.contents, "{name}");
    }
}

#[test]
fn nothing_is_cloned_unless_asked() {
    let Some(fixture) = Fixture::new() else { return };
    fixture.send_whole(Box::new(Extractor::new(&fixture.directory, Arc::new(StdWriter)).unwrap()));
    assert_ne!(shares_blocks(&fixture.copy()), Some(true));
    assert!(fs::read(fixture.copy()).unwrap() == fixture.contents);
}

#[test]
fn a_member_may_mix_bytes_and_ranges() {
    let writers: &[Arc<dyn OpenWriter>] = &[
        Arc::new(StdWriter),
        #[cfg(feature = "dio-writer")]
        Arc::new(dio_writer::Ring::builder().sync_on_close(true).build().unwrap()),
    ];
    let parts = [0..(1 << 20) + 5, (1 << 20) + 5..2 << 20, 2 << 20..SIZE];
    for (writer, as_range) in writers.iter().flat_map(|w| (0..8).map(move |bits| (w, bits))) {
        let Some(fixture) = Fixture::new() else { return };
        let mut extractor = fixture.extractor(Copier::automatic(), Arc::clone(writer));
        extractor.begin(&Member::file("copy", SIZE)).unwrap();
        let mut in_ranges = 0;
        for (index, part) in parts.iter().cloned().enumerate() {
            if as_range >> index & 1 == 1 {
                in_ranges += part.end - part.start;
                extractor.data_from(&fixture.source, part).unwrap();
            } else {
                extractor.data(&fixture.contents[part.start as usize..part.end as usize]).unwrap();
            }
        }
        extractor.end().unwrap();
        extractor.finish().unwrap();
        writer.drain().unwrap();
        assert!(fs::read(fixture.copy()).unwrap() == fixture.contents, "{as_range:03b}");
        assert_eq!(fixture.tally.lock().unwrap().total(), in_ranges);
        assert!(fixture.cloned() + 4096 >= in_ranges, "{as_range:03b}");
    }
}

#[test]
fn the_writer_closes_a_cloned_file_and_its_failure_counts() {
    struct FailingSync;
    impl OpenWriter for FailingSync {
        fn drain(&self) -> astreamer::Result<()> {
            Ok(())
        }

        fn open(&self, _: File, _: &Path, _: Option<u64>) -> Result<Box<dyn ByteSink>> {
            unreachable!("no bytes are written")
        }
        fn close(&self, file: File, _: &Path) -> Result<()> {
            Err(Error::other(format!("no sync of {} bytes", file.metadata().unwrap().len())))
        }
    }
    let Some(fixture) = Fixture::new() else { return };
    let mut extractor = fixture.extractor(Copier::automatic(), Arc::new(FailingSync));
    extractor.begin(&Member::file("copy", SIZE)).unwrap();
    extractor.data_from(&fixture.source, 0..SIZE).unwrap();
    assert_eq!(extractor.end().unwrap_err().to_string(), format!("no sync of {SIZE} bytes"));
}

#[cfg(feature = "dio-writer")]
#[test]
fn a_clone_through_a_syncing_ring_survives_a_power_cut() {
    let Some(mount) = Mount::new(FileSystem::Xfs, 300) else { return };
    let Some(xfs_io) = require_program("xfs_io", "xfsprogs") else { return };
    let (source, contents) = (mount.path().join("source"), noise(2, SIZE as usize));
    fs::write(&source, &contents).unwrap();
    let source = File::open(source).unwrap();
    source.sync_all().unwrap();

    let ring = Arc::new(dio_writer::Ring::builder().sync_on_close(true).build().unwrap());
    let extractor = Extractor::new(mount.path(), ring.clone()).unwrap();
    let mut extractor = Box::new(extractor.copy_with(Copier::only(Method::Clone), |_| {}));
    extractor.begin(&Member::file("copy", SIZE)).unwrap();
    extractor.data_from(&source, 0..SIZE).unwrap();
    extractor.end().unwrap();
    extractor.finish().unwrap();
    ring.drain().unwrap();

    // Stops the file system without writing its log, and mounts what is on its disk.
    std::process::Command::new(xfs_io).args(["-x", "-c", "shutdown"]).arg(mount.path()).run();
    let after = mount.snapshot(&["nouuid"]);
    assert!(fs::read(after.path().join("copy")).unwrap() == contents);
}

#[test]
fn bad_ranges_are_errors() {
    let fail = |copier, size, range| {
        let fixture = Fixture::new()?;
        let mut extractor = fixture.extractor(copier, Arc::new(StdWriter));
        extractor.begin(&Member::file("copy", size)).unwrap();
        let error = extractor.data_from(&fixture.source, range).unwrap_err();
        assert_eq!(fs::metadata(fixture.copy()).unwrap().len(), 0);
        Some(error)
    };
    let Some(short) = fail(Copier::automatic(), SIZE + 1, 0..SIZE + 1) else { return };
    assert!(matches!(short, Error::ShortSource { end: SIZE, .. }), "{short}");
    let long = fail(Copier::automatic(), 10, 0..11).unwrap();
    assert!(matches!(long, Error::WrongSize { .. }), "{long}");
    let strict = fail(Copier::only(Method::Clone), 8192, 1..8193).unwrap();
    let cause = strict.downcast_ref::<fileclone::Error>().unwrap();
    assert!(matches!(cause.kind(), ErrorKind::Unsupported { .. }));
    assert!(strict.to_string().contains("/copy\": cloning is not possible"), "{strict}");
}
