//! The memory that a chain takes for each file.

use std::alloc::{GlobalAlloc, Layout, System};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pgbase_core::{Backup, DirectoryTarget, DiskOptions, Event, Phase};
use pgbase_format::manifest::ChecksumAlgorithm::Crc32c;
use pgbase_restore::{ChainSource, Combine, StoredBackup};
use pgbase_testkit::{Scratch, in_own_process, noise};

use crate::support::{self, Draft, assert_output, expected, write_chain};
use crate::{framing, packing};

/// Enough for a backup's lists to be worth a temporary file.
const FILES: usize = 12_000;
const DIRECTORY: &str = "base/a_path_as_long_as_a_tablespaces";

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static HELD_AT_TRANSFER: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[allow(unsafe_code)]
// SAFETY: every call is passed on to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Each incremental backup changes other files, and has an incremental file for all the rest.
fn chain(files: usize, backups: usize) -> Vec<Draft> {
    let path = |number: usize| format!("{DIRECTORY}/{}", 1_000_000 + number);
    let mut full = Draft { block_size: 1024, ..Draft::full() };
    for number in 0..files {
        full = full.file(&path(number), noise(number as u64, 1024));
    }
    let mut drafts = vec![full];
    for index in 1..backups {
        let mut next = drafts[index - 1].next();
        for number in 0..files {
            next = next.changes(&path(number), if number % 500 == index { &[0] } else { &[] }, 1);
        }
        drafts.push(next);
    }
    drafts
}

fn observe(event: Event<'_>) {
    if matches!(event, Event::Phase(Phase::Transfer)) {
        HELD_AT_TRANSFER.store(HELD.load(Relaxed), Relaxed);
    }
}

/// The most that a restore of `backups` in `layout` takes, and what it holds once the chain is open.
fn measure(layout: &str, backups: &[PathBuf], output: &Path) -> (usize, usize) {
    let stored = |backup: &PathBuf| match layout {
        "tar" | "tar to a target" => StoredBackup::directory(backup.with_extension("tar")),
        "frames" => StoredBackup::seekable(framing::Framed::new(backup, 16 << 10, true)),
        _ => StoredBackup::directory(backup),
    };
    let stored: Vec<_> = backups.iter().map(stored).collect();
    let (disk, one) = (DiskOptions::new().skip_sync(true).buffers(4, 64 << 10), NonZeroUsize::MIN);
    let before = HELD.load(Relaxed);
    PEAK.store(before, Relaxed);
    if matches!(layout, "tar to a target" | "frames") {
        let target = DirectoryTarget::new(output).disk(disk);
        Backup::new(ChainSource::new(stored).jobs(one), target).observer(observe).run().unwrap();
    } else {
        let in_place = layout == "in place";
        let combine =
            if in_place { Combine::in_place(stored) } else { Combine::new(stored, output) };
        combine.skip_checks(in_place).disk(disk).jobs(one).observer(observe).run().unwrap();
    }
    (PEAK.load(Relaxed) - before, HELD_AT_TRANSFER.load(Relaxed) - before)
}

#[test]
fn a_file_takes_under_250_bytes_however_long_the_chain() {
    // The whole process's memory is counted.
    in_own_process(measure_every_layout);
}

fn measure_every_layout() {
    let (scratch, drafts) = (Scratch::new(), chain(FILES, 4));
    let few = write_chain(&chain(10, 3), &scratch.join("few"));
    let many = write_chain(&drafts, &scratch.join("many"));
    packing::pack_all(&few, None);
    packing::pack_all(&many, None);
    let (output, expected) = (scratch.join("output"), expected(&drafts));
    let run = |layout, backups| {
        let _ = std::fs::remove_dir_all(&output);
        measure(layout, backups, &output)
    };
    let mut excesses = Vec::new();
    for layout in ["plain", "tar", "tar to a target", "frames"] {
        let (fixed, short, long) = (run(layout, &few), run(layout, &many[..3]), run(layout, &many));
        assert_output(&output, &expected, Crc32c, layout);
        let (peak, held) = ((short.0 - fixed.0) / FILES, (short.1 - fixed.1) / FILES);
        let further = long.1.saturating_sub(short.1) / FILES;
        println!("{layout}: {peak} bytes at most, {held} held, {further} for a further backup");
        // A source's window of files and frames has a limit of its own, which far outweighs these files.
        let has_window = matches!(layout, "tar to a target" | "frames");
        if (peak > 250 && !has_window) || held > 200 || further > 10 {
            excesses.push(layout);
        }
    }
    let (fixed, short) = (run("in place", &few), run("in place", &many[..3]));
    assert_output(&many[0], &support::expected(&drafts[..3]), Crc32c, "in place");
    let peak = (short.0 - fixed.0) / FILES;
    println!("in place: {peak} bytes at most");
    assert!(peak <= 250 && excesses.is_empty(), "{excesses:?}");
}
