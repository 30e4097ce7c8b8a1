//! What the disk can take and give.

use std::path::Path;
use std::process::Command;

use pgbase_testkit::Scratch;

use crate::bench::Bench;
use crate::case::{Contender, Role};
use crate::{Result, disk};

/// The disk taking this many bytes by preallocated direct writes and a sync, from 1, 2 and 4 jobs
/// with a file each.
pub fn disk_writing(bench: &Bench, bytes: u64) -> Vec<Contender<'_>> {
    let with_jobs = |jobs: u64| {
        let mut command = fio("write");
        command.args(["--name=limit", "--end_fsync=1", &format!("--numjobs={jobs}")]);
        command.arg(format!("--size={}", bytes / jobs));
        command.arg(path_option("directory", &bench.output()));
        timed(format!("the disk alone, `fio --numjobs={jobs}`"), command, "write")
            .before(|| Ok(std::fs::create_dir(bench.output())?))
    };
    [1, 2, 4].map(with_jobs).into()
}

/// The disk giving the large files under `path` by direct reads, with a job for each file.
pub fn disk_reading<'a>(path: &Path) -> Result<Contender<'a>> {
    let (mut command, mut bytes) = (fio("read"), 0);
    command.arg("--readonly");
    for file in disk::large_files(path)? {
        bytes += file.metadata()?.len();
        command.arg("--name=limit").arg(path_option("filename", &file));
    }
    Ok(timed("the disk alone, `fio` reading the large files".into(), command, "read").of(bytes))
}

fn fio(direction: &str) -> Command {
    let mut fio = Command::new("fio");
    // Buffers in huge pages, as ours are. With small ones the disk gets small requests, and is no limit.
    fio.env("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1");
    fio.args(["--bs=1M", "--direct=1", "--ioengine=io_uring", "--iodepth=32"]);
    fio.args(["--group_reporting", "--output-format=json", &format!("--rw={direction}")]);
    fio
}

/// fio takes a colon for a separator.
fn path_option(name: &str, path: &Path) -> String {
    format!("--{name}={}", path.display()).replace(':', r"\:")
}

/// The time is fio's own, since its start and end take some tenths of a second without any I/O.
fn timed<'a>(label: String, mut fio: Command, direction: &'static str) -> Contender<'a> {
    let scratch = Scratch::new();
    fio.arg("--output").arg(scratch.join("report"));
    Contender::new(label, fio).role(Role::Disk).own_time(move || {
        let report = std::fs::read(scratch.join("report"))?;
        let report: serde_json::Value = serde_json::from_slice(&report)?;
        let milliseconds = report["jobs"][0][direction]["runtime"].as_f64();
        Ok(milliseconds.ok_or("fio reported no run time")? / 1000.0)
    })
}
