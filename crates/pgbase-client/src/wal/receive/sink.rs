//! The trait through which received WAL is stored.

use std::collections::VecDeque;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use pgbase_core::{CancelToken, Context, Result};
use pgbase_format::{TimelineHistory, WalSegment, WalSegmentSize};

use super::WalSync;
use crate::WalPosition;
use crate::wal::server::Server;
use crate::wal::stream::BoundaryCheck;

/// A place for the WAL that [`ReceiveWal`](crate::ReceiveWal) streams. The server is told only of
/// WAL that a sink has called durable, so a slot keeps all the rest.
///
/// After [`open`](Self::open) and [`resume`](Self::resume) come streams. Each begins at a segment's
/// start, has no gaps, and ends with [`close`](Self::close). So a stream repeats what the sink has of
/// its first segment, and perhaps whole segments too. `resume` may be called again between streams.
///
/// Any call may block: the connection is kept alive meanwhile. An error ends the run, and no call
/// follows it.
pub trait WalSink: Send {
    /// What messages call it, such as its directory or URL. Holds no secret.
    fn location(&self) -> String;

    /// Prepares for a run, before the server is asked for anything.
    ///
    /// `context` takes warnings. A run usually ends by being cancelled, and the sink must then still
    /// store what it has. So the token of `context` is set only 30 seconds later.
    fn open(&mut self, context: &Context, sync: WalSync) -> Result<()>;

    /// Says where to go on, or gives `None` if it has no WAL. Fails if it holds another cluster's.
    fn resume(&mut self, server: &WalServer<'_>) -> Result<Option<WalResume>>;

    /// Makes a timeline's history file durable, before any WAL of that timeline comes. Gives its
    /// name, unless it was there already. Fails if it has other contents for that timeline.
    fn history(&mut self, timeline: u32, contents: &[u8]) -> Result<Option<PathBuf>>;

    /// Takes the next bytes of `segment`.
    fn write(&mut self, segment: WalSegment, bytes: &[u8]) -> Result<()>;

    /// Makes `segment` durable, after its last byte. Gives its name, unless it was there already.
    fn end_segment(&mut self, segment: WalSegment) -> Result<Option<PathBuf>>;

    /// Makes the unfinished segment durable if it can, and says whether all that was written now is.
    /// A sink that stores only whole segments gives `false`.
    fn sync(&mut self) -> Result<bool>;

    /// Does as [`sync`](Self::sync), and leaves the segment unfinished, because the stream or its
    /// timeline has ended.
    fn close(&mut self) -> Result<bool>;

    /// Whether written bytes may be only in this process's memory until the next sync. If not, the
    /// server is told that they are written, which is what `synchronous_commit = remote_write` awaits.
    fn holds_bytes_back(&self) -> bool {
        true
    }

    /// The longest time between syncs, whatever the run's status interval.
    fn max_sync_interval(&self) -> Option<Duration> {
        None
    }
}

/// The server whose WAL a [`WalSink`] is about to get.
pub struct WalServer<'a> {
    pub(super) server: &'a Server,
    pub(super) segment_size: WalSegmentSize,
    pub(super) has_group_access: bool,
    pub(super) cancel: &'a CancelToken,
}

impl WalServer<'_> {
    /// Its cluster.
    pub fn system_identifier(&self) -> u64 {
        self.server.system_identifier
    }

    /// The size of its segments.
    pub fn segment_size(&self) -> WalSegmentSize {
        self.segment_size
    }

    /// Its timeline, and those that led to it.
    pub fn history(&self) -> &TimelineHistory {
        &self.server.history
    }

    /// Where its history leaves `timeline`, and for which, if it does.
    pub fn fork_from(&self, timeline: u32) -> Option<WalPosition> {
        self.server.fork_from(timeline)
    }

    /// Whether its cluster's group may read its files.
    pub fn has_group_access(&self) -> bool {
        self.has_group_access
    }

    /// The run's own token, for a sink that waits while it has nothing to store yet.
    pub fn cancel_token(&self) -> &CancelToken {
        self.cancel
    }
}

/// A segment at which a stream may start.
#[must_use]
pub struct WalStart {
    pub(super) position: WalPosition,
    pub(super) is_compared: bool,
    pub(super) boundary: Option<BoundaryCheck>,
    pub(super) warning: Option<String>,
}

impl WalStart {
    /// The start of `segment`.
    pub fn at(segment: WalSegment) -> Self {
        let position = WalPosition { timeline: segment.timeline(), lsn: segment.start() };
        Self { position, is_compared: false, boundary: None, warning: None }
    }

    /// The start of a `segment` of which the sink has WAL. The sink compares that with the stream, and
    /// fails if they differ. So it notices a server with another past, as one started from an older
    /// backup has.
    pub fn comparing(segment: WalSegment) -> Self {
        Self { is_compared: true, ..Self::at(segment) }
    }

    /// Fails the run unless the stream continues the records of the `previous` segment, whose whole
    /// contents are `bytes`.
    pub fn after(self, previous: WalSegment, bytes: &[u8]) -> Self {
        Self { boundary: Some(BoundaryCheck::after(previous, bytes)), ..self }
    }

    /// Warns the user if the server has removed this segment, so that a later start is taken.
    pub fn warn_if_removed(self, warning: impl Into<String>) -> Self {
        Self { warning: Some(warning.into()), ..self }
    }
}

/// Where a [`WalSink`] goes on. A start beyond the point at which the server left its timeline is
/// moved to the next timeline.
#[derive(Debug)]
#[must_use]
pub struct WalResume {
    pub(super) starts: VecDeque<WalStart>,
    /// The segment boundary up to which the sink has its WAL.
    pub(super) stored: Option<WalPosition>,
}

impl WalResume {
    /// At the start of `segment`, which is the first that the sink does not have whole.
    pub fn at(segment: WalSegment) -> Self {
        Self::new([], WalStart::at(segment))
    }

    /// At the first of the `earlier` segments that the server still has, or else at `last`, up to
    /// which the sink has all WAL.
    pub fn new(earlier: impl IntoIterator<Item = WalStart>, last: WalStart) -> Self {
        let stored = Some(last.position);
        Self { starts: earlier.into_iter().chain([last]).collect(), stored }
    }

    /// In the segment that holds `position`, for a sink that has nothing to compare.
    pub(super) fn afresh(position: WalPosition, size: WalSegmentSize) -> Self {
        let segment = WalSegment::containing(position.timeline, position.lsn, size);
        Self { stored: None, ..Self::at(segment) }
    }
}

impl fmt::Debug for WalServer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WalServer").field("end", &self.server.end).finish_non_exhaustive()
    }
}

impl fmt::Debug for WalStart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WalStart").field("position", &self.position).finish_non_exhaustive()
    }
}
