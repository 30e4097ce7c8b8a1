use pgbase_testkit::{FileSystem, Mount, Scratch};

use super::*;
use crate::program::Launch;

/// The bytes of WAL that a copy of the disk has of the segment being written, and the bytes of it
/// that the server was told are flushed.
fn on_disk_and_reported(mount: &Mount, cluster: &Cluster) -> (Vec<u8>, Vec<u8>) {
    let flushed =
        cluster.sql("SELECT (pg_walfile_name_offset(flush_lsn)).* FROM pg_stat_replication");
    let (name, length) = flushed.split_once('|').unwrap();
    let mut reported = fs::read(cluster.data_dir().join("pg_wal").join(name)).unwrap();
    reported.truncate(length.parse().unwrap());
    let after_power_cut = mount.snapshot(&[]);
    let on_disk = fs::read(after_power_cut.path().join(format!("{name}.partial")));
    (on_disk.unwrap_or_default(), reported)
}

#[test]
fn what_is_reported_as_flushed_survives_a_power_cut() {
    let Some(cluster) = cluster() else { return };
    // The last run shows that the others can fail.
    for (slot, flags, survives) in
        [("a", "--synchronous", true), ("b", "-s 1", true), ("c", "-s 1 --no-sync", false)]
    {
        let Some(mount) = Mount::with_options(FileSystem::Ext4, 32, &["commit=600"]) else {
            return;
        };
        switch_wal(&cluster);
        receivewal(cluster.port(), mount.path(), &format!("--create-slot -S {slot}")).succeeds();
        let mut running =
            receivewal(cluster.port(), mount.path(), &format!("-S {slot} {flags}")).launch();
        await_streaming(&mut running, &cluster);
        // Anyone's `sync` saves the unsynced run by chance, so that one gets several tries.
        let lost = (0..if survives { 2 } else { 10 }).any(|_| {
            let lsn = write_wal(&cluster, 50);
            cluster.wait_for(&format!("SELECT flush_lsn > '{lsn}' FROM pg_stat_replication"));
            let (on_disk, reported) = on_disk_and_reported(&mount, &cluster);
            !on_disk.starts_with(&reported)
        });
        assert_eq!(lost, !survives, "{flags}");
        interrupt(running);
        cluster.wait_for("SELECT count(*) = 0 FROM pg_stat_replication");
    }
}

#[test]
fn a_synchronous_standby_holds_every_acknowledged_commit() {
    let Some(cluster) = cluster() else { return };
    cluster.sql("CREATE TABLE commits (mark text)");
    cluster.sql("ALTER SYSTEM SET synchronous_standby_names = '*'");
    cluster.sql("SELECT pg_reload_conf()");

    // Without a slot or the flag, it must not be chosen.
    let unfit = Scratch::new();
    let mut running = receivewal(cluster.port(), &unfit, "").launch();
    await_streaming(&mut running, &cluster);
    assert_eq!(cluster.sql("SELECT flush_lsn, sync_state FROM pg_stat_replication"), "|async");
    interrupt(running);

    for codec in ["none", "lz4"] {
        let scratch = Scratch::new();
        // With no interval, only the answer to each commit can release it.
        let flags = format!("--synchronous -s 0 -Z {codec}");
        let running = receivewal(cluster.port(), &scratch, &flags).launch();
        cluster.wait_for("SELECT bool_or(sync_state = 'sync') FROM pg_stat_replication");
        cluster.sql("DO $$ BEGIN FOR n IN 1..200 LOOP INSERT INTO commits VALUES (n); COMMIT; END LOOP; END $$");
        let mark = format!("the last commit under {codec}");
        cluster.sql(&format!("INSERT INTO commits VALUES ('{mark}')"));
        drop(running);

        let path = scratch.join(names(&scratch).pop().unwrap());
        // The killed run left no end to its frame, so `lz4` complains, after giving the contents.
        let mut reader = Command::new(if codec == "none" { "cat" } else { "lz4cat" });
        let bytes = reader.stdin(fs::File::open(path).unwrap()).output().unwrap().stdout;
        assert!(bytes.windows(mark.len()).any(|window| window == mark.as_bytes()), "{codec}");
    }
}

#[test]
fn a_full_disk_ends_the_run_and_the_next_one_goes_on() {
    let Some(cluster) = cluster() else { return };
    let Some(mount) = Mount::new(FileSystem::Tmpfs, 6) else { return };
    hold_wal(&cluster, "held");
    let directory = mount.path().join("wal");
    fs::create_dir(&directory).unwrap();
    fs::write(mount.path().join("ballast"), vec![1; (4 << 20) + 300_000]).unwrap();
    let flags = format!("-S held -E {}", write_wal(&cluster, 3000));
    for mode in ["--synchronous", "--status-interval=1"] {
        receivewal(cluster.port(), &directory, &flags).arg(mode).fails_naming(&["no space left"]);
        assert_mirrors(&directory, &cluster);
    }
    fs::remove_file(mount.path().join("ballast")).unwrap();
    receivewal(cluster.port(), &directory, &flags).succeeds();
    assert!(assert_mirrors(&directory, &cluster).len() >= 3);
}
