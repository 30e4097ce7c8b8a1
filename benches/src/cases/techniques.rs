//! What each technique buys, shown by doing without it.

use super::backup::{DISCARD, Source, verify_plain};
use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Plan, Role};
use crate::seccomp::Filter;

pub const DISK: Case = Case { name: "techniques-disk", about: "Plain backup, synced", plan: disk };
pub const SOCKET: Case =
    Case { name: "techniques-socket", about: "Backup, discarded", plan: socket };

/// Their number, which bounds the queue's depth, and their size in KiB. One pair equals the
/// default, and so shows the noise.
const BUFFERS: [(u32, u32); 6] =
    [(1, 1024), (4, 1024), (32, 1024), (32, 64), (32, 256), (32, 4096)];

/// Through the library, since the command has no flags for the buffers.
fn disk(bench: &Bench) -> Result<Plan<'_>> {
    let source = Source { bench, cluster: bench.smaller_source()? };
    let backup = |label: &str, flags: &[&str]| -> Result<_> {
        let mut command = bench.contender("backup")?;
        command.arg(source.cluster.conninfo()).arg(bench.output()).args(flags);
        Ok(source.warmed(label, command).verify(|| verify_plain(bench)).role(Role::Variant))
    };
    let mut others = vec![backup("no preallocation", &[])?.filtered(Filter::IgnorePreallocation)];
    for (count, kibibytes) in BUFFERS {
        let flags = ["--buffers", &count.to_string(), &(kibibytes << 10).to_string()];
        others.push(backup(&format!("queue depth {count}, buffers of {kibibytes} KiB"), &flags)?);
    }
    Ok(Plan {
        bytes: source.bytes()?,
        ours: backup("the default", &[])?,
        peer: backup("no direct I/O: the buffered engine", &["--engine", "buffered"])?,
        others,
    })
}

fn socket(bench: &Bench) -> Result<Plan<'_>> {
    let source = Source::shared(bench)?;
    let without = source.ours(DISCARD).filtered(Filter::IgnoreLowWaterMark);
    Ok(Plan {
        bytes: source.bytes()?,
        ours: source.ours(DISCARD).labelled("the default"),
        peer: without.labelled("no receive low-water mark"),
        others: Vec::new(),
    })
}
