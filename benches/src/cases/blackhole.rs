//! A backup that is received and discarded, which leaves the disk out of it.

use super::backup::{ours, server_alone, stock};
use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Plan};

pub const CASE: Case = Case { name: "client-blackhole", about: "Received and discarded", plan };

/// There is no output to verify. pgbase compares what passes with the manifest; the peer, whose
/// way to discard is standard output into `/dev/null`, does not.
fn plan(bench: &Bench) -> Result<Plan<'_>> {
    Ok(Plan {
        bytes: bench.source_bytes()?,
        ours: ours(bench, "-t client-blackhole -X none")?,
        peer: stock(bench, "-Ft -D - -X none")?,
        limits: vec![server_alone(bench)?],
    })
}
