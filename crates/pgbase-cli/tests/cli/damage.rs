//! One bit flipped on the way from the server fails the backup.

use std::fs::File;
use std::process::Command;

use pgbase_testkit::{Fault, Postgres, Proxy, RunCommand, Scratch};

use crate::fixtures::{self, NOISE_FILE, Source, noise_file, roomy};
use crate::output::{Output, assert_lacks_trailer};
use crate::program::{Launch, assert_names, backup};

const NAMED: [&str; 2] = [NOISE_FILE, "checksum|digest|manifest"];

fn flipping_in_a_file(source: &Source) -> Proxy {
    Proxy::start(source.port(), Fault::flip_bit().after(&noise_file()[..16]).at(100))
}

#[test]
fn in_a_data_file() {
    let Some(source) = fixtures::with_tablespace() else { return };
    for flags in ["-Fp", "-Ft", "-Ft -Z client-lz4"] {
        let (proxy, output) = (flipping_in_a_file(source), Output::new(source));
        output.backup_from(proxy.port(), flags).fails_naming(&NAMED);
        output.assert_absent();
    }
    let proxy = flipping_in_a_file(source);
    backup(proxy.port(), "-t client-blackhole -X none").fails_naming(&NAMED);
}

#[test]
fn in_a_data_file_on_its_way_to_standard_output() {
    let Some(source) = fixtures::simple() else { return };
    let (proxy, scratch) = (flipping_in_a_file(source), Scratch::new());
    for (flags, name) in [("", "base.tar"), ("-Z zstd:1", "base.tar.zst")] {
        let archive = File::create(scratch.join(name)).unwrap();
        let mut command = backup(proxy.port(), &format!("-Ft -D - -X fetch {flags}"));
        command.launch_into(archive).fails_naming(&NAMED);
    }
    assert_lacks_trailer(&scratch.join("base.tar"));
    let mut test = Command::new("zstd");
    let complaint = test.arg("-t").arg(scratch.join("base.tar.zst")).try_run().unwrap_err();
    assert_names(&complaint, &["premature end|unexpected end"]);
}

/// The server's zstd frames have no checksum, and hold noise as it is, so the damaged archive
/// still decodes.
#[test]
fn in_an_archive_that_the_server_compressed() {
    let Some(source) = fixtures::simple() else { return };
    let noise = noise_file();
    for flags in ["-Fp -Z server-zstd:1", "-Ft -Z server-zstd:1"] {
        // A marker is missed if the end of a message happens to split it.
        let struck = [1 << 20, 2_000_000].into_iter().any(|offset| {
            let proxy = Proxy::start(source.port(), Fault::flip_bit().after(&noise[offset..][..8]));
            let output = Output::new(source);
            let mut running = output.backup_from(proxy.port(), flags).launch();
            running.finish();
            if proxy.strikes() > 0 {
                running.fails_naming(&NAMED);
                output.assert_absent();
            }
            proxy.strikes() > 0
        });
        assert!(struck, "the proxy found nothing to damage");
    }
}

#[test]
fn in_the_manifest() {
    let Some(source) = fixtures::simple() else { return };
    // A year, which only the manifest's own checksum covers.
    let proxy = Proxy::start(source.port(), Fault::flip_bit().after("\"Last-Modified\": \"").at(3));
    let output = Output::new(source);
    output.backup_from(proxy.port(), "").fails_naming(&["manifest", "checksum"]);
    output.assert_absent();
}

#[test]
fn in_the_wal_that_the_backup_needs() {
    let Some(postgres) = Postgres::newest() else { return };
    let source = Source::new(roomy(&postgres));
    for flags in ["-Fp", "-Ft", "-Fp -X fetch", "-Ft -X fetch"] {
        let marker = format!("written during {flags}.");
        let stall = source.stalling_proxy();
        let flip = Proxy::start(stall.port(), Fault::flip_bit().after(&marker));
        let output = Output::new(&source);
        let mut running = output.backup_from(flip.port(), flags).launch();
        running.wait_until("the stall", || stall.strikes() > 0);
        // A new segment, so that no page or message boundary is near the record.
        source.sql("SELECT pg_switch_wal()");
        let segment = source.sql(&format!(
            "SELECT pg_walfile_name(pg_logical_emit_message(true, 'test', repeat('{marker}', 2)))"
        ));
        stall.resume();

        running.fails_naming(&["WAL", "CRC|checksum", &segment]);
        assert_eq!(flip.strikes(), 1);
        output.assert_absent();
    }
}
