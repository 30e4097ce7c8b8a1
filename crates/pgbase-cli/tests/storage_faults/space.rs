//! Real file systems that are full, read-only, or on a disk that fails writes.

use std::fs::{self, File};
use std::process::Command;

use pgbase::Lsn;
use pgbase_testkit::{Fault, FileSystem, Mount, Proxy, RunCommand, effort, find_program};
use rustix::fs::{FallocateFlags, StatVfs, fallocate};

use crate::fixture::SEGMENT_SIZE;
use crate::job::{Job, Outcome};
use crate::operation::{Operation, RECEIVEWAL};
use crate::program::{Launch, assert_names};
use crate::sweep::{Sweep, usage};
use crate::verdict::entries;

for_each_operation!(a_full_disk, no_inodes, a_read_only_target, a_failing_disk);

fn free_bytes(usage: StatVfs) -> u64 {
    usage.f_bavail * usage.f_frsize
}

/// How much a sound run takes of what `free` measures.
fn need(sweep: &Sweep, free: fn(StatVfs) -> u64) -> u64 {
    let job = sweep.job("measuring");
    let before = free(usage(sweep.mount()));
    assert!(job.run("").0.success());
    before.saturating_sub(free(usage(sweep.mount())))
}

/// One amount from each of `parts` equal parts of the range up to a little over `need`, for each
/// unit of effort.
fn amounts(sweep: &mut Sweep, need: u64, parts: usize) -> Vec<u64> {
    let (top, parts) = (need + need / 8 + 1, (parts * effort()) as u64);
    (0..parts).map(|part| (part * top + sweep.random.u64(..top)) / parts).collect()
}

#[track_caller]
fn assert_names_its_file(job: &Job, (status, said): &Outcome) {
    if !status.success() {
        assert_names(said, &[job.home.path().to_str().unwrap()]);
    }
}

fn a_full_disk(operation: Operation) {
    for kind in [FileSystem::Ext4, FileSystem::Xfs] {
        let Some(mut sweep) = Sweep::on(kind, operation) else { return };
        let (need, ballast) = (need(&sweep, free_bytes), sweep.mount().path().join("ballast"));
        for room in amounts(&mut sweep, need, 2) {
            let job = sweep.job((kind, room, need));
            let file = File::create(&ballast).unwrap();
            let length = free_bytes(usage(sweep.mount())).saturating_sub(room);
            // The file system's own records take room too, so less may be left than was meant.
            let fill = |spared| fallocate(&file, FallocateFlags::empty(), 0, length - spared);
            (0..).map(|step| step << 16).find(|spared| fill(*spared).is_ok());
            let outcome = job.run("");
            file.set_len(0).unwrap();
            assert_names_its_file(&job, &outcome);
            job.judge(&outcome, "no space left");
            sweep.count(&outcome);
        }
        fs::remove_file(ballast).unwrap();
    }
}

fn no_inodes(operation: Operation) {
    // Older kernels have no direct I/O on tmpfs.
    let flags = if operation.flags == "--io=threads" { "" } else { operation.flags };
    let Some(mut sweep) = Sweep::on(FileSystem::Tmpfs, Operation { flags, ..operation }) else {
        return;
    };
    let need = need(&sweep, |usage| usage.f_ffree);
    for room in amounts(&mut sweep, need, 2) {
        let job = sweep.job((room, need));
        let StatVfs { f_files: all, f_ffree: free, .. } = usage(sweep.mount());
        sweep.mount().set_option(&format!("nr_inodes={}", all - free + room));
        let outcome = job.run("");
        sweep.mount().set_option(&format!("nr_inodes={all}"));
        assert_names_its_file(&job, &outcome);
        job.judge(&outcome, "no space left");
        sweep.count(&outcome);
    }
    assert!(sweep.failures() > 0);
}

fn a_read_only_target(operation: Operation) {
    let Some(mut sweep) = Sweep::on(FileSystem::Ext4, operation) else { return };
    let job = sweep.job("read-only");
    sweep.mount().set_option("ro");
    let outcome = job.run("");
    sweep.mount().set_option("rw");
    assert!(!outcome.0.success());
    assert_names_its_file(&job, &outcome);
    job.judge(&outcome, "read-only file system");
    sweep.count(&outcome);
}

/// Does `work` while the store under the loop device has only `room` for the contents of new files.
/// So their writes are accepted, and fail on the way to the disk.
fn on_failing_disk<T>(mount: &Mount, room: u64, work: impl FnOnce() -> T) -> T {
    let store = mount.backing().unwrap();
    // With room for its own records the file system lives on, and only a sync tells of the loss.
    let image = File::options().write(true).open(&entries(store.path())[0]).unwrap();
    fallocate(&image, FallocateFlags::empty(), 0, image.metadata().unwrap().len()).unwrap();
    Command::new(find_program("fstrim").unwrap()).arg(mount.path()).run();
    let StatVfs { f_blocks: all, f_bfree: free, f_frsize: unit, .. } = usage(store);
    store.set_option(&format!("size={}", (all - free) * unit + room));
    let result = work();
    store.set_option(&format!("size={}", all * unit));
    result
}

fn a_failing_disk(operation: Operation) {
    for round in 0..effort() as u64 {
        let Some(mut sweep) = Sweep::on(FileSystem::Ext4, operation) else { return };
        // Well short of any run's needs: the loop driver hides the one write that only half fits.
        let room = (round << 20) / effort() as u64 + sweep.random.u64(..100_000);
        let job = sweep.job(room);
        let outcome = on_failing_disk(sweep.mount(), room, || job.run(""));
        assert!(!outcome.0.success());
        assert_names(&outcome.1, &["(os error 5)|no space left|read-only file system"]);
        assert_names_its_file(&job, &outcome);
        sweep.count(&outcome);

        // The cache still has what the disk refused, and a rerun must not be fooled by that.
        let last = if operation.resumes() { job.run("") } else { outcome };
        sweep.mount().cut_power(false);
        job.judge_remains(&last);
    }
}

#[test]
fn wal_that_a_failed_sync_left_only_in_the_cache_is_written_again() {
    let Some(sweep) = Sweep::on(FileSystem::Ext4, RECEIVEWAL) else { return };
    let (job, wal) = (sweep.job("a failed sync"), &sweep.fixture.wal);
    let number = wal.start.0 / SEGMENT_SIZE + 1;
    let (name, segment) = wal.segment(number);
    let partial = job.output.join(format!("{name}.partial"));
    on_failing_disk(sweep.mount(), 0, || {
        fs::write(&partial, &segment).unwrap();
        File::open(&partial).unwrap().sync_all().unwrap_err();
    });

    // Once the stream has passed the file's end, the file is replaced anyway.
    let proxy = Proxy::start(wal.server.port(), Fault::stall().at(SEGMENT_SIZE / 2));
    let mut running =
        job.command("").args(["--synchronous", "-p", &proxy.port().to_string()]).launch();
    let (slot, some) = (job.slot(), Lsn(number * SEGMENT_SIZE + 1000));
    let query = format!(
        "SELECT restart_lsn > '{some}' FROM pg_replication_slots WHERE slot_name = '{slot}'"
    );
    running.wait_until("some WAL is reported as flushed", || wal.server.sql(&query) == "t");
    drop(running);
    sweep.mount().cut_power(false);
    assert!(fs::read(partial).unwrap().starts_with(&segment[..1000]));
}
