//! Backups over several SQL connections.

pub mod delta;

use std::rc::Rc;
use std::time::Duration;

use super::backup::{DISCARD, Source, verify_plain};
use super::small_files;
use super::tls::Tls;
use crate::Result;
use crate::bench::Bench;
use crate::case::{Case, Contender, Plan};
use crate::link::{Link, Shape};

pub const DISCARDED: Case =
    Case { name: "sql-discarded", about: "Two SQL connections, discarded", plan: discarded };
pub const TLS: Case =
    Case { name: "sql-tls", about: "Two SQL connections over TLS, discarded", plan: over_tls };
pub const CAPPED: Case = Case {
    name: "sql-capped",
    about: "Eight SQL connections of 25 MB/s each, plain, synced",
    plan: capped,
};
pub const DELAYED: Case = Case {
    name: "sql-small-files",
    about: "Four SQL connections with a round trip of 20 ms, and the files of small-files",
    plan: delayed,
};

const PLAIN: &str = "-Fp -D OUT";
const STOCK_PLAIN: &str = "-Fp -D OUT --sync-method=syncfs";

/// The peer is our own single stream. Both check what passes.
fn discarded(bench: &Bench) -> Result<Plan<'_>> {
    let source = Source::shared(bench)?;
    Ok(Plan {
        bytes: source.bytes()?,
        ours: source.ours(&format!("-j 2 {DISCARD}")),
        peer: source.ours(DISCARD),
        others: vec![source.ours(&format!("-j 4 {DISCARD}"))],
    })
}

fn over_tls(bench: &Bench) -> Result<Plan<'_>> {
    let (tls, source) = (Tls::turn_on(bench.source()?)?, Source::shared(bench)?);
    Ok(Plan {
        bytes: source.bytes()?,
        ours: tls.require_of(source.ours(&format!("-j 2 {DISCARD}"))),
        peer: tls.require_of(source.ours(DISCARD)),
        others: Vec::new(),
    })
}

fn capped(bench: &Bench) -> Result<Plan<'_>> {
    let source = Source { bench, cluster: bench.smaller_source()? };
    plain_through(&source, 8, Shape { connection_rate: Some(25_000_000), ..Shape::default() })
}

fn delayed(bench: &Bench) -> Result<Plan<'_>> {
    let shape = Shape { round_trip: Duration::from_millis(20), ..Shape::default() };
    plain_through(&small_files::source(bench)?, 4, shape)
}

fn plain_through<'a>(source: &Source<'a>, jobs: u32, shape: Shape) -> Result<Plan<'a>> {
    let (link, bench) = (Rc::new(Link::start(source.cluster.port(), shape)?), source.bench);
    let verify = move || verify_plain(bench);
    Ok(Plan {
        bytes: source.bytes()?,
        ours: through(&link, source.ours(&format!("-j {jobs} {PLAIN}"))).verify(verify),
        peer: through(&link, source.stock(STOCK_PLAIN)).verify(verify),
        others: Vec::new(),
    })
}

/// Sends a backup through `link`, which then lasts as long as the contender.
fn through<'a>(link: &Rc<Link>, mut contender: Contender<'a>) -> Contender<'a> {
    contender.command.args(["-p", &link.port.to_string()]);
    let link = Rc::clone(link);
    contender.also_before(move || {
        link.take_bytes();
        Ok(())
    })
}
