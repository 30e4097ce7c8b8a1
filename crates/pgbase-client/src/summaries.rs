//! Asks a server which blocks changed since an earlier backup.

use std::collections::HashSet;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use pgbase_core::{Error, ErrorKind, ParentBackup, Result};
use pgbase_format::{
    ChangedBlocks, Fork, Lsn, Relation, TimelineHistory, WalRange, summaries_covering,
};

use crate::{ClientError, Connection, Row};

/// A summarizer that is idle wakes at least every 30 seconds.
const SUMMARIZER_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// One is written for each checkpoint: this is one a second for 48 days.
const MAX_SUMMARIES: usize = 4 << 20;

pub(crate) const ADVICE: &str = "Take a new full backup. summarize_wal must stay on from one backup \
     to the next, and wal_summary_keep_time must cover the time between them.";

/// The WAL summaries that follow the start of a parent backup, merged.
#[derive(Default)]
pub(crate) struct Summaries {
    changes: ChangedBlocks,
    merged: HashSet<(u32, Lsn, Lsn)>,
}

impl Summaries {
    pub fn changes(&self) -> &ChangedBlocks {
        &self.changes
    }

    pub fn into_changes(self) -> ChangedBlocks {
        self.changes
    }

    /// Adds those up to `end` that it lacks. See [`Connection::changes_since`].
    pub fn read_until(
        &mut self,
        sql: &mut Connection,
        parent: &ParentBackup,
        history: &TimelineHistory,
        end: Lsn,
    ) -> Result<()> {
        let needed = path_from(parent, history, end)?;
        sql.wait_for_summarizer(end)?;
        let available = sql.available_summaries()?;
        let mut stretches = Vec::new();
        for range in needed.iter().rev() {
            let summaries = summaries_covering(range, &available).map_err(|gap| {
                let reason = format_args!(
                    "WAL summaries are missing on timeline {} from {} to {}",
                    gap.timeline, gap.start, gap.end
                );
                ClientError::refused_with_hint(ErrorKind::NeedsFullBackup, reason, ADVICE)
            })?;
            stretches.extend(summaries.into_iter().map(|summary| (summary, range)));
        }
        require_checkpoint_at(parent.first_range(), &available)?;

        for (summary, range) in stretches {
            if !self.merged.insert((summary.timeline, summary.start, summary.end)) {
                continue;
            }
            let mut changes = sql.read_summary(&summary)?;
            if range.timeline != history.timeline() && summary.end >= range.end {
                changes.doubt_limits();
            }
            self.changes.merge(changes).map_err(ClientError::needs_full_backup)?;
        }
        Ok(())
    }
}

impl Connection {
    /// Merges the WAL summaries from the start of `parent` to `start`, which lies on the timeline
    /// whose history is given. Needs [`Mode::Sql`](crate::Mode::Sql).
    ///
    /// Blocks until the summarizer reaches `start`. Fails with a [`ClientError`] if it stalls for a
    /// minute, if the summaries have a gap, or if `parent` is not in this server's past.
    pub fn changes_since(
        &mut self,
        parent: &ParentBackup,
        history: &TimelineHistory,
        start: Lsn,
    ) -> Result<ChangedBlocks> {
        let mut summaries = Summaries::default();
        summaries.read_until(self, parent, history, start)?;
        Ok(summaries.into_changes())
    }

    fn available_summaries(&mut self) -> Result<Vec<WalRange>> {
        let mut available = Vec::new();
        let listing = "SELECT tli, start_lsn, end_lsn FROM pg_catalog.pg_available_wal_summaries()";
        self.query_each(listing, |row| {
            if available.len() == MAX_SUMMARIES {
                let problem = format_args!("the server has over {MAX_SUMMARIES} WAL summaries");
                return Err(ClientError::needs_full_backup(problem));
            }
            available.push(WalRange::new(row.get(0)?, row.get(1)?, row.get(2)?));
            Ok(())
        })?;
        Ok(available)
    }

    /// Compares the server's last recovery with `parent`. Needs [`Mode::Sql`](crate::Mode::Sql).
    ///
    /// Fails if a primary has yet to reach the parent's end, or if its recovery came after the parent
    /// was taken and ended before its start: the server then writes the WAL at that position itself,
    /// whatever checkpoints it makes there.
    pub fn compare_recovery_with(&mut self, parent: &mut ParentBackup) -> Result<()> {
        // Recovery resets the statistics. A clean restart keeps them, but forgets where it ended.
        let row = self.query_one(
            "SELECT pg_catalog.pg_last_wal_replay_lsn(), pg_catalog.pg_is_in_recovery(),
                    pg_catalog.floor(extract(epoch FROM pg_catalog.pg_postmaster_start_time())),
                    pg_catalog.floor(extract(epoch FROM stats_reset)),
                    CASE WHEN NOT pg_catalog.pg_is_in_recovery()
                         THEN pg_catalog.pg_current_wal_insert_lsn() END
             FROM pg_catalog.pg_stat_get_archiver()",
        )?;
        // A try that went on would make a checkpoint, and in the end one at the parent's very start.
        let end = parent.wal_ranges().iter().map(|range| range.end).max();
        if let Some(position) = row.optional::<Lsn>(4)?.filter(|&position| Some(position) < end) {
            let evidence = format_args!("the server's WAL has reached only {position}");
            return Err(foreign(parent.first_range(), evidence));
        }
        let Some(taken) = parent.started_by() else { return Ok(()) };
        let is_later = |column| Ok::<_, Error>(row.optional::<i64>(column)? > Some(taken));
        let is_standby = row.bytes(1) == Some(b"t");
        match row.optional::<Lsn>(0)? {
            None => parent.set_predates_recovery(is_later(3)?),
            Some(end) if !is_standby && end < parent.first_range().start && is_later(2)? => {
                let evidence =
                    format!("the server has since been started from an earlier state, at {end}");
                return Err(foreign(parent.first_range(), evidence));
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn wait_for_summarizer(&mut self, wanted: Lsn) -> Result<()> {
        let (mut pause, mut last_progress) = (Duration::from_millis(1), (Lsn(0), Instant::now()));
        loop {
            let state = self.query_one(
                "SELECT summarized_lsn, pending_lsn, pg_catalog.current_setting('summarize_wal')
                 FROM pg_catalog.pg_get_wal_summarizer_state()",
            )?;
            let (summarized, pending): (Lsn, Lsn) = (state.get(0)?, state.get(1)?);
            if summarized >= wanted {
                return Ok(());
            }
            if pending > last_progress.0 {
                last_progress = (pending, Instant::now());
            }
            if state.bytes(2) != Some(b"on") || last_progress.1.elapsed() > SUMMARIZER_TIMEOUT {
                return Err(ClientError::needs_full_backup(format_args!(
                    "the WAL summarizer has stopped at {summarized}, short of the backup's start at \
                     {wanted}; see the server's log"
                )));
            }
            self.wire.context().cancel_token().sleep(pause)?;
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        }
    }

    fn read_summary(&mut self, summary: &WalRange) -> Result<ChangedBlocks> {
        let WalRange { timeline, start, end } = *summary;
        let query = format!(
            "SELECT reltablespace, reldatabase, relfilenode, relforknumber, relblocknumber, is_limit_block
             FROM pg_catalog.pg_wal_summary_contents({timeline}, '{start}', '{end}')"
        );
        let mut changes = ChangedBlocks::new();
        self.query_each_checked(&query, |row| {
            let relation =
                Relation { tablespace: row.get(0)?, database: row.get(1)?, number: row.get(2)? };
            let fork = Fork::from_number(row.get(3)?)
                .ok_or_else(|| ClientError::protocol("an unknown fork in a WAL summary"))?;
            match row.bytes(5) {
                Some(b"t") => changes.add_limit(relation, fork, row.get(4)?),
                _ => changes.add_block(relation, fork, row.get(4)?),
            }
            .map_err(ClientError::needs_full_backup)
        })?;
        Ok(changes)
    }

    /// Does as [`query_each`](Self::query_each), for a query that always gives the same rows in the
    /// same order. Where only TCP's checksum protects them, it asks twice and compares: a changed
    /// block that is lost on its way would be missing from the backup, and no later check shows that.
    fn query_each_checked(
        &mut self,
        query: &str,
        mut consume: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        if self.is_encrypted() || self.is_unix_socket() {
            return self.query_each(query, consume);
        }
        let (mut first, mut second) = (DefaultHasher::new(), DefaultHasher::new());
        self.query_each(query, |row| {
            row.hash(&mut first);
            consume(row)
        })?;
        self.query_each(query, |row| {
            row.hash(&mut second);
            Ok(())
        })?;
        if first.finish() != second.finish() {
            let problem = "a WAL summary was damaged on its way: two readings of it differ";
            return Err(Error::new(ErrorKind::Transient, problem));
        }
        Ok(())
    }
}

fn foreign(parent: WalRange, evidence: impl Display) -> Error {
    Error::from(ClientError::ForeignParent(format!(
        "the prior backup, from {} on timeline {}, is not in this server's history: {evidence}; \
         take a full backup",
        parent.start, parent.timeline
    )))
}

/// Every backup starts where a checkpoint does, and so does a summary.
fn require_checkpoint_at(parent: WalRange, summaries: &[WalRange]) -> Result<()> {
    let meets = |summary: &WalRange| {
        summary.timeline == parent.timeline && [summary.start, summary.end].contains(&parent.start)
    };
    if summaries.iter().any(meets) {
        return Ok(());
    }
    Err(foreign(
        parent,
        "the server made no checkpoint there, as after a restore of an older backup",
    ))
}

/// Whether all the WAL of `parent` lies along `history`, and before `end`.
pub(crate) fn lies_before(parent: &ParentBackup, history: &TimelineHistory, end: Lsn) -> bool {
    path_from(parent, history, end).is_ok()
}

/// The WAL from the start of the parent to `start`, newest first.
fn path_from(
    parent: &ParentBackup,
    history: &TimelineHistory,
    start: Lsn,
) -> Result<Vec<WalRange>> {
    let (prior, first) = (parent.wal_ranges(), parent.first_range());
    if let Some(late) = prior.iter().find(|it| it.timeline == history.timeline() && it.end > start)
    {
        return Err(ClientError::LateParent(format!(
            "the prior backup ends at {}, after this one starts at {start}; on a standby, wait for a \
             checkpoint on the primary to be replayed, and try again; on a restored server, take a \
             full backup",
            late.end
        ))
        .into());
    }
    let contains = |outer: &WalRange, inner: &WalRange| {
        outer.timeline == inner.timeline && outer.start == inner.start && inner.end <= outer.end
    };
    let path = history.ranges(first.timeline, first.start, start).ok();
    path.filter(|path| prior.iter().all(|inner| path.iter().any(|outer| contains(outer, inner))))
        .ok_or_else(|| {
            foreign(first, format_args!("it is not in the past of timeline {}", history.timeline()))
        })
}

#[cfg(test)]
mod tests {
    use pgbase_core::Context;
    use pgbase_testkit::Postgres;

    use super::*;
    use crate::{Config, Mode};

    #[test]
    fn rows_that_differ_between_two_readings_are_refused() {
        let Some(postgres) = Postgres::newest() else { return };
        let server = postgres.cluster().start();
        let conninfo =
            format!("host=127.0.0.1 port={} user=postgres sslmode=disable", server.port());
        let config = conninfo.parse::<Config>().unwrap().without_environment();
        let mut sql = Connection::open(&config, Mode::Sql, &Context::new()).unwrap();
        let mut values = Vec::new();
        let keep = |row: Row| row.get::<u32>(0).map(|value| values.push(value));
        sql.query_each_checked("SELECT generate_series(1, 3)", keep).unwrap();
        assert_eq!(values, [1, 2, 3]);
        let error = sql.query_each_checked("SELECT random()", |_| Ok(())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Transient, "{error}");
    }

    #[test]
    fn a_prior_backup_must_lie_along_the_history() {
        let range = |timeline, start, end| WalRange::new(timeline, Lsn(start), Lsn(end));
        let history = TimelineHistory::parse(3, b"1\t0/40\tx\n").unwrap();
        let path = |prior: &[WalRange]| {
            path_from(&ParentBackup::new(Default::default(), prior).unwrap(), &history, Lsn(0x90))
        };
        let whole = [range(3, 0x40, 0x90), range(1, 0x10, 0x40)];
        assert_eq!(path(&[range(1, 0x10, 0x20)]).unwrap(), whole);
        assert_eq!(path(&[range(3, 0x40, 0x50), range(1, 0x10, 0x40)]).unwrap(), whole);
        for stray in [range(1, 0x10, 0x50), range(2, 0x50, 0x60), range(4, 0x50, 0x60)] {
            assert!(path(&[stray]).unwrap_err().to_string().contains("not in the past"));
        }
        assert!(path(&[range(3, 0x50, 0xA0)]).unwrap_err().to_string().contains("after this one"));
    }
}
