//! The page cache is left as it was.

#![cfg(all(target_os = "linux", not(pgbase_portable)))]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use pgbase_core::Backup;
use pgbase_testkit::{FileSystem, History, Mount, Postgres, RunCommand, Scratch, require_program};
use rustix::fs::{Advice, fadvise};

use crate::{directory, discard, file_of, source};

#[test]
fn what_was_cached_stays_and_little_is_added() {
    let (Some(postgres), Some(xfs)) = (Postgres::at_least(17), Mount::new(FileSystem::Xfs, 512))
    else {
        return;
    };
    let Some(fincore) = require_program("fincore", "util-linux-extra") else { return };
    let (home, scratch) = (Scratch::inside(xfs.path()), Scratch::new());
    let server = History::cluster(&postgres).data_dir(home.join("source")).start();
    server.pgbench_init(2);
    Backup::new(source(&server), directory(scratch.path(), &[])).run().unwrap();
    server.sql("UPDATE pgbench_accounts SET abalance = 1 WHERE aid % 500 = 0");
    server.sql("CHECKPOINT");
    let path = file_of(&server, "pgbench_accounts");
    let cached = || Command::new(&fincore).args(["-nbo", "RES"]).arg(&path).run();
    let cached = || cached().trim().parse::<u64>().unwrap();
    let table = File::open(&path).unwrap();
    let size = table.metadata().unwrap().len();
    table.sync_all().unwrap();
    fadvise(&table, 0, None, Advice::DontNeed).unwrap();
    fadvise(&table, 0, None, Advice::Random).unwrap();
    let touch = || {
        for offset in (0..size - (64 << 10)).step_by(700 << 10) {
            table.read_exact_at(&mut [0; 64 << 10], offset).unwrap();
        }
    };
    touch();
    let before = cached();
    assert!((size / 20..size / 5).contains(&before), "{before} of {size}");

    for source in [source(&server), source(&server).incremental(scratch.join("backup_manifest"))] {
        discard(source).run().unwrap();
        let after = cached();
        assert!((before..before + size / 1000).contains(&after), "{before} became {after}");
        touch();
        assert_eq!(cached(), after, "the same pages are cached");
    }
}
