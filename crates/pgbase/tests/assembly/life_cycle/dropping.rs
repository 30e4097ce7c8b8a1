//! Every kind of task, dropped at moments spread over its usual length.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use pgbase::*;
use pgbase_testkit::{RunCommand, effort};

use super::fixtures::*;
use super::rig::{Rig, compressed};

/// `judge` looks at what each dropped task left.
fn drop_often<T: Send>(rig: &Rig, name: &str, spawn: impl Fn() -> Task<T>, judge: impl Fn()) {
    let (task, began) = (spawn(), Instant::now());
    outcome(task).unwrap();
    let (usual, rounds) = (began.elapsed().max(Duration::from_millis(1)), 8 * effort());
    for round in 0..rounds {
        rig.clear();
        let task = spawn();
        sleep(usual.mul_f64((round as f64 + pick(round, 100) as f64 / 100.0) / rounds as f64));
        drop(task);
        rig.assert_at_rest();
        judge();
    }
    rig.clear();
    assert_no_sessions(&rig.cluster);
    println!("TALLY dropped {name}: {rounds} rounds over {usual:?}");
}

pub fn sweep(rig: &Rig) {
    let Rig { chain, tar, out, .. } = rig;
    let verify = || rig.cluster.postgres().verify_backup(out);
    let absent_or_whole = || {
        if out.exists() {
            verify().unwrap()
        }
    };
    let absent_or_whole_tar = || {
        if out.exists() {
            Verify::new(out).spawn().join().map(drop).unwrap()
        }
    };
    drop_often(
        rig,
        "plain",
        || Backup::new(rig.server(), rig.directory()).spawn(),
        absent_or_whole,
    );
    drop_often(rig, "local", || Backup::new(rig.local(), rig.directory()).spawn(), absent_or_whole);
    drop_often(
        rig,
        "tar",
        || Backup::new(rig.server(), compressed(rig.store())).spawn(),
        absent_or_whole_tar,
    );
    let piped = || Backup::new(rig.server(), StreamTarget::new(std::io::sink())).spawn();
    drop_often(rig, "stream", piped, || {});

    let disk = || DiskOptions::new().skip_sync(true);
    drop_often(rig, "combine", || Combine::new(chain, out).disk(disk()).spawn(), absent_or_whole);
    drop_often(rig, "restore", || Combine::new([tar], out).disk(disk()).spawn(), absent_or_whole);
    let in_place = || Combine::in_place([out, &chain[1]]).disk(disk()).spawn();
    let copy_and_roll = || {
        Command::new("cp").arg("-a").args([&chain[0], out]).run();
        in_place()
    };
    drop_often(rig, "in place", copy_and_roll, || {
        verify().or_else(|_| outcome(in_place()).map(|_| verify()).unwrap()).unwrap();
    });
    drop_often(rig, "verify", || Verify::new(&chain[0]).spawn(), || {});
    drop_often(rig, "verify tar", || Verify::new(tar).spawn(), || {});

    let receive = || {
        let end = rig.cluster.sql("SELECT pg_logical_emit_message(true, '', repeat('x', 300000))");
        rig.receiver()
            .compression(Compression::new(Codec::Lz4))
            .stop_after(end.parse().unwrap())
            .spawn()
    };
    drop_often(rig, "receivewal", receive, || assert!(!out.join("pgbase_receivewal.tmp").exists()));
}
