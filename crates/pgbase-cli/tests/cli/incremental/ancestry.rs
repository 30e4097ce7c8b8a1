//! A parent that is not in the server's own history is refused, and one that is, is not.

use std::process::Command;
use std::time::Duration;

use pgbase_testkit::{Cluster, Postgres, RunCommand};

use crate::fixtures::shelf::{Shelf, summarizing};
use crate::program::{Launch, assert_names};

const FOREIGN: [&str; 2] = ["not in this server's history", "take a full backup"];
const SOURCES: [&str; 3] = ["", "--local", "-Ft -Z server-lz4"];
const SUM: &str = "SELECT sum(n) FROM t";

/// A server with its backup `sunday`.
fn on_sunday(postgres: &Postgres) -> (Shelf, Cluster) {
    let (shelf, server) = (Shelf::new(postgres), summarizing(postgres).start());
    server.sql(
        "CREATE TABLE t AS SELECT id, 0 n FROM generate_series(1, 5000) id;
         CREATE TABLE other AS TABLE t",
    );
    shelf.backup(&server, "-D sunday").succeeds();
    (shelf, server)
}

fn start_of(shelf: &Shelf, backup: &str) -> String {
    let label = std::fs::read_to_string(shelf.path(backup).join("backup_label")).unwrap();
    label.split(' ').nth(3).unwrap().to_owned()
}

/// Moves to a new WAL segment at least `times` times.
fn switch_wal(server: &Cluster, times: usize) {
    server.sql(&"SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal();".repeat(times));
}

/// Makes `server` start a backup, and so a WAL summary, exactly where `monday` starts.
fn coincide_with_monday(shelf: &Shelf, server: &Cluster) {
    let start = start_of(shelf, "monday");
    let segments_left = format!("SELECT floor(('{start}' - pg_current_wal_insert_lsn()) / 2^20)");
    while server.sql(&segments_left).parse::<i64>().unwrap() > 1 {
        switch_wal(server, 1);
    }
    server.sql("SELECT pg_logical_emit_message(false, '', '')");
    let flags = format!("-D twin-{}", server.port());
    shelf.backup(server, &flags).succeeds();
    assert_eq!(start_of(shelf, &flags[3..]), start, "the positions must coincide");
    switch_wal(server, 2);
}

/// Manifests give times in whole seconds.
fn next_second() {
    std::thread::sleep(Duration::from_millis(1100));
}

#[track_caller]
fn assert_refused(shelf: &Shelf, server: &Cluster, parent: &str, evidence: &str) {
    for flags in SOURCES {
        let mut command = shelf.backup(server, &format!("-i {parent} -D refused {flags}"));
        command.fails_naming(&[FOREIGN[0], FOREIGN[1], evidence]);
        assert!(!shelf.path("refused").exists());
    }
}

fn take_monday(shelf: &Shelf, server: &Cluster, flags: &str) {
    server.sql("DELETE FROM t WHERE id > 2500");
    switch_wal(server, 5);
    shelf.backup(server, &format!("-D monday {flags}")).succeeds();
}

#[test]
fn a_restored_server_does_not_build_on_the_future_that_it_left() {
    for postgres in [17, 18].into_iter().filter_map(Postgres::version) {
        let (shelf, original) = on_sunday(&postgres);
        take_monday(&shelf, &original, "-i sunday");
        let mut restored = shelf.boot_copy(shelf.path("sunday"), "restored");
        switch_wal(&restored, 12);
        // The server then no longer knows where its recovery ended.
        restored.restart();
        assert_refused(&shelf, &restored, "monday", "no checkpoint there");
        let mut unmended = shelf.backup(&restored, "-i monday -D refused --no-mend-incremental");
        unmended.fails_naming(&FOREIGN);

        for (name, format) in [("plain", "-Fp"), ("tar", "-Ft")] {
            shelf.stock_backup(&restored, &format!("-i monday/backup_manifest {format} -D {name}"));
            let mut combine = shelf.pgbase(&format!("combine sunday monday {name} -o out"));
            combine.fails_naming(&["monday", name, "history"]);
            assert!(!shelf.path("out").exists());
        }
        shelf.pgbase("combine --in-place sunday monday plain").fails_naming(&["history"]);

        let said = shelf.pgbase("combine -N --no-check sunday monday plain -o forced").succeeds();
        assert_names(&said, &["warning", "history"]);

        restored.sql("UPDATE t SET n = 1 WHERE id = 7");
        shelf.backup(&restored, "-i sunday -D tuesday").succeeds();
        assert_eq!(shelf.restore("sunday tuesday", "out").sql(SUM), "1");
    }
}

#[test]
fn a_checkpoint_at_the_same_position_fools_nobody() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (shelf, original) = on_sunday(&postgres);
    take_monday(&shelf, &original, "");
    let mut restored = shelf.boot_copy(shelf.path("sunday"), "restored");
    coincide_with_monday(&shelf, &restored);
    // The server then no longer knows where its recovery ended.
    restored.restart();
    assert_refused(&shelf, &restored, "monday", "backup_label.old");

    // Nor does the original build on the copy's backup.
    switch_wal(&original, 3);
    assert_refused(
        &shelf,
        &original,
        &format!("twin-{}", restored.port()),
        "backup_label.old|no checkpoint",
    );
}

#[test]
fn nor_does_a_standby_of_the_restored_server_promoted_or_not() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (shelf, original) = on_sunday(&postgres);
    take_monday(&shelf, &original, "");
    next_second();
    let restored = shelf.boot_copy(shelf.path("sunday"), "restored");
    let standby = restored.standby();
    coincide_with_monday(&shelf, &restored);
    restored.sql("CHECKPOINT");
    standby.catch_up_with(&restored);
    assert_refused(&shelf, &standby, "monday", "perhaps after that one was taken");
    standby.promote();
    assert_refused(&shelf, &standby, "monday", "perhaps after that one was taken");
}

#[test]
fn a_refused_try_makes_no_checkpoint_and_no_exclusion_hides_the_evidence() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (shelf, original) = on_sunday(&postgres);
    take_monday(&shelf, &original, "");
    let mut restored = shelf.boot_copy(shelf.path("sunday"), "restored");
    restored.restart();
    let checkpoint = "SELECT redo_lsn FROM pg_control_checkpoint()";
    let before = restored.sql(checkpoint);
    assert_refused(&shelf, &restored, "monday", "has reached only");
    assert_eq!(restored.sql(checkpoint), before);

    coincide_with_monday(&shelf, &restored);
    shelf.backup(&restored, "-i monday -D refused --exclude *.old").fails_naming(&FOREIGN);
}

#[test]
fn two_restores_of_one_backup_are_told_apart() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (shelf, _) = on_sunday(&postgres);
    take_monday(&shelf, &shelf.boot_copy(shelf.path("sunday"), "first"), "");
    next_second();

    // The same files with the same times, and the same table is changed.
    let mut copied = shelf.boot_copy(shelf.path("sunday"), "second");
    copied.sql("UPDATE t SET n = 1 WHERE id = 1");
    coincide_with_monday(&shelf, &copied);
    assert_refused(&shelf, &copied, "monday", "earlier state");
    copied.restart();
    assert_refused(&shelf, &copied, "monday", "perhaps after that one was taken");

    let mut combined = shelf.restore("sunday", "third");
    combined.sql("UPDATE t SET n = 1 WHERE id = 1");
    coincide_with_monday(&shelf, &combined);
    combined.restart();
    assert_refused(&shelf, &combined, "monday", "backup_label.old");
}

#[test]
fn nor_does_an_earlier_restore_build_on_a_later_one_and_a_crash_is_no_restore() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (shelf, _) = on_sunday(&postgres);
    let mut earlier = shelf.restore("sunday", "earlier");
    next_second();
    let later = shelf.restore("sunday", "later");
    next_second();
    take_monday(&shelf, &later, "");
    shelf.pgbase("combine -N monday -o combined").succeeds();
    coincide_with_monday(&shelf, &earlier);
    for parent in ["monday", "combined"] {
        assert_refused(&shelf, &earlier, parent, "backup_label.old");
    }

    next_second();
    earlier.crash();
    earlier.start();
    shelf.backup(&earlier, &format!("-i twin-{} -D tuesday", earlier.port())).succeeds();
}

#[test]
fn a_directory_that_was_set_back_to_a_snapshot_is_noticed() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (shelf, mut original) = on_sunday(&postgres);
    original.stop();
    Command::new("cp").arg("-a").arg(original.data_dir()).arg(shelf.path("snapshot")).run();
    next_second();
    original.start();
    take_monday(&shelf, &original, "");

    let set_back = postgres.boot(shelf.path("snapshot"));
    set_back.sql("UPDATE other SET n = 1 WHERE id = 1");
    coincide_with_monday(&shelf, &set_back);
    assert_refused(&shelf, &set_back, "monday", "older than in the parent");
}

#[cfg(feature = "age")]
#[test]
fn the_outline_of_an_encrypted_parent_is_evidence_enough() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (shelf, original) = on_sunday(&postgres);
    let encrypted = format!("-Ft --encrypt-to {}", pgbase::age::Identity::generate().recipient());
    shelf.backup(&original, &format!("-D monday {encrypted}")).succeeds();
    let restored = shelf.boot_copy(shelf.path("sunday"), "restored");
    switch_wal(&restored, 12);
    let mut unmended = shelf.backup(&restored, "-i monday -D refused --no-mend-incremental");
    unmended.fails_naming(&["backup_label.old"]);

    shelf.backup(&restored, &format!("-D tuesday {encrypted}")).succeeds();
    shelf.backup(&restored, "-i tuesday -D wednesday").succeeds();
}

#[test]
fn a_restored_server_and_its_standby_build_on_their_own_past() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let (shelf, original) = on_sunday(&postgres);
    take_monday(&shelf, &original, "-i sunday");
    let restored = shelf.restore("sunday monday", "restored");
    let standby = restored.standby();
    let mut chain = String::from("sunday monday");
    let mut parent = String::from("monday");
    let servers = [&restored, &restored, &standby, &restored];
    for (step, server) in servers.into_iter().enumerate() {
        restored.sql(&format!("UPDATE t SET n = n + 1 WHERE id = {}", step * 500 + 1));
        restored.sql("CHECKPOINT");
        standby.catch_up_with(&restored);
        let source = SOURCES[step % 2];
        shelf.backup(server, &format!("-i {parent} -D step-{step} {source}")).succeeds();
        parent = format!("step-{step}");
        chain = format!("{chain} {parent}");
    }
    shelf.pgbase(&format!("combine -N {chain} -o combined")).succeeds();
    shelf.backup(&restored, "-i combined -D last").succeeds();
    assert_eq!(shelf.restore("combined last", "out").sql(SUM), "4");
}
