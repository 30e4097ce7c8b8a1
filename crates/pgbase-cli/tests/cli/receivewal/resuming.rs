use pgbase_testkit::{Scratch, noise};

use super::*;
use crate::program::Launch;

fn stock(cluster: &Cluster, directory: &Scratch, flags: &str) -> Command {
    let mut command = cluster.command("pg_receivewal");
    command.args(["-n", "--no-sync", "-D"]).arg(directory.path()).args(flags.split_whitespace());
    command
}

#[test]
fn the_two_tools_take_turns_in_one_directory_under_every_codec() {
    let Some(cluster) = cluster() else { return };
    let (mixed, reference) = (Scratch::new(), Scratch::new());
    hold_wal(&cluster, "mixed");
    hold_wal(&cluster, "reference");
    for codec in ["none", "gzip:1", "lz4"] {
        for ours in [true, true, false, true] {
            write_wal(&cluster, 300);
            let flags = format!("-Z {codec} -E {}", switch_wal(&cluster));
            let mut command = match ours {
                true => receivewal(cluster.port(), &mixed, &flags),
                false => stock(&cluster, &mixed, &flags),
            };
            let said = command.args(["-S", "mixed"]).succeeds();
            assert!(said.lines().all(|line| !ours && line.contains("not renaming")), "{said}");
            stock(&cluster, &reference, &flags).args(["-S", "reference"]).succeeds();
        }
        // The stock tool leaves a partial file behind when the codec changes.
        let mut expected = names(&reference);
        let last = expected.last().unwrap().clone();
        expected.retain(|name| !name.ends_with(".partial") || *name == last);
        assert_eq!(assert_mirrors(&mixed, &cluster), expected);
    }
}

#[test]
fn it_starts_at_the_directorys_end_or_else_the_slots_or_else_the_servers() {
    let Some(cluster) = cluster() else { return };
    let current = || cluster.sql("SELECT pg_walfile_name(pg_current_wal_lsn())");
    write_wal(&cluster, 1);
    cluster.sql("CHECKPOINT");
    hold_wal(&cluster, "held");
    let oldest = current();
    switch_wal(&cluster);
    let end = format!("-E {}", switch_wal(&cluster));

    let (by_server, by_slot) = (Scratch::new(), Scratch::new());
    receivewal(cluster.port(), &by_server, &end).succeeds();
    assert_eq!(assert_mirrors(&by_server, &cluster), [current() + ".partial"]);
    receivewal(cluster.port(), &by_server, &format!("{end} -S held")).succeeds();
    assert_eq!(names(&by_server).len(), 1);

    cluster.sql("SELECT pg_create_physical_replication_slot('late', true)");
    receivewal(cluster.port(), &by_slot, &format!("{end} -S late")).succeeds();
    assert_eq!(assert_mirrors(&by_slot, &cluster)[0], oldest);
}

#[test]
fn a_last_segment_that_is_not_whole_is_fetched_again() {
    let Some(cluster) = cluster() else { return };
    hold_wal(&cluster, "held");
    switch_wal(&cluster);
    let end = switch_wal(&cluster);
    for codec in ["none", "gzip:1", "lz4", "zstd"] {
        let scratch = Scratch::new();
        cluster
            .sql(&format!("SELECT pg_copy_physical_replication_slot('held', '{}')", &codec[..3]));
        let flags = format!("-Z {codec} -E {end} -S {}", &codec[..3]);
        receivewal(cluster.port(), &scratch, &flags).succeeds();
        let before = names(&scratch);
        let [.., cut, partial] = &before[..] else { panic!("{before:?}") };
        fs::remove_file(scratch.join(partial)).unwrap();
        let bytes = fs::read(scratch.join(cut)).unwrap();
        fs::write(scratch.join(cut), &bytes[..bytes.len() - 1]).unwrap();
        let said = receivewal(cluster.port(), &scratch, &flags).succeeds();
        assert!(said.contains(cut), "{said}");
        assert_eq!(assert_mirrors(&scratch, &cluster), before);
    }
}

#[test]
fn a_partial_file_that_is_rewritten_shorter_keeps_no_old_bytes() {
    let Some(cluster) = cluster() else { return };
    let end = switch_wal(&cluster);
    for codec in ["none", "gzip:1", "lz4"] {
        let scratch = Scratch::new();
        let flags = format!("-Z {codec} -E {end}");
        receivewal(cluster.port(), &scratch, &flags).succeeds();
        let path = scratch.join(&names(&scratch)[0]);
        let sound = fs::read(&path).unwrap();
        let junk = noise(7, SEGMENT);
        // All wrong, and right as far as it goes.
        for old in [junk.clone(), [&unpadded(sound)[..], &junk[..SEGMENT / 2]].concat()] {
            fs::write(&path, old).unwrap();
            // Past the right part, so that the rest is seen to be wrong.
            let flags = format!("-Z {codec} -E {}", write_wal(&cluster, 1));
            receivewal(cluster.port(), &scratch, &flags).succeeds();
            assert_eq!(assert_mirrors(&scratch, &cluster).len(), 1);
            assert!(unpadded(decoded(&path)).len() < SEGMENT / 4);
        }
    }
}

#[test]
fn a_partial_file_loses_nothing_to_a_server_that_has_less() {
    let Some(primary) = cluster() else { return };
    switch_wal(&primary);
    let mut lagging = primary.standby();
    let reached = write_wal(&primary, 10);
    lagging.catch_up_with(&primary);
    lagging.sql("ALTER SYSTEM RESET primary_conninfo");
    lagging.restart();
    let end = write_wal(&primary, 100);

    for codec in ["none", "lz4"] {
        let scratch = Scratch::new();
        receivewal(primary.port(), &scratch, &format!("-Z {codec} -E {end}")).succeeds();
        let path = scratch.join(&names(&scratch)[0]);
        let before = fs::read(&path).unwrap();
        receivewal(lagging.port(), &scratch, &format!("-Z {codec} -E {reached}")).succeeds();
        assert!(fs::read(&path).unwrap() == before, "{codec}");
    }
}

#[test]
fn wal_that_the_server_has_removed_ends_the_run() {
    let Some(cluster) = cluster() else { return };
    let scratch = Scratch::new();
    receivewal(cluster.port(), &scratch, &format!("-E {}", write_wal(&cluster, 1))).succeeds();
    let needed = names(&scratch).remove(0);
    switch_wal(&cluster);
    cluster.sql("CHECKPOINT");
    fs::remove_file(cluster.data_dir().join("pg_wal").join(&needed[..24])).unwrap();
    receivewal(cluster.port(), &scratch, "").fails_naming(&["already been removed"]);
    assert_eq!(names(&scratch), [needed]);
}
