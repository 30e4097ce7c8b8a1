//! Damage to what no checksum covers: positions, locations, the label and a timeline's history.

use std::time::Duration;

use pgbase::*;
use pgbase_testkit::{Fault, Postgres, Proxy};

use crate::fixtures::*;
use crate::judge::Output;

/// From the end of a column's name to the next column, and from a row's tag to its first value.
const COLUMN: u64 = 18;
const ROW: u64 = 11;
/// From the name `recptr` to the first digit of its value.
const POSITION: u64 = COLUMN + 4 + COLUMN + ROW;

#[test]
fn a_damaged_start_or_end_is_neither_reported_nor_waited_for() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = shrunken(small(&postgres));
    let start = Fault::flip_bit().after("recptr\0").at(POSITION);
    // Past the checksum's digits, CopyDone, and the start of the row's description.
    let end = Fault::flip_bit().after("Manifest-Checksum\": \"").at(67 + 5 + 14 + POSITION);
    for (fault, wal, words) in [
        (start, WalMethod::Fetch, "position 1/"),
        (end.clone(), WalMethod::Fetch, "position 1/"),
        (end, WalMethod::default(), "said to end at 1/"),
    ] {
        let (proxy, output) =
            (Proxy::start(cluster.port(), fault), Output::new(BackupFormat::Plain));
        let source =
            server(config(proxy.port()).stall_timeout(Some(Duration::from_secs(2)))).wal(wal);
        output.assert_fails(output.backup(source, None).spawn(), words);
    }
}

#[test]
fn a_damaged_label_fails_a_local_backup() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = shrunken(small(&postgres));
    // `CHECKPOINT LOCATION: 0`, whose last digit becomes a 1.
    let marker = "434845434b504f494e54204c4f434154494f4e3a203";
    let proxy = Proxy::start(cluster.port(), Fault::flip_bit().after(marker));
    let output = Output::new(BackupFormat::Plain);
    output.assert_fails(
        output.backup(local(config(proxy.port()), &cluster), None).spawn(),
        "arrived damaged",
    );
}

#[test]
fn a_damaged_tablespace_location_is_not_kept() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = shrunken(small(&postgres));
    let location = cluster.create_tablespace("extra");
    // The last letter, so that the damaged path is beside the true one.
    let fault = Fault::flip(2).after("tablespace-extr");
    let (proxy, output) = (Proxy::start(cluster.port(), fault), Output::new(BackupFormat::Plain));
    let backup = output.backup(server(config(proxy.port())), Some(&location));
    output.assert_fails(backup.spawn(), "was announced at");
    assert!(!location.with_file_name("tablespace-extrc").exists());
}

#[test]
fn a_damaged_timeline_history_is_not_stored() {
    let Some(postgres) = Postgres::newest() else { return };
    let cluster = shrunken(small(&postgres)).standby();
    cluster.promote();
    let proxy = Proxy::start(cluster.port(), Fault::flip_bit().after("1\t").on_connection(1));
    let output = Output::new(BackupFormat::Plain);
    output.assert_fails(
        output.backup(server(config(proxy.port())), None).spawn(),
        "history of timeline 2",
    );
}
