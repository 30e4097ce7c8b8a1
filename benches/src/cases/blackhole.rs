//! A backup that is received and discarded, which leaves the disk out of it.

use super::backup::{DISCARD, STOCK_DISCARD, Source};
use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Plan};

pub const CASE: Case = Case { name: "client-blackhole", about: "Received and discarded", plan };

/// There is no output to verify. pgbase compares what passes with the manifest; the peer does not.
fn plan(bench: &Bench) -> Result<Plan<'_>> {
    let source = Source::shared(bench)?;
    Ok(Plan {
        bytes: source.bytes()?,
        ours: source.ours(DISCARD),
        peer: source.stock(STOCK_DISCARD),
        others: vec![source.server_alone()],
    })
}
