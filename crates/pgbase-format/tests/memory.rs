//! A million files pass through the manifest's writer and reader in constant memory.
//!
//! This is a program of its own so that no other test adds to the process's peak.
#![cfg(target_os = "linux")]

use pgbase_format::Error;
use pgbase_format::manifest::{self, Checksum, FileEntry};

const FILES: u32 = 1_000_000;

fn peak_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[test]
fn a_million_files_take_no_more_memory_than_a_few() {
    let before = peak_kib();
    let (output, input) = std::io::pipe().unwrap();
    let writer = std::thread::spawn(move || {
        let mut writer = manifest::Writer::new(input, Some(1));
        for number in 0..FILES {
            let checksum = Checksum::from_crc32c(number);
            writer
                .add(&FileEntry::new(format!("base/16384/{number}"), 8192, 1_767_323_045, checksum))
                .unwrap();
        }
        writer.finish(&[]).unwrap();
    });
    let mut expected = 0..FILES;
    let summary = manifest::read(output, |file| {
        assert_eq!(file.checksum().crc32c(), expected.next());
        Ok::<_, Error>(())
    });
    writer.join().unwrap();
    assert_eq!(summary.unwrap().file_count(), u64::from(FILES));
    assert!(peak_kib() - before < 6 << 10, "grew from {before} to {} KiB", peak_kib());
}
