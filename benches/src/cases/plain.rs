//! A plain backup with streamed WAL, synced.

use super::backup::{disk_alone, ours, server_alone, stock};
use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Plan};

pub const CASE: Case = Case { name: "plain", about: "Plain, WAL streamed, synced", plan };

fn plan(bench: &Bench) -> Result<Plan<'_>> {
    let bytes = bench.source_bytes()?;
    let verify = || Ok(bench.postgres.verify_backup(bench.output())?);
    Ok(Plan {
        bytes,
        ours: ours(bench, "-Fp -D OUT")?.verify(verify),
        peer: stock(bench, "-Fp -D OUT --sync-method=syncfs")?.verify(verify),
        limits: vec![disk_alone(bench, bytes), server_alone(bench)?],
    })
}
