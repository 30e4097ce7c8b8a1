//! Slow disks and many files.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use pgbase_testkit::{FileSystem, Mount, Postgres, RunCommand, give_to_server, require_program};

use crate::fixtures::{Source, roomy};
use crate::output::Output;
use crate::program::{Launch, backup};

#[test]
fn the_wal_connection_outlasts_a_disk_that_stalls_past_wal_sender_timeout() {
    let Some(postgres) = Postgres::newest() else { return };
    let Some(fsfreeze) = require_program("fsfreeze", "util-linux") else { return };
    let Some(mount) = Mount::new(FileSystem::Ext4, 1024) else { return };
    let source = Source::new(postgres.cluster().setting("wal_sender_timeout", "4s"));
    let proxy = source.stalling_proxy();
    let mut output = Output::new(&source);
    output.directory = mount.path().join("backup");
    let mut running = output.backup_from(proxy.port(), "").launch();
    let streaming = "SELECT count(*) FROM pg_stat_replication WHERE state = 'streaming'";
    running.wait_until("WAL streams", || proxy.strikes() > 0 && source.sql(streaming) == "1");

    // In a process group of its own, so that it thaws the disk even if this test is killed.
    let mut freeze = Command::new("sh");
    freeze.args(["-c", r#""$0" -f "$1" && sleep 8 && "$0" -u "$1""#]).process_group(0);
    std::thread::scope(|scope| {
        scope.spawn(|| freeze.arg(fsfreeze).arg(mount.path()).run());
        // More WAL than a client may hold in memory, so that it has to stop reading.
        source.sql(
            "SELECT count(pg_logical_emit_message(true, 'test', repeat('x', 1 << 20)))
             FROM generate_series(1, 80)",
        );
        proxy.resume();
    });
    running.succeeds();
    assert!(!source.log().contains("replication timeout"));
    output.assert_restores();
}

/// The peak memory, in KiB, of a plain backup of a cluster before and after it gains files.
fn peak_memory_with(files: u64) -> Option<[u64; 2]> {
    let postgres = Postgres::newest()?;
    let mount = Mount::with_options(FileSystem::Tmpfs, 2048, &["nr_inodes=0"])?;
    let source = roomy(&postgres).data_dir(mount.path().join("source")).start();
    let peak = |name: &str| {
        let mut running = backup(source.port(), "-D").arg(mount.path().join(name)).launch();
        let status = format!("/proc/{}/status", running.child.id());
        let mut peak = 0;
        while !running.has_exited() {
            let status = fs::read_to_string(&status).unwrap_or_default();
            let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
            peak = line.map_or(peak, |line| line.trim_end_matches("kB").trim().parse().unwrap());
            std::thread::sleep(Duration::from_millis(2));
        }
        running.succeeds();
        postgres.verify_backup(mount.path().join(name)).unwrap();
        assert!(peak > 0);
        peak
    };

    let before = peak("few");
    let directory = source.data_dir().join("base/99999");
    fs::create_dir(&directory).unwrap();
    for number in 0..files {
        File::create(directory.join((1_000_000 + number).to_string())).unwrap();
    }
    give_to_server(directory);
    Some([before, peak("many")])
}

#[test]
fn memory_grows_slowly_enough_for_a_million_files_in_512_mib() {
    let Some([few, many]) = peak_memory_with(100_000) else { return };
    let projected = few + many.saturating_sub(few) * 10;
    assert!(projected < 512 << 10, "{few} KiB at first, {many} KiB with 100,000 more files");
}
