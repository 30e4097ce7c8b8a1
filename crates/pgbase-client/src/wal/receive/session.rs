//! The side that talks to the server: which stream to start, and when to connect again.

use std::panic::resume_unwind;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use pgbase_core::{CancelToken, Context, Error, Result};
use pgbase_format::{Lsn, WalSegmentSize};

use super::directory::WalDirectory;
use super::feed::Feed;
use super::handover::Handover;
use super::resume::{Resumption, Start, require_timeline};
use super::store::Store;
use super::{ReceiveWal, WalDirectoryError, WalReport};
use crate::wal::backup::or_cancel;
use crate::wal::continuity::Discontinuity;
use crate::wal::follow::{Follower, Position};
use crate::wal::server_wal::{ServerWal, is_removed_wal};
use crate::wal::slot;
use crate::{ClientError, Connection, Mode};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How long the server has, once the run is to end, to take the last status and let go of the slot.
const GOODBYE_TIME: Duration = Duration::from_secs(2);

struct Server {
    connection: Connection,
    wal: ServerWal,
}

impl Server {
    fn reach(options: &ReceiveWal, context: &Context) -> Result<Self> {
        let mut connection = Connection::open(&options.config, Mode::Replication, context)?;
        connection.require_supported_version()?;
        let wal = ServerWal::ask(&mut connection)?;
        Ok(Self { connection, wal })
    }
}

/// Runs a function when it is dropped, which a panic does too.
struct Finally<F: Fn()>(F);

impl<F: Fn()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    name: &str,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    let thread = thread::Builder::new().name(name.into()).spawn_scoped(scope, work);
    thread.map_err(|cause| Error::io("start a thread", cause))
}

pub(super) fn run(options: &ReceiveWal, mut directory: WalDirectory) -> Result<WalReport> {
    // The connection outlasts the order to stop, so it has a token of its own.
    let stop = options.context.cancel_token();
    let hang_up = CancelToken::new();
    let wire_context = options.context.clone().with_cancel_token(&hang_up);
    let mut report = WalReport::default();
    let outcome = thread::scope(|scope| {
        let _release_threads = Finally(|| {
            stop.cancel();
            hang_up.cancel();
        });
        spawn(scope, "pgbase-wal-stop", || {
            let _until_stopped = stop.sleep(Duration::MAX);
            let _or_until_done = hang_up.sleep(GOODBYE_TIME);
            hang_up.cancel();
        })?;
        receive(options, &mut directory, &wire_context, &mut report)
    });
    match outcome {
        Ok(()) | Err(Error::Cancelled) => Ok(report),
        Err(error) => Err(error),
    }
}

/// Why a stream ended, unless the run fails.
enum Ending {
    /// The run has enough, and the connection is still in its copy.
    Enough,
    /// The server has removed the segment that holds this position.
    Removed(Position, Error),
    /// What is in memory cannot show that a new connection continues the WAL. The files must.
    Unproven,
    /// A new connection differs here from the last. The files show whether that was acknowledged.
    Differs(Lsn),
}

struct Session<'a> {
    options: &'a ReceiveWal,
    wire_context: &'a Context,
    system_identifier: u64,
    segment_size: WalSegmentSize,
    pause: Duration,
    /// Whether no WAL has arrived yet and no connection was lost.
    is_first: bool,
}

fn receive(
    options: &ReceiveWal,
    directory: &mut WalDirectory,
    wire_context: &Context,
    report: &mut WalReport,
) -> Result<()> {
    let context = &options.context;
    let mut server = Server::reach(options, wire_context)?;
    let segment_size = server.connection.wal_segment_size()?;
    if server.connection.has_group_access()? {
        directory.file_mode = 0o640;
    }
    let mut resumption = match Resumption::find(directory, &server.wal, segment_size, context)? {
        Some(resumption) => resumption,
        None => {
            let Server { connection, wal } = &mut server;
            let held = match &options.slot {
                Some(slot) => slot::position(connection, slot, wal, segment_size)?,
                None => None,
            };
            let Position { timeline, lsn } = held.unwrap_or(wal.end);
            let start = Position::segment_start(timeline, lsn, segment_size);
            Resumption::afresh(start, wal, segment_size)
        }
    };
    let mut session = Session {
        options,
        wire_context,
        system_identifier: server.wal.system_identifier,
        segment_size,
        pause: FIRST_PAUSE,
        is_first: true,
    };
    while let Some(mut start) = resumption.starts.pop_front() {
        let (began, defective) = (start.position, start.defective.take());
        let ending;
        (ending, server) = session.stream(server, directory, start, resumption.stored, report)?;
        let differs_at = match ending {
            Ending::Enough => break,
            Ending::Removed(needed, error) => {
                if resumption.starts.front().is_none_or(|next| next.position <= needed) {
                    return Err(error);
                }
                if let Some(path) = defective {
                    context.warn(format_args!(
                        "the server no longer has the WAL that {path:?} lacks, so recovery cannot \
                         pass that file; take a new backup"
                    ));
                }
                continue;
            }
            Ending::Unproven => None,
            Ending::Differs(lsn) => Some(lsn),
        };
        let wal = &server.wal;
        let found = Resumption::find(directory, wal, segment_size, context)?;
        // Finished files may have been moved away, and the stream must still leave no gap.
        resumption = match (found, report.end, differs_at) {
            (Some(resumption), ..) => resumption,
            (None, Some(_), Some(lsn)) => return Err(session.diverged(lsn)),
            (None, Some((timeline, lsn)), None) => {
                let start = Position::segment_start(timeline, lsn, segment_size);
                Resumption::afresh(start, wal, segment_size)
            }
            (None, None, _) => Resumption::afresh(began, wal, segment_size),
        };
    }
    Ok(())
}

impl Session<'_> {
    /// Receives from `start` on, and returns once all that arrived is synced.
    fn stream(
        &mut self,
        server: Server,
        directory: &mut WalDirectory,
        start: Start,
        stored: Option<Position>,
        report: &mut WalReport,
    ) -> Result<(Ending, Server)> {
        let (options, size) = (self.options, self.segment_size);
        let handover = &Handover::default();
        if stored.is_some() {
            // A server that has nothing more to send cannot shut down until it hears this.
            handover.note_written(Some(start.position));
        }
        let feed = Feed { options, handover, stored };
        let mut follower = Follower::new(feed, start.position, size, options.status_interval);
        follower.prove_continuity(start.seam);
        if options.check {
            follower.check_wal_of(self.system_identifier);
        }
        let store = Store::new(options, handover, directory, size);
        let (followed, progress) = thread::scope(|scope| {
            let storing = spawn(scope, "pgbase-wal-sink", move || {
                let _refuse_more = Finally(|| handover.close());
                or_cancel(options.context.cancel_token(), || store.run())
            })?;
            let release_the_store = Finally(|| handover.close());
            let followed = self.keep_following(server, &mut follower, handover);
            drop(release_the_store);
            let progress = storing.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            Result::<_>::Ok((followed, progress))
        })?;
        report.segments += progress.segments;
        report.end = report.end.max(progress.end).max(stored.map(|it| (it.timeline, it.lsn)));
        let (ending, mut server) = followed?;
        if let Ending::Enough = ending {
            // All is stored, so nothing is lost if the server does not hear this.
            drop(follower.stop(&mut server.connection));
        }
        Ok((ending, server))
    }

    /// Streams over one connection after another.
    fn keep_following(
        &mut self,
        mut server: Server,
        follower: &mut Follower<Feed<'_>>,
        handover: &Handover,
    ) -> Result<(Ending, Server)> {
        let ending = loop {
            let before = follower.position();
            let slot = self.options.slot.as_deref();
            let Err(error) = follower.follow(&mut server.connection, slot) else {
                break Ending::Enough;
            };
            if follower.position() != before {
                (self.pause, self.is_first) = (FIRST_PAUSE, false);
            }
            match error.downcast_ref() {
                Some(Discontinuity::Seam(lsn)) => return Err(self.diverged(*lsn)),
                Some(Discontinuity::Overlap(lsn)) => {
                    let lsn = *lsn;
                    // This connection is still in its copy.
                    if let Err(error) = follower.stop(&mut server.connection) {
                        server = self.reconnect(server, error, follower.position())?;
                    }
                    break Ending::Differs(lsn);
                }
                None if !is_removed_wal(&error) => {}
                None if follower.is_in_overlap() => break Ending::Unproven,
                None => break Ending::Removed(follower.position(), error),
            }
            handover.want_sync();
            let ours = follower.position();
            server = self.reconnect(server, error, ours)?;
            // A standby that had received less than we had forks behind us when it is promoted.
            let fork = server.wal.fork_from(ours.timeline);
            if fork.is_some_and(|fork| fork.lsn < ours.lsn) || !follower.ask_for_overlap() {
                break Ending::Unproven;
            }
        };
        Ok((ending, server))
    }

    /// After `error`, waits for a server that has the timeline of `ours`.
    fn reconnect(&mut self, lost: Server, mut error: Error, ours: Position) -> Result<Server> {
        let (options, context) = (self.options, &self.options.context);
        // Its session may still hold the slot.
        drop(lost);
        loop {
            context.cancel_token().check()?;
            if !options.reconnect || !is_worth_retrying(&error, self.is_first) {
                return Err(error);
            }
            let seconds = self.pause.as_secs_f64();
            context.warn(format_args!("{error}\ndisconnected; waiting {seconds} s to try again"));
            context.cancel_token().sleep(self.pause)?;
            (self.pause, self.is_first) = ((self.pause * 2).min(LONGEST_PAUSE), false);
            match self.reach_same_cluster(ours.timeline) {
                Ok(server) => return Ok(server),
                Err(next) => error = next,
            }
        }
    }

    fn reach_same_cluster(&self, timeline: u32) -> Result<Server> {
        let server = Server::reach(self.options, self.wire_context)?;
        let (expected, actual) = (self.system_identifier, server.wal.system_identifier);
        if actual != expected {
            let path = self.options.directory.clone();
            return Err(WalDirectoryError::OtherCluster { path, expected, actual }.into());
        }
        require_timeline(&server.wal, timeline)?;
        Ok(server)
    }

    fn diverged(&self, lsn: Lsn) -> Error {
        WalDirectoryError::Diverged { path: self.options.directory.clone(), lsn }.into()
    }
}

/// A refusal at the start means wrong settings. Later, it is part of a failover more often than
/// not: a standby lags, or lacks the slot as yet.
fn is_worth_retrying(error: &Error, is_first: bool) -> bool {
    match error.downcast_ref::<ClientError>() {
        None | Some(ClientError::Config(_)) => false,
        Some(error) => error.is_transient() || !is_first,
    }
}
