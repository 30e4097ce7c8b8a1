//! Faults on the connection of `ReceiveWal`: the directory ends up with the server's records.

use std::fs;
use std::path::Path;

use pgbase::*;
use pgbase_testkit::{Cluster, Fault, Postgres, Proxy, RunCommand, Scratch, effort};

use crate::fixtures::*;
use crate::sweeps::Kind;

const MARKER: &str = "a record that crosses into the next segment.";

/// Two finished segments of a server: small records, and a long one across their border.
struct Stretch {
    cluster: Cluster,
    segments: Vec<String>,
    end: Lsn,
}

impl Stretch {
    fn new(postgres: &Postgres) -> Self {
        let cluster = small(postgres).start();
        cluster.sql("SELECT pg_switch_wal()");
        let emit = |text: &str| {
            cluster
                .sql(&format!("SELECT pg_walfile_name(pg_logical_emit_message(true, '', {text}))"))
        };
        let first = emit("'first'");
        cluster.sql("CREATE TABLE rows AS SELECT generate_series(1, 5000)");
        let second = emit(&format!("repeat('{MARKER}', 25000)"));
        assert_ne!(first, second);
        let end = cluster.sql("SELECT pg_switch_wal()").parse::<Lsn>().unwrap();
        Self { cluster, segments: vec![first, second], end: Lsn(end.0 | 0xF_FFFF) }
    }

    /// A directory whose WAL goes on at the first segment.
    fn directory(&self) -> Scratch {
        let scratch = Scratch::new();
        fs::write(scratch.join(format!("{}.partial", self.segments[0])), "").unwrap();
        scratch
    }

    fn receiver(&self, config: Config, directory: &Scratch) -> ReceiveWal {
        ReceiveWal::new(config, directory.path()).sync(WalSync::Never).stop_after(self.end)
    }

    /// The files equal the server's, or differ only in what `pg_waldump` passes over.
    #[track_caller]
    fn assert_stored_in(&self, directory: &Scratch) {
        let original = self.cluster.data_dir().join("pg_wal");
        let files = |at: &Path| {
            self.segments.iter().map(|name| fs::read(at.join(name)).unwrap()).collect::<Vec<_>>()
        };
        let dump = |at: &Path| {
            self.cluster.command("pg_waldump").arg("-p").arg(at).args(&self.segments).run()
        };
        assert!(
            files(directory.path()) == files(&original)
                || dump(directory.path()) == dump(&original)
        );
    }
}

#[test]
fn after_any_fault_this_run_or_the_next_stores_sound_wal() {
    let Some(postgres) = Postgres::newest() else { return };
    let stretch = Stretch::new(&postgres);
    let stream = "W\0\0\0\x07\0\0\0";
    // The commands, the first records, the second message's framing, and anywhere.
    let regions = [("", 0, 700), (stream, 0, 400), (stream, 131_090, 70), (stream, 0, 1_500_000)];
    for (kind, rounds) in [(Kind::Cut, 40), (Kind::Stall, 4), (Kind::Flip, 80)] {
        let (rounds, mut failed) = (rounds * effort(), 0);
        for (round, (marker, from, length)) in regions.into_iter().cycle().take(rounds).enumerate()
        {
            let fault =
                kind.fault(round).on_connection(0).after(marker).at(from + pick(round, length));
            println!("{fault:?}");
            let (proxy, directory) =
                (Proxy::start(stretch.cluster.port(), fault), stretch.directory());
            if let Err(error) = outcome(stretch.receiver(kind.config(&proxy), &directory).spawn()) {
                println!("  {error}");
                assert!(kind != Kind::Cut || marker.is_empty(), "a cut stream must go on");
                failed += 1;
                outcome(stretch.receiver(config(stretch.cluster.port()), &directory).spawn())
                    .unwrap();
            }
            assert!(kind != Kind::Cut || proxy.strikes() == 1);
            stretch.assert_stored_in(&directory);
        }
        println!("TALLY receivewal, {kind:?}: {rounds} rounds, {failed} needed a second run");
        assert!(failed > 0);
    }
}

#[test]
fn a_segment_is_not_finished_before_the_record_that_leaves_it_is_checked() {
    let Some(postgres) = Postgres::newest() else { return };
    let stretch = Stretch::new(&postgres);
    let proxy = Proxy::start(stretch.cluster.port(), Fault::flip_bit().after(MARKER));
    let directory = stretch.directory();
    let receiver = || stretch.receiver(config(proxy.port()), &directory);
    let message = receiver().run().unwrap_err().to_string();
    assert!(message.contains("checksum") && message.contains(&stretch.segments[0]), "{message}");
    assert!(!directory.join(&stretch.segments[0]).exists());

    assert_eq!(receiver().skip_checks(true).run().unwrap().segments(), 2);
}
