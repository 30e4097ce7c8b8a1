//! What a server's `restore_command` does: fetches one file, and those that will be asked for next.

use std::fs::{self, DirBuilder};
use std::num::NonZeroUsize;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use astreamer::Owner;
use pgbase_core::{CancelToken, Error, Result, workers};
use pgbase_format::{WalSegment, WalSegmentSize};

use super::get::recovering_wal_directory;
use super::origin::Origin;
use super::{Fetched, LazyRepository, WalFile, beside, file};
use crate::Repository;

const DEFAULT_AHEAD_BYTES: u64 = 256 << 20;
const MAX_WINDOW: u64 = 64;
/// While a server reads on in order, each round fetches this many times more than the one before.
const GROWTH: u64 = 4;
const FETCHES: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// Does as [`Repository::get_wal`] for a server in recovery, which asks for one file at a time.
///
/// Once that server reads segments in order, a call fetches several side by side, and the calls for
/// those then return at once. They wait among the server's temporary files, or in `pg_wal` if that is
/// on another file system. Only whole segments are kept, for one repository and one run of the server.
/// They go at the first request that they cannot serve, such as the one for a history file that comes
/// before every promotion. No thread outlives a call.
#[derive(Debug)]
#[must_use = "nothing is fetched until this is run"]
pub struct RestoreCommand<'a> {
    repository: LazyRepository<'a>,
    ahead_bytes: u64,
}

impl<'a> RestoreCommand<'a> {
    /// Describes one call.
    pub fn new(repository: impl Into<LazyRepository<'a>>) -> Self {
        Self { repository: repository.into(), ahead_bytes: DEFAULT_AHEAD_BYTES }
    }

    /// Sets how many bytes of segments one call may fetch, which is 256 MiB by default. With 0, only
    /// the file that was asked for is fetched.
    pub fn fetch_ahead(self, bytes: u64) -> Self {
        Self { ahead_bytes: bytes, ..self }
    }

    /// Writes the file called `name` to `destination`.
    pub fn run(self, name: &str, destination: &Path, cancel: &CancelToken) -> Result<Fetched> {
        let unsized_file = WalFile::parse_unsized(name)?;
        // No server runs as root, which would clear the cache wherever its owner's links lead.
        let wal_directory = recovering_wal_directory(destination);
        let Some(wal_directory) = wal_directory.filter(|it| !Owner::is_root_in_anothers(it)) else {
            return self.repository.open()?.get_wal(name, destination, cancel);
        };
        let cache = Cache::new(wal_directory, self.repository.address());
        if !self.repository.is_nearby() && cache.take(name, destination) {
            return Ok(Fetched::Whole);
        }
        let repository = self.repository.open().inspect_err(|_| cache.clear())?;
        let is_still_archived = || repository.has_wal(unsized_file, cancel).unwrap_or(false);
        if cache.path(name).exists() && is_still_archived() && cache.take(name, destination) {
            return Ok(Fetched::Whole);
        }
        let round = cache.expected_from(name).and_then(|it| it.within(self.ahead_bytes));
        cache.clear();
        let WalFile::Segment(_) = unsized_file else {
            return repository.get_wal(name, destination, cancel);
        };
        // The round does not wait for the origin, and is of no use if that has changed.
        let fill = || {
            if let Some(round) = round {
                cache.fill(&repository, round, cancel);
            }
            Ok(())
        };
        let found = beside(|| repository.wal_origin(cancel), fill);
        let (origin, ()) = found.inspect_err(|_| cache.clear())?;
        if origin != round.map(|it| it.origin) {
            cache.clear();
        }
        let Some(origin) = origin else { return Ok(Fetched::Absent) };
        let Some(segment) = WalSegment::parse(name.as_bytes(), origin.segment_size) else {
            return repository.get_wal(name, destination, cancel);
        };

        let fetched = if cache.take(name, destination) {
            Fetched::Whole
        } else {
            // This says why, and has the room that the others may have taken from it.
            cache.clear();
            repository.get_segment(origin, segment, destination, cancel)?
        };
        let done = Round { origin, first: segment, count: round.map_or(1, |it| it.count) };
        if fetched == Fetched::Whole
            && let Some(next) = done.following().within(self.ahead_bytes)
        {
            cache.expect(next);
        }
        Ok(fetched)
    }
}

/// Consecutive segments that one call fetches side by side.
#[derive(Clone, Copy)]
struct Round {
    origin: Origin,
    first: WalSegment,
    count: u64,
}

impl Round {
    /// As much of it as fits in `bytes`, if that is more than one segment.
    fn within(self, bytes: u64) -> Option<Self> {
        let count = self.count.min(bytes / self.first.size().bytes()).min(MAX_WINDOW);
        (count > 1).then_some(Self { count, ..self })
    }

    fn segments(self) -> impl Iterator<Item = WalSegment> {
        std::iter::successors(Some(self.first), |it| Some(file::next(*it)))
            .take(self.count as usize)
    }

    fn following(self) -> Self {
        let last = self.segments().last().unwrap_or(self.first);
        Self { first: file::next(last), count: self.count * GROWTH, ..self }
    }
}

/// Segments that were fetched ahead. Losing it costs only time, so nothing here can fail.
struct Cache {
    directory: PathBuf,
    /// Stands for the repository and the server's run. Files are not synced, so none may be used
    /// after a crash.
    key: String,
}

impl Cache {
    fn new(wal_directory: &Path, address: blake3::Hash) -> Self {
        // These lines have the server's process, its directory and the time of its start.
        let lock_file =
            fs::read(wal_directory.with_file_name("postmaster.pid")).unwrap_or_default();
        let run: Vec<_> = lock_file.split_inclusive(|byte| *byte == b'\n').take(3).collect();
        let key = blake3::keyed_hash(address.as_bytes(), &run.concat());
        // A server that stops at its target asks for nothing more, but its next start removes its
        // temporary files. Segments must be on the file system of `pg_wal` to be moved there.
        let tables = wal_directory.with_file_name("base");
        let device = |path: &Path| fs::metadata(path).map(|metadata| metadata.dev()).ok();
        let directory = if device(&tables) == device(wal_directory) {
            tables.join("pgsql_tmp/pgsql_tmp_pgbase_fetched")
        } else {
            wal_directory.join("pgbase_fetched")
        };
        Self { directory, key: key.to_hex()[..32].into() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{name}.{}", self.key))
    }

    fn create(&self) {
        for directory in self.directory.parent().into_iter().chain([&*self.directory]) {
            let _ = DirBuilder::new().mode(0o750).create(directory);
        }
    }

    fn clear(&self) {
        let _ = fs::remove_dir_all(&self.directory);
    }

    fn take(&self, name: &str, destination: &Path) -> bool {
        fs::rename(self.path(name), destination).is_ok()
    }

    /// Notes what to fetch if the first of `round` is the next segment that is not here.
    fn expect(&self, round: Round) {
        self.create();
        let Round { origin, first, count } = round;
        let (cluster, size) = (origin.system_identifier, origin.segment_size.bytes());
        let _ = fs::write(self.path("next"), format!("{first} {count} {cluster} {size}"));
    }

    /// The round that was noted, if it begins with the segment called `name`.
    fn expected_from(&self, name: &str) -> Option<Round> {
        let note = fs::read_to_string(self.path("next")).ok()?;
        let mut words = note.strip_prefix(name)?.split_whitespace();
        let mut number = || words.next()?.parse::<u64>().ok();
        let (count, system_identifier) = (number()?, number()?);
        let segment_size = WalSegmentSize::new(number()?).ok()?;
        let first = WalSegment::parse(name.as_bytes(), segment_size)?;
        Some(Round { origin: Origin { system_identifier, segment_size }, first, count })
    }

    /// Fetches what it can of `round`, and gives up if the first segment cannot be had.
    fn fill(&self, repository: &Repository, round: Round, cancel: &CancelToken) {
        self.create();
        let (origin, cancel) = (round.origin, cancel.child());
        let fetch = |(): &mut (), segment: WalSegment| {
            let path = self.path(&segment.to_string());
            let outcome = repository.get_whole_segment(
                origin,
                segment,
                &path,
                NonZeroUsize::MIN,
                true,
                &cancel,
            );
            if segment == round.first && !matches!(outcome, Ok(true)) {
                return Err(Error::Cancelled);
            }
            Ok(())
        };
        let _ = workers::for_each(FETCHES, &cancel, round.segments(), || (), fetch);
    }
}
