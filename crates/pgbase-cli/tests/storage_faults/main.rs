//! Every operation of the command under every fault of storage and of the process.
//!
//! If a run reports success, its result restores. If not, it names the cause and the file, leaves
//! nothing that passes for a backup without being one, harms no input, and can be run again.

#![cfg(target_os = "linux")]

/// Makes a module of tests for each of the named functions, one test for each operation.
macro_rules! for_each_operation {
    ($($test:ident),+) => {$(
        for_each_operation!(@ $test:
            BACKUP_PLAIN backup_plain, BACKUP_TAR backup_tar, BACKUP_SYNCFS backup_syncfs,
            BACKUP_LOCAL backup_local, RECEIVEWAL receivewal, RECEIVEWAL_LZ4 receivewal_lz4,
            COMBINE combine, COMBINE_ARCHIVES combine_archives, IN_PLACE in_place,
            EXTRACT extract, DELTA delta, REPO_RESTORE repo_restore);
    )+};
    (@ $test:ident: $($operation:ident $name:ident),+) => {
        mod $test {$(
            #[test]
            fn $name() {
                super::$test(crate::operation::$operation);
            }
        )+}
    };
}

mod calls;
mod delta;
mod failed_calls;
mod fixture;
mod in_place;
mod job;
mod operation;
mod power;
mod processes;
#[allow(dead_code, reason = "the command's other tests use the rest")]
#[path = "../cli/program.rs"]
mod program;
mod repository;
mod seccomp;
mod space;
mod steps;
mod sweep;
mod verdict;
