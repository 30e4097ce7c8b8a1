//! No WAL is skipped, and none that was acknowledged is replaced.

use std::collections::BTreeMap;

use pgbase_testkit::{RunCommand, Scratch};

use super::failover::either;
use super::*;
use crate::program::{Launch, assert_names, backup};

const CODECS: [&str; 3] = ["none", "gzip:1", "lz4"];

fn contents(directory: &Scratch) -> BTreeMap<String, Vec<u8>> {
    let read = |name: String| (name.clone(), fs::read(directory.join(name)).unwrap());
    names(directory).into_iter().map(read).collect()
}

fn receive_until(cluster: &Cluster, directory: &Scratch, end: &str, flags: &str) -> String {
    receivewal(cluster.port(), directory, &format!("-n -E {end} {flags}")).succeeds()
}

fn base_backup(cluster: &Cluster) -> Scratch {
    let scratch = Scratch::new();
    backup(cluster.port(), "-N -D").arg(scratch.join("data")).succeeds();
    scratch
}

/// The rows of `steps` after a recovery of `base` through all whole segments of `archive`.
fn recovered_steps(cluster: &Cluster, base: &Scratch, archive: &Scratch) -> String {
    pgbase_testkit::give_to_server(archive.path());
    let setting = format!("restore_command = 'cp {}/%f %p'\n", archive.path().display());
    fs::write(base.join("data/postgresql.auto.conf"), setting).unwrap();
    fs::write(base.join("data/recovery.signal"), "").unwrap();
    let copy = cluster.postgres().boot(base.join("data"));
    copy.wait_for("SELECT NOT pg_is_in_recovery()");
    copy.sql("TABLE steps")
}

/// Takes the segments up to that of the file `last` from the server, as a checkpoint would.
fn forget_through(cluster: &Cluster, last: &str) {
    cluster.sql("CHECKPOINT");
    let wal = cluster.data_dir().join("pg_wal");
    for name in names(&wal).iter().filter(|name| name.len() == 24 && name[..] <= last[..24]) {
        fs::remove_file(wal.join(name)).unwrap();
    }
}

/// Leaves a directory that ends with a whole segment, and returns that file's name.
fn remove_partial(directory: &Scratch) -> String {
    let mut names = names(directory);
    fs::remove_file(directory.join(names.pop().unwrap())).unwrap();
    names.pop().unwrap()
}

#[track_caller]
fn assert_refused(cluster: &Cluster, directory: &Scratch, flags: &str) {
    let before = contents(directory);
    receivewal(cluster.port(), directory, flags).fails_naming(&["does not continue"]);
    assert!(contents(directory) == before, "{flags}: {:?}", names(directory));
}

#[test]
fn a_partial_file_under_its_final_name_is_completed() {
    let Some(cluster) = cluster() else { return };
    cluster.sql("CREATE TABLE steps (step text)");
    let base = base_backup(&cluster);
    let cases = [("none", true), ("none", false), ("gzip:1", true), ("lz4", true)];
    let archives = cases.map(|_| Scratch::new());
    cluster.sql("INSERT INTO steps VALUES ('first')");
    let end = write_wal(&cluster, 1);
    for ((codec, keeps_partial), archive) in cases.iter().zip(&archives) {
        receive_until(&cluster, archive, &end, &format!("-Z {codec}"));
        let partial = names(archive).pop().unwrap();
        let mut bytes = decoded(&archive.join(&partial));
        bytes.resize(SEGMENT, 0);
        fs::write(archive.join(&partial[..24]), bytes).unwrap();
        if !keeps_partial {
            fs::remove_file(archive.join(partial)).unwrap();
        }
    }
    cluster.sql("INSERT INTO steps VALUES ('second')");
    let end = switch_wal(&cluster);
    for ((codec, _), archive) in cases.iter().zip(&archives) {
        receive_until(&cluster, archive, &end, &format!("-Z {codec}"));
        assert_eq!(assert_mirrors(archive, &cluster).len(), 2);
    }
    assert_eq!(recovered_steps(&cluster, &base, &archives[0]), "first\nsecond");
}

#[test]
fn an_only_segment_that_is_cut_short_is_fetched_again_or_the_run_fails() {
    let Some(cluster) = cluster() else { return };
    let mut cut = Vec::new();
    let first = switch_wal(&cluster);
    for codec in CODECS {
        for kept_percent in [0, 50] {
            let archive = Scratch::new();
            receive_until(&cluster, &archive, &first, &format!("-Z {codec}"));
            let partial = names(&archive).remove(0);
            let bytes = fs::read(archive.join(&partial)).unwrap();
            let whole = partial.strip_suffix(".partial").unwrap();
            fs::write(archive.join(whole), &bytes[..bytes.len() * kept_percent / 100]).unwrap();
            fs::remove_file(archive.join(&partial)).unwrap();
            cut.push((archive, partial));
        }
    }
    switch_wal(&cluster);
    let end = switch_wal(&cluster);
    let (too_late, name) = cut.pop().unwrap();
    for (archive, name) in &cut {
        receive_until(&cluster, archive, &end, "");
        assert_eq!(assert_mirrors(archive, &cluster)[0], name[..24]);
    }
    forget_through(&cluster, &name);
    let before = contents(&too_late);
    receivewal(cluster.port(), &too_late, "").fails_naming(&["already been removed"]);
    assert!(contents(&too_late) == before);
}

#[test]
fn an_old_server_is_followed_from_its_slot_with_or_without_a_database() {
    for postgres in [13, 14].into_iter().filter_map(Postgres::version) {
        let cluster = roomy(&postgres).hba("host all streamer all reject").start();
        cluster.sql("CREATE ROLE streamer LOGIN REPLICATION");
        let current = || cluster.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
        switch_wal(&cluster);
        let removed = current();
        switch_wal(&cluster);
        let oldest = current();
        switch_wal(&cluster);
        forget_through(&cluster, &removed);
        let held = current();
        ["by_sql", "by_search"].iter().for_each(|slot| hold_wal(&cluster, slot));
        switch_wal(&cluster);
        let end = switch_wal(&cluster);
        for (flags, first) in [("-S by_sql", held), ("-S by_search -U streamer", oldest)] {
            let archive = Scratch::new();
            assert_eq!(receive_until(&cluster, &archive, &end, flags), "");
            assert_eq!(assert_mirrors(&archive, &cluster)[0], first, "{flags}");
        }
    }
}

#[test]
fn an_older_backup_on_the_same_timeline_is_refused() {
    let Some(cluster) = cluster() else { return };
    cluster.sql("CREATE TABLE steps (step text)");
    let (base, sunday) = (base_backup(&cluster), Scratch::new());
    Command::new("cp").arg("-a").args([base.join("data"), sunday.join("data")]).run();
    cluster.sql("INSERT INTO steps VALUES ('archived')");
    let end = write_wal(&cluster, 1);
    let archives = CODECS.map(|codec| {
        let archive = Scratch::new();
        receive_until(&cluster, &archive, &end, &format!("-Z {codec}"));
        archive
    });
    let restored = cluster.postgres().boot(sunday.join("data"));
    write_wal(&restored, 50);
    for (codec, archive) in CODECS.iter().zip(&archives) {
        assert_refused(&restored, archive, &format!("-Z {codec}"));
    }
    assert_refused(&restored, &archives[0], "--no-check --synchronous");

    // The directory now ends at a boundary, where nothing would be overwritten.
    let (archive, end) = (&archives[0], switch_wal(&cluster));
    receive_until(&cluster, archive, &end, "");
    let last = remove_partial(archive);
    (0..2).for_each(|_| drop(switch_wal(&restored)));
    assert_refused(&restored, archive, "");
    forget_through(&restored, &last);
    assert_refused(&restored, archive, "");
    assert_refused(&restored, archive, "--no-check");

    forget_through(&cluster, &last);
    assert_eq!(receive_until(&cluster, archive, &end, ""), "");
    assert_eq!(names(archive).len(), 2);
    assert_eq!(recovered_steps(&cluster, &base, archive), "archived");
}

#[test]
fn a_reconnection_to_an_older_backup_ends_the_run() {
    for flags in ["", "--no-check -Z lz4"] {
        let Some(mut cluster) = cluster() else { return };
        let sunday = base_backup(&cluster);
        let restored = cluster.postgres().boot(sunday.join("data"));
        write_wal(&restored, 3000);
        let archive = Scratch::new();
        write_wal(&cluster, 1);
        let mut running = either(&cluster, &restored, &archive, &format!("-s 1 {flags}")).launch();
        await_streaming(&mut running, &cluster);
        await_written(&mut running, &cluster, &write_wal(&cluster, 1500));
        cluster.crash();
        running.fails_naming(&["does not continue"]);
        assert_eq!(assert_mirrors(&archive, &cluster).len(), 2);
    }
}

#[test]
fn so_it_does_if_only_files_from_before_that_backup_are_left() {
    let Some(mut cluster) = cluster() else { return };
    let (sunday, archive) = (base_backup(&cluster), Scratch::new());
    let restored = cluster.postgres().boot(sunday.join("data"));
    write_wal(&restored, 3000);
    let common = names(restored.data_dir().join("pg_wal"));
    let common = common.iter().find(|name| name.len() == 24).unwrap();
    fs::write(archive.join(format!("{common}.partial")), "").unwrap();
    let flags = format!("-s 1 -E {}", write_wal(&restored, 1));
    let mut running = either(&cluster, &restored, &archive, &flags).launch();
    write_wal(&cluster, 1);
    await_written(&mut running, &cluster, &switch_wal(&cluster));
    for name in names(&archive).iter().filter(|name| *name != common) {
        fs::remove_file(archive.join(name)).unwrap();
    }
    cluster.crash();
    running.fails_naming(&["does not continue"]);
    assert_eq!(names(&archive), std::slice::from_ref(common));
}

#[test]
fn a_reconnection_goes_on_without_the_previous_segment() {
    let Some(cluster) = cluster() else { return };
    let archive = Scratch::new();
    write_wal(&cluster, 1);
    let mut running = receivewal(cluster.port(), &archive, "").launch();
    await_streaming(&mut running, &cluster);
    await_written(&mut running, &cluster, &switch_wal(&cluster));
    let first = names(&archive).remove(0);
    forget_through(&cluster, &first);
    let pid = cluster.sql("SELECT pid FROM pg_stat_replication");
    cluster.sql(&format!("SELECT pg_terminate_backend({pid}, 60000)"));
    await_written(&mut running, &cluster, &switch_wal(&cluster));
    interrupt(running);
    fs::remove_file(archive.join(first)).unwrap();
    assert_eq!(assert_mirrors(&archive, &cluster).len(), 2);
}

#[test]
fn a_new_timeline_is_refused_if_it_forks_from_other_wal() {
    let Some(cluster) = cluster() else { return };
    let sunday = base_backup(&cluster);
    let (short, long) = (Scratch::new(), Scratch::new());
    let end = write_wal(&cluster, 5);
    receive_until(&cluster, &short, &end, "");
    receive_until(&cluster, &long, &end, "");
    receive_until(&cluster, &long, &write_wal(&cluster, 3500), "");

    let mut restored = cluster.postgres().boot(sunday.join("data"));
    write_wal(&restored, 50);
    restored.stop();
    restored.write_file("standby.signal", "");
    restored.start();
    restored.promote();
    switch_wal(&restored);
    // The fork lies after the end of one directory, and well before that of the other.
    assert_refused(&restored, &short, "");
    assert_refused(&restored, &long, "");
}

#[test]
fn a_tail_that_a_crash_tore_is_mended() {
    let Some(cluster) = cluster() else { return };
    switch_wal(&cluster);
    for _ in 0..7 {
        write_wal(&cluster, 10);
    }
    let end = write_wal(&cluster, 10);
    // A page that never reached the disk, with sound records after it; and a record's end.
    for lost in [20_480..24_576, 70_000..SEGMENT] {
        let archive = Scratch::new();
        receive_until(&cluster, &archive, &end, "");
        let path = archive.join(&names(&archive)[0]);
        let sound = fs::read(&path).unwrap();
        let mut torn = sound.clone();
        torn[lost].fill(0);
        fs::write(&path, torn).unwrap();
        receive_until(&cluster, &archive, &end, "");
        assert!(fs::read(&path).unwrap().starts_with(&unpadded(sound)));
        assert_mirrors(&archive, &cluster);
    }
}

#[test]
fn a_gap_that_an_earlier_version_left_is_filled_or_named() {
    let Some(cluster) = cluster() else { return };
    let archives = [Scratch::new(), Scratch::new()];
    let end = write_wal(&cluster, 1);
    let copies = archives.each_ref().map(|archive| {
        receive_until(&cluster, archive, &end, "");
        contents(archive).pop_first().unwrap()
    });
    write_wal(&cluster, 1);
    let end = switch_wal(&cluster);
    for (archive, (name, bytes)) in archives.iter().zip(&copies) {
        receive_until(&cluster, archive, &end, "");
        fs::write(archive.join(&name[..24]), bytes).unwrap();
    }
    receive_until(&cluster, &archives[0], &end, "");
    assert_eq!(assert_mirrors(&archives[0], &cluster).len(), 2);
    forget_through(&cluster, &copies[1].0);
    assert_names(&receive_until(&cluster, &archives[1], &end, ""), &["take a new backup"]);
}
