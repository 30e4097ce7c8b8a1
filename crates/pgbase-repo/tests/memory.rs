//! The memory that a backup takes. It is the whole process's, so this test is alone in its program.
#![cfg(target_os = "linux")]

#[path = "repo/made_up.rs"]
mod made_up;

use std::sync::Arc;

use pgbase_core::CancelToken;
use pgbase_object_store::BucketStorage;
use pgbase_repo::{Repository, Settings};
use pgbase_storage::{DirectoryStorage, Storage};
use pgbase_testkit::{S3Server, Scratch, noise};

fn peak_mebibytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[test]
fn a_source_that_announces_20_tb_takes_under_256_mib() {
    let Some(server) = S3Server::shared() else { return };
    let (prefix, scratch, cancel) = (server.prefix(), Scratch::new(), CancelToken::new());
    let bucket = BucketStorage::from_variables(&prefix.url(), S3Server::variables(server.port()));
    let storages: [Arc<dyn Storage>; 2] =
        [Arc::new(DirectoryStorage::new(scratch.path())), Arc::new(bucket.unwrap())];
    for storage in storages {
        let repository = Repository::init(storage, Settings::new(), &cancel).unwrap();
        // More than the limit, from many threads, and none of it compresses.
        let files = (0..16).map(|number| (format!("base/{number}"), 20 << 20)).collect();
        let source = made_up::MadeUp { files, pattern: noise(1, 4 << 20), threads: 16 };
        let id = source.back_up(&repository).unwrap();
        assert!(repository.record(&id, &cancel).unwrap().stored_size() > 320 << 20);
        let peak = peak_mebibytes();
        println!("{peak} MiB after {}", repository.location());
        assert!(peak < 256);
    }
}
