//! What many files and a huge one cost. Memory is capped; times are only shown.

mod gauge;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgbase_testkit::{Cluster, FileSystem, Mount, Postgres, RunCommand, give_to_server};

use crate::fixtures::roomy;
use crate::output::names_in;
use gauge::Gauge;

/// A cluster in memory, with its backups beside it.
struct Fixture {
    cluster: Cluster,
    gauge: Gauge,
    mount: Mount,
}

impl Fixture {
    fn new(title: &str) -> Option<Self> {
        let postgres = Postgres::at_least(18)?;
        let mount = Mount::with_options(FileSystem::Tmpfs, 12 << 10, &["nr_inodes=0"])?;
        let gauge = Gauge::new(title, mount.path())?;
        let cluster = roomy(&postgres)
            .setting("summarize_wal", "on")
            .setting("allow_in_place_tablespaces", "on")
            .setting("wal_sender_timeout", "0")
            .data_dir(mount.path().join("source"))
            .start();
        Some(Self { cluster, gauge, mount })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.mount.path().join(name)
    }

    fn backup(&self, flags: &str) {
        self.with_server(&format!("backup {flags}"));
    }

    fn with_server(&self, command: &str) {
        let server = format!("-h 127.0.0.1 -p {} -U postgres -c fast", self.cluster.port());
        self.gauge.measure(command, &server);
    }

    fn run(&self, command: &str) {
        self.gauge.measure(command, "");
    }

    fn remove(&self, name: &str) {
        fs::remove_dir_all(self.path(name)).unwrap();
    }
}

/// The files are in a tablespace, where a cluster's paths are longest, and all in one directory.
fn many_files(count: usize) {
    let Some(fixture) = Fixture::new(&format!("{count} files")) else { return };
    fixture.cluster.sql("CREATE TABLESPACE space LOCATION ''");
    let only_entry = |path: PathBuf| path.join(&names_in(&path)[0]);
    let directory = only_entry(only_entry(fixture.path("source/pg_tblspc"))).join("99999");
    fs::create_dir(&directory).unwrap();
    let resize = |count, length| {
        for number in 1_000_000..1_000_000 + count {
            File::create(directory.join(number.to_string())).unwrap().set_len(length).unwrap();
        }
    };
    resize(count, 0);
    give_to_server(&directory);
    let assert_has_all = |backup: &str| {
        let copy =
            fixture.path(backup).join(directory.strip_prefix(fixture.path("source")).unwrap());
        assert_eq!(fs::read_dir(copy).unwrap().count(), count, "{backup}");
    };

    fixture.backup("--source-dir source -D local");
    assert_has_all("local");
    fixture.remove("local");
    fixture.backup("-j 4 -D sql");
    assert_has_all("sql");
    fixture.remove("sql");
    fixture.backup("-R -D full");
    fixture.run("verify full");
    fixture.backup("-Ft -Z zstd:1 -i full/backup_manifest -D tar1");
    fixture.run("verify tar1");

    // An empty file is sent whole. One with a block that never changed becomes an incremental file.
    // Unpacked, each of those takes three pages of the file system, so the plain backup has fewer.
    resize(count / 4, 8192);
    fixture.backup("-i full/backup_manifest -D plain1");
    resize(count, 8192);
    fixture.backup("--source-dir source -Ft -Z zstd:1 -i tar1/backup_manifest -D tar2");
    for (inputs, output) in [("full tar1 tar2", "from_tar"), ("full plain1", "from_plain")] {
        fixture.run(&format!("combine {inputs} -o {output}"));
        assert_has_all(output);
        fixture.remove(output);
    }
    fixture.run("combine full tar1 tar2 -Ft -Z zstd:1 -o merged");
    fixture.run("combine --in-place full plain1");
    assert_has_all("full");
    fixture.remove("full");
    fixture.remove("plain1");

    fixture.run("repo init --repo repo");
    resize(count, 0);
    fixture.with_server("repo backup --repo repo");
    resize(count / 4, 8192);
    fixture.with_server("repo backup --repo repo");
    fixture.with_server("repo backup --repo repo");
    fixture.run("repo verify --repo repo");
    fixture.run("repo restore --repo repo -D restored");
    assert_has_all("restored");
    fixture.gauge.assert_within_caps();
}

#[test]
fn a_thousand_files() {
    many_files(1000);
}

#[test]
#[ignore = "takes minutes, and 9 GiB of memory for a file system"]
fn a_million_files() {
    many_files(1_000_000);
}

#[test]
#[ignore = "takes minutes, and 9 GiB of memory for a file system"]
fn a_member_over_8_gib() {
    const SIZE: u64 = (8 << 30) + 12_345;
    let Some(fixture) = Fixture::new("a file over 8 GiB") else { return };
    let original = fixture.cluster.write_file("huge", "");
    let file = File::options().write(true).open(&original).unwrap();
    let mark = |text: &[u8; 4]| {
        for offset in [0, (4 << 30) - 2, (8 << 30) - 2, SIZE - 4] {
            file.write_all_at(text, offset).unwrap();
        }
    };
    let check = |directory: &str| {
        let copy = fixture.path(directory).join("huge");
        Command::new("cmp").arg(&original).arg(&copy).run();
        make_sparse(&copy);
    };

    mark(b"full");
    fixture.backup("-Ft -Z zstd:1 -D tar");
    fixture.run("verify tar");
    fixture.run("extract tar/base.tar.zst -C full");
    check("full");
    fixture.run("extract tar/pg_wal.tar -C full/pg_wal");
    fs::copy(fixture.path("tar/backup_manifest"), fixture.path("full/backup_manifest")).unwrap();
    fixture.run("verify full");

    mark(b"next");
    fixture.backup("--source-dir source -Ft -Z zstd:1 -i tar/backup_manifest -D tar1");
    fixture.run("combine tar tar1 -o from_tar");
    check("from_tar");
    fixture.backup("-i tar/backup_manifest -D plain1");
    check("plain1");
    fixture.run("combine full plain1 -o from_plain");
    check("from_plain");
    fixture.run("combine --in-place full plain1");
    check("full");
    fixture.cluster.postgres().verify_backup(fixture.path("full")).unwrap();
    fixture.gauge.assert_within_caps();
}

fn make_sparse(path: &Path) {
    Command::new("fallocate").arg("--dig-holes").arg(path).run();
}
