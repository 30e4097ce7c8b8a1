//! What the project means to reach, and how each goal is read from a case's samples.

use crate::case::Role::{self, Discarded, Disk, Peer, SecondPeer, Variant};
use crate::outcome::{CACHED_SHARE, CPU, OUTPUT, Outcome, Series, Spread, WALL};
use Measure::{Cached, Cpu, Size, Speed, SpeedOfFaster, SpeedOfSlower, Transferred, VariantSpeed};

#[derive(Clone, Copy)]
pub enum Measure {
    /// Our speed over that one's.
    Speed(Role),
    /// Our speed over that of the one with the shorter median time.
    SpeedOfFaster([Role; 2]),
    /// Our speed over that of the one with the longer median time.
    SpeedOfSlower([Role; 2]),
    /// The variant's speed over ours.
    VariantSpeed,
    /// Our CPU time over that one's.
    Cpu(Role),
    /// Our output's size over the peer's.
    Size,
    /// The share of our output that stays in the page cache.
    Cached,
    /// What crossed the network over the size of the work.
    Transferred,
}

impl Measure {
    /// Speeds must reach their target, and the rest stay below it.
    pub fn is_speed(self) -> bool {
        !matches!(self, Cpu(_) | Size | Cached | Transferred)
    }

    pub fn noun(self) -> &'static str {
        match self {
            Speed(_) | SpeedOfFaster(_) | SpeedOfSlower(_) | VariantSpeed => "speed",
            Cpu(_) => "client CPU",
            Size => "size",
            Cached => "page cache",
            Transferred => "transferred",
        }
    }

    /// `None` if the outcome lacks a contender.
    pub fn read(self, outcome: &Outcome) -> Option<Spread> {
        let ours = outcome.ours();
        let faster_first = |[a, b]: [Role; 2]| {
            let mut both = [outcome.find(a)?, outcome.find(b)?];
            let time = |series: &Series| series.spread(WALL).median;
            both.sort_by(|a, b| time(a).total_cmp(&time(b)));
            Some(both)
        };
        Some(match self {
            Speed(role) => outcome.find(role)?.over(ours, WALL),
            SpeedOfFaster(roles) => faster_first(roles)?[0].over(ours, WALL),
            SpeedOfSlower(roles) => faster_first(roles)?[1].over(ours, WALL),
            VariantSpeed => ours.over(outcome.find(Variant)?, WALL),
            Cpu(role) => ours.over(outcome.find(role)?, CPU),
            Size => ours.over(outcome.find(Peer)?, OUTPUT),
            Cached => ours.spread(CACHED_SHARE),
            Transferred => outcome.transferred_share(ours)?,
        })
    }
}

pub struct Goal {
    pub case: &'static str,
    pub title: &'static str,
    pub against: &'static str,
    pub measure: Measure,
    pub target: f64,
}

impl Goal {
    pub fn is_met_by(&self, value: f64) -> bool {
        if self.measure.is_speed() { value >= self.target } else { value <= self.target }
    }
}

/// A case's name and title.
type Subject = (&'static str, &'static str);

const fn goal(
    (case, title): Subject,
    against: &'static str,
    measure: Measure,
    target: f64,
) -> Goal {
    Goal { case, title, against, measure, target }
}

const PLAIN: Subject = ("plain", "Plain backup");
const TAR: Subject = ("tar", "Tar backup");
const DISCARDED: Subject = ("client-blackhole", "Backup, discarded");
const REPLAY: Subject = ("replay", "Backup, replayed from memory");
const GZIP: Subject = ("gzip", "Client gzip, mixed data");
const LZ4: Subject = ("lz4", "Client lz4, mixed data");
const ZSTD: Subject = ("zstd", "Client zstd, mixed data");
const WRITE: Subject = ("dio-writer", "dio-writer alone");
const EXTRACT: Subject = ("extract", "astreamer extracting");
const DELTA: Subject = ("delta", "`--delta`, 1% changed, 100 MB/s");

const SINGLE_STREAM: &str = "our single stream";
const STOCK: &str = "`pg_basebackup`";
const STOCK_DISCARDING: &str = "`pg_basebackup` to `/dev/null`";
const LIMIT: &str = "the slower of `fio` and discarding";
const URING: &str = "the same with io_uring";
const SMALL_ARCHIVE: &str = "the same in a small archive";
const PGBACKREST: &str = "pgBackRest";
const ASYNCHRONOUS: &str = "pgBackRest, asynchronous";
const TOKIO_POSTGRES: &str = "tokio-postgres `copy_out`";

#[rustfmt::skip]
pub const ALL: &[Goal] = &[
    goal(PLAIN, STOCK, Speed(Peer), 2.2),
    goal(PLAIN, STOCK, Cpu(Peer), 1.0 / 7.0),
    goal(PLAIN, LIMIT, SpeedOfSlower([Disk, Discarded]), 0.9),
    goal(("plain", "Plain, io_uring refused"), URING, VariantSpeed, 0.9),
    goal(PLAIN, "its size", Cached, 0.02),
    goal(TAR, STOCK, Speed(Peer), 2.2),
    goal(TAR, STOCK, Cpu(Peer), 1.0 / 7.0),
    goal(TAR, LIMIT, SpeedOfSlower([Disk, Discarded]), 0.9),
    goal(("tar", "Tar, io_uring refused"), URING, VariantSpeed, 0.9),
    goal(TAR, "its size", Cached, 0.02),
    goal(DISCARDED, STOCK_DISCARDING, Speed(Peer), 1.25),
    goal(DISCARDED, STOCK_DISCARDING, Cpu(Peer), 0.2),
    goal(REPLAY, "a bare read loop", Speed(Peer), 0.85),
    goal(REPLAY, "that loop with a low-water mark", Speed(SecondPeer), 0.85),
    goal(("small-files", "Many files of 8 KiB"), STOCK, Speed(Peer), 1.5),
    goal(("sql-discarded", "`-j 2`, discarded"), SINGLE_STREAM, Speed(Peer), 1.5),
    goal(("sql-tls", "`-j 2` over TLS, discarded"), SINGLE_STREAM, Speed(Peer), 1.3),
    goal(("sql-capped", "`-j 8`, each connection capped"), STOCK, Speed(Peer), 7.0),
    goal(("sql-small-files", "`-j 4`, small files, 20 ms away"), STOCK, Speed(Peer), 1.0),
    goal(DELTA, "the cluster's size", Transferred, 0.05),
    goal(DELTA, STOCK, Speed(Peer), 8.0),
    goal(GZIP, STOCK, Speed(Peer), 4.0),
    goal(GZIP, STOCK, Size, 1.05),
    goal(LZ4, STOCK, Speed(Peer), 1.5),
    goal(LZ4, STOCK, Size, 1.05),
    goal(ZSTD, STOCK, Speed(Peer), 1.5),
    goal(ZSTD, "`pg_basebackup` with workers", Speed(SecondPeer), 1.0),
    goal(ZSTD, STOCK, Size, 1.05),
    goal(("combine-xfs", "Combine on XFS, `--no-check`"), "`pg_combinebackup`, faster mode", SpeedOfFaster([Peer, SecondPeer]), 10.0),
    goal(("combine-ext4", "Combine on ext4, `--no-check`"), "`pg_combinebackup --copy`", Speed(Peer), 2.0),
    goal(("copy-small", "pgwire-copy, small rows"), TOKIO_POSTGRES, Cpu(Peer), 0.5),
    goal(("copy-large", "pgwire-copy, large rows"), TOKIO_POSTGRES, Cpu(Peer), 0.5),
    goal(WRITE, "`fio`", Speed(Disk), 0.95),
    goal(WRITE, "`std::fs::File`", Cpu(Peer), 0.25),
    goal(EXTRACT, "GNU tar", Speed(Peer), 1.5),
    goal(EXTRACT, "the tar crate", Speed(SecondPeer), 1.5),
    goal(("repo-backup", "`repo backup`"), PGBACKREST, Speed(Peer), 3.0),
    goal(("repo-backup", "`repo backup`"), PGBACKREST, Size, 1.05),
    goal(("repo-restore", "`repo restore`"), PGBACKREST, Speed(Peer), 2.5),
    goal(("repo-restore", "`repo restore`"), "`fio`", Speed(Disk), 0.9),
    goal(("repo-restore-bucket", "`repo restore` from a bucket"), PGBACKREST, Speed(Peer), 2.5),
    goal(("repo-delta", "`repo restore --delta`"), PGBACKREST, Speed(Peer), 2.0),
    goal(("repo-delta", "`repo restore --delta`"), "the cluster's size", Transferred, 0.05),
    goal(("repo-verify", "`repo verify`"), PGBACKREST, Speed(Peer), 3.0),
    goal(("repo-backup-mixed", "`repo backup`, mixed data"), PGBACKREST, Speed(Peer), 3.0),
    goal(("repo-backup-mixed", "`repo backup`, mixed data"), PGBACKREST, Size, 1.05),
    goal(("repo-restore-mixed", "`repo restore`, mixed data"), PGBACKREST, Speed(Peer), 2.5),
    goal(("repo-restore-mixed", "`repo restore`, mixed data"), "`fio`", Speed(Disk), 0.9),
    goal(("repo-restore-bucket-mixed", "`repo restore` from a bucket, mixed data"), PGBACKREST, Speed(Peer), 2.5),
    goal(("repo-delta-mixed", "`repo restore --delta`, mixed data"), PGBACKREST, Speed(Peer), 2.0),
    goal(("repo-delta-mixed", "`repo restore --delta`, mixed data"), "the cluster's size", Transferred, 0.05),
    goal(("repo-verify-mixed", "`repo verify`, mixed data"), PGBACKREST, Speed(Peer), 3.0),
    goal(("wal-push", "One `wal-push`"), PGBACKREST, Speed(Peer), 2.0),
    goal(("wal-push", "`wal-push` after 100,000 segments"), SMALL_ARCHIVE, VariantSpeed, 0.9),
    goal(("wal-get", "One `wal-get`"), PGBACKREST, Speed(Peer), 2.0),
    goal(("wal-get", "`wal-get` after 100,000 segments"), SMALL_ARCHIVE, VariantSpeed, 0.9),
    goal(("wal-backlog", "A backlog of WAL to a bucket"), ASYNCHRONOUS, SpeedOfFaster([Peer, SecondPeer]), 1.5),
    goal(("wal-recovery", "Recovery from a bucket"), ASYNCHRONOUS, SpeedOfFaster([Peer, SecondPeer]), 1.5),
];

#[cfg(test)]
mod tests {
    use crate::cases;

    #[test]
    fn every_goal_names_a_case() {
        for goal in super::ALL {
            assert!(cases::ALL.iter().any(|case| case.name == goal.case), "{}", goal.case);
        }
    }
}
