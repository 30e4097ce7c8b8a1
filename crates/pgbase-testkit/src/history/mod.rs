//! Seeded random histories: a cluster that changes between the backups of a chain.

mod chain;
mod changes;
mod judge;

use std::ops::Range;
use std::path::Path;

pub use chain::{Chain, CombineStep, TakeStep};

use self::changes::{Change, Workload};
use crate::{Cluster, ClusterBuilder, Postgres};

/// Describes a history. The same seed and major version give the same one.
///
/// Every history has every kind of change: updates, deletes, vacuum, truncation and regrowth,
/// rewrites, created and dropped tables and databases, moves between tablespaces, unlogged tables,
/// and a new tablespace unless a standby is in the way.
///
/// Any eight seeds in a row give chains of two to five backups, each with and
/// without a promotion. The steps are printed, for a failing test to show.
///
/// ```no_run
/// use pgbase_testkit::{History, Postgres, Run, Scratch};
///
/// let Some(postgres) = Postgres::at_least(17) else { return };
/// let scratch = Scratch::new();
/// let chain = History::new(&postgres, 7).run(scratch.path(), |step| {
///     step.source.command("pg_basebackup").args(["-c", "fast"]).args(step.arguments()).run();
/// });
/// chain.assert_combines(scratch.path(), |step| {
///     postgres.command("pg_combinebackup").args(step.arguments()).run();
/// });
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct History {
    postgres: Postgres,
    seed: u64,
    copy_after_truncation: bool,
    truncation_before_promotion: bool,
}

impl History {
    /// A history for PostgreSQL 17 or later.
    pub fn new(postgres: &Postgres, seed: u64) -> Self {
        let postgres = postgres.clone();
        Self { postgres, seed, copy_after_truncation: false, truncation_before_promotion: false }
    }

    /// The seeds in `PGBASE_HISTORY_SEEDS`, such as `0..50`, or else `default`.
    pub fn seeds(default: Range<u64>) -> Range<u64> {
        let Ok(text) = std::env::var("PGBASE_HISTORY_SEEDS") else { return default };
        let parse = |(start, end): (&str, &str)| Some(start.parse().ok()?..end.parse().ok()?);
        text.split_once("..").and_then(parse).expect("PGBASE_HISTORY_SEEDS is like 0..50")
    }

    /// A cluster fit for incremental backups, for histories written by hand with a [`Chain`].
    pub fn cluster(postgres: &Postgres) -> ClusterBuilder {
        postgres
            .cluster()
            .initdb_arg("--wal-segsize=1")
            .setting("summarize_wal", "on")
            .setting("wal_keep_size", "1GB")
            // No checkpoint but those that a history asks for.
            .setting("max_wal_size", "1GB")
            // With few buffers, COPY never adds pages ahead of need.
            .setting("shared_buffers", "128MB")
    }

    /// Lets `COPY` regrow a table that vacuum has truncated since the last backup. That leaves
    /// empty pages that no WAL mentions, the server's incremental backup omits them, and deleted
    /// rows return. Off by default; turn it on for a sender that copes.
    pub fn copy_after_truncation(self, allow: bool) -> Self {
        Self { copy_after_truncation: allow, ..self }
    }

    /// Allows every change between a backup and a promotion, not only updates. A server may merge
    /// the summaries of two timelines in the wrong order, so that a truncation on the old one hides
    /// changes on the new. Off by default.
    pub fn truncation_before_promotion(self, allow: bool) -> Self {
        Self { truncation_before_promotion: allow, ..self }
    }

    /// Plays the history, and has `take` make each backup, somewhere in `directory`.
    #[track_caller]
    pub fn run(self, directory: &Path, mut take: impl FnMut(&TakeStep)) -> Chain {
        let major = self.postgres.major();
        let mut dice = Dice(self.seed << 8 | u64::from(major));
        let incrementals = 4 - (self.seed / 2 % 4) as usize;
        let promotion = (self.seed % 2 == 1).then(|| dice.below(incrementals));
        println!("history {} on {major}: {incrementals} incrementals", self.seed);

        let source = Self::cluster(&self.postgres).start();
        let mut deck = Change::deck(&mut dice);
        let mut workload = Workload::start(&source, dice, self.copy_after_truncation);
        // It must have summarized the WAL since the last backup that its primary gave.
        let mut standby = promotion.map(|_| source.standby());
        let mut chain = Chain::new(source, directory);
        chain.back_up(&mut take);

        for round in 0..incrementals {
            let mut hand = deck.split_off(deck.len() - deck.len() / (incrementals - round));
            if let Some(standby) = standby.take_if(|_| promotion == Some(round)) {
                let early = if self.truncation_before_promotion { hand.len() / 2 } else { 0 };
                for change in hand.drain(..early).chain([Change::Update; 2]) {
                    workload.apply(chain.source(), change, true);
                }
                println!("  promotion");
                standby.catch_up_with(chain.source());
                standby.promote();
                chain.replace_source(standby);
            }
            if self.copy_after_truncation {
                // Last, since most other changes would fill the empty pages or cut them off.
                hand.push(Change::HalveAndCopy);
            }
            // A checkpoint starts a new WAL summary, and a server merges summaries in directory order.
            // One between a truncation and later writes would make it lose those writes by chance.
            hand.sort_by_key(|change| !change.makes_checkpoint());
            for change in hand {
                workload.apply(chain.source(), change, standby.is_some());
            }
            chain.back_up(&mut take);
            workload.backed_up();
        }
        chain
    }
}

/// Seeded choices.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = u64::from_le_bytes(crate::noise(self.0, 8).try_into().expect("eight bytes"));
        (self.0 % limit as u64) as usize
    }

    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }
}

/// Runs each statement in a transaction of its own.
#[track_caller]
fn run_each(cluster: &Cluster, database: &str, statements: &[String]) -> String {
    let mut psql = cluster.command("psql");
    psql.args(["-XqAtw", "-v", "ON_ERROR_STOP=1", "-d", database]);
    crate::Run::run(psql.args(statements.iter().flat_map(|statement| ["-c", statement])))
}
