//! What the disk can take.

use std::process::Command;

use pgbase_testkit::Scratch;

use crate::bench::Bench;
use crate::case::Contender;

/// The disk taking this many bytes, by preallocated direct writes, and a sync. The time is fio's
/// own, since its start and end take some tenths of a second in which it writes nothing.
pub fn disk_alone(bench: &Bench, bytes: u64) -> Contender<'_> {
    let scratch = Scratch::new();
    let mut fio = Command::new("fio");
    fio.args(["--name=limit", "--rw=write", "--bs=1M", "--direct=1", "--end_fsync=1"]);
    fio.args(["--ioengine=io_uring", "--iodepth=32", &format!("--size={bytes}")]);
    // fio takes a colon for a separator.
    fio.arg(format!("--filename={}", bench.output().display()).replace(':', r"\:"));
    fio.args(["--output-format=json", "--output"]).arg(scratch.join("report"));
    Contender::new("the disk alone, `fio` with io_uring and direct writes", fio).own_time(
        move || {
            let report = std::fs::read(scratch.join("report"))?;
            let report: serde_json::Value = serde_json::from_slice(&report)?;
            let milliseconds = report["jobs"][0]["write"]["runtime"].as_f64();
            Ok(milliseconds.ok_or("fio reported no run time")? / 1000.0)
        },
    )
}
