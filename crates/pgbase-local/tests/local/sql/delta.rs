//! Fetching only what differs from a target's copy.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pgbase_client::{ConnectorStream, WalMethod};
use pgbase_core::{Backup, DeltaTarget, DiskOptions, Source};
use pgbase_local::LocalError;
use pgbase_testkit::{Postgres, Scratch, noise};

use super::{source, source_at};
use crate::{config, damage, small};

const PAGE: usize = 8192;

/// Counts the bytes of both directions.
struct Counted(TcpStream, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| _ = self.1.fetch_add(count as u64, Relaxed))
    }
}

impl Write for Counted {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&count| _ = self.1.fetch_add(count as u64, Relaxed))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn delta(source: impl Source + 'static, copy: &Path) -> Backup {
    Backup::new(source, DeltaTarget::new(copy).disk(DiskOptions::new().skip_sync(true)))
}

fn fetches_only_what_differs(major: u32) {
    let Some(postgres) = Postgres::version(major) else { return };
    let (server, scratch) = (small(&postgres).start(), Scratch::new());
    let (copy, mut contents) = (scratch.join("copy"), noise(1, 3000 * PAGE + 100));
    let names = ["scattered", "longer", "shorter", "small", "same"];
    for (name, size) in
        names.into_iter().zip([contents.len(), 1_500_000, 1_500_000, 50_000, 50_000])
    {
        server.write_file(name, &contents[..size]);
    }
    server.create_noise_table("noise", "pg_default", 1000);
    assert_eq!(delta(source(&server), &copy).run().unwrap().reused_bytes(), 0);

    server.write_file("longer", &contents[..1_600_000]);
    server.write_file("shorter", &contents[..1_400_000]);
    server.write_file("small", [&contents[..49_999], &[!contents[49_999]]].concat());
    // One page in a hundred, and at most one in a piece.
    let mut dice = fastrand::Rng::with_seed(major.into());
    (0..30).for_each(|at| contents[(at * 100 + dice.usize(..98)) * PAGE + dice.usize(..PAGE)] ^= 1);
    server.write_file("scattered", &contents);
    // The target must replace this file, while most of it is yet to be compared.
    fs::hard_link(copy.join("scattered"), scratch.join("yesterday")).unwrap();

    let checkpoint = || server.sql("SELECT checkpoint_lsn FROM pg_control_checkpoint()");
    let before = checkpoint();
    let expected = [
        ("longer", 1_600_000 - 91 * 16384),
        ("scattered", 30 * 16384),
        ("shorter", 1_400_000 % 16384),
    ];
    let foreseen = [delta(source(&server), &copy), delta(crate::source(&server), &copy)];
    for dry_run in foreseen.map(|backup| backup.dry_run().unwrap()) {
        let fetched = |name| dry_run.fetched().iter().find(|it| it.path == Path::new(name));
        for (name, bytes) in expected {
            // The last piece of a file that has become shorter is a prefix of what is there.
            let fetched = fetched(name).map_or(0, |file| file.fetched_bytes);
            assert!(fetched == bytes || (name, fetched) == ("shorter", 0), "{name}: {fetched}");
        }
        assert!(fetched("small").is_some() && fetched("same").is_none());
    }
    assert_eq!(checkpoint(), before);

    let (wire, port) = (Arc::new(AtomicU64::new(0)), server.port());
    let count = Arc::clone(&wire);
    let counted = config(&server).connector(move |_| {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(ConnectorStream::TIMEOUT)))?;
        Ok(ConnectorStream::with_timeouts(Counted(stream, Arc::clone(&count))))
    });
    let report = delta(source_at(counted).wal(WalMethod::Fetch), &copy).run().unwrap();
    let wal = fs::read_dir(copy.join("pg_wal")).unwrap().flatten();
    let wal: u64 =
        wal.flat_map(|it| it.metadata()).filter(|it| it.is_file()).map(|it| it.len()).sum();
    let (wire, fetched) = (wire.load(Relaxed) - wal, report.fetched_bytes());
    assert!((30 * 16384..wire).contains(&fetched), "{fetched} of {wire}");
    assert!(wire < (fetched + report.reused_bytes()) / 20, "{wire}");
    postgres.verify_backup(&copy).unwrap();
    for name in names {
        let [ours, theirs] = [&*copy, server.data_dir()].map(|it| fs::read(it.join(name)).unwrap());
        assert!(ours == theirs, "{name}");
    }

    // Damage in the copy is mended, and damage that both have is not taken for sound.
    File::options().write(true).open(copy.join("same")).unwrap().write_all_at(b"rot", 7).unwrap();
    let report = delta(crate::source(&server), &copy).run().unwrap();
    assert!(report.fetched_bytes() < report.reused_bytes() / 50);
    assert!(
        fs::read(copy.join("same")).unwrap() == fs::read(server.data_dir().join("same")).unwrap()
    );
    let file = damage(&server, "noise", 77);
    fs::copy(&file, copy.join(file.strip_prefix(server.data_dir()).unwrap())).unwrap();
    let error = delta(source(&server), &copy).run().unwrap_err();
    assert!(
        matches!(error.downcast_ref(), Some(LocalError::PageChecksum { block: 77, .. })),
        "{error}"
    );
}

#[test]
fn fetches_only_what_differs_on_13() {
    fetches_only_what_differs(13);
}

#[test]
fn fetches_only_what_differs_on_18() {
    fetches_only_what_differs(18);
}
