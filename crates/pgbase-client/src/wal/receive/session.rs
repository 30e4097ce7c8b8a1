//! The side that talks to the server: where to start, what to report, and when to connect again.

use std::panic::resume_unwind;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use pgbase_core::{CancelToken, Context, Error, Result};
use pgbase_format::{Lsn, TimelineHistory, WalSegmentSize};

use super::directory::WalDirectory;
use super::handover::Handover;
use super::store::Store;
use super::{ReceiveWal, WalDirectoryError, WalEvent, WalReport, WalSync, resume};
use crate::wal::follow::{Consumer, Follower, Item, Position};
use crate::wal::slot;
use crate::{ClientError, Connection, Mode};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How long the server has, once the run is to end, to take the last status and let go of the slot.
const GOODBYE_TIME: Duration = Duration::from_secs(2);
/// How long the connection goes unattended while a commit waits for a slow sync.
const SYNC_PATIENCE: Duration = Duration::from_millis(100);
/// The SQLSTATE for WAL that the server has removed.
const UNDEFINED_FILE: &str = "58P01";

/// What never changes about a cluster.
pub(super) struct Cluster {
    pub system_identifier: u64,
    pub segment_size: WalSegmentSize,
}

struct Server {
    connection: Connection,
    system_identifier: u64,
    position: Position,
}

impl Server {
    fn reach(options: &ReceiveWal, context: &Context) -> Result<Self> {
        let mut connection = Connection::open(&options.config, Mode::Replication, context)?;
        connection.require_supported_version()?;
        let row = connection.query_one("IDENTIFY_SYSTEM")?;
        let position = Position { timeline: row.get(1)?, lsn: row.get(2)? };
        Ok(Self { connection, system_identifier: row.get(0)?, position })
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

pub(super) fn run(options: &ReceiveWal, directory: WalDirectory) -> Result<WalReport> {
    // The connection outlasts the order to stop, so it has a token of its own.
    let stop = options.context.cancel_token();
    let hang_up = CancelToken::new();
    let wire_context = options.context.clone().with_cancel_token(&hang_up);
    let handover = Handover::default();
    let outcome = thread::scope(|scope| {
        let _release_threads = Finally(|| {
            handover.close();
            stop.cancel();
            hang_up.cancel();
        });
        spawn(scope, "pgbase-wal-stop", || {
            let _until_stopped = stop.sleep(Duration::MAX);
            let _or_until_done = hang_up.sleep(GOODBYE_TIME);
            hang_up.cancel();
        })?;
        receive(scope, options, directory, &handover, &wire_context)
    });
    match outcome {
        // Stopped before there was anything to store.
        Err(Error::Cancelled) => Ok(WalReport::default()),
        outcome => outcome,
    }
}

fn receive<'scope, 'env>(
    scope: &'scope Scope<'scope, 'env>,
    options: &'env ReceiveWal,
    mut directory: WalDirectory,
    handover: &'env Handover,
    wire_context: &Context,
) -> Result<WalReport> {
    let stop = options.context.cancel_token();
    let mut server = Server::reach(options, wire_context)?;
    let segment_size = server.connection.wal_segment_size()?;
    let cluster = Cluster { system_identifier: server.system_identifier, segment_size };
    if server.connection.has_group_access()? {
        directory.file_mode = 0o640;
    }
    let stored = resume::find_end(&mut directory, &cluster, &options.context)?;
    let from = match (stored, &options.slot) {
        (None, Some(slot)) => slot::position(&mut server.connection, slot)?,
        _ => stored,
    };
    let Position { timeline, lsn } = from.unwrap_or(server.position);
    let start = Position::segment_start(timeline, lsn, segment_size);

    let store = Store::new(options, handover, directory, segment_size, stored);
    let storing = spawn(scope, "pgbase-wal-sink", move || {
        let _end_the_run = Finally(|| {
            handover.close();
            stop.cancel();
        });
        store.run()
    })?;
    let feed = Feed { options, handover };
    let mut follower = Follower::new(feed, start, segment_size, options.status_interval);
    if options.check {
        follower.check_wal_of(cluster.system_identifier);
    }
    let followed = keep_following(&mut follower, server, &cluster, feed, wire_context);
    handover.close();
    let report = storing.join().unwrap_or_else(|panic| resume_unwind(panic))?;
    match followed {
        // All is stored, so nothing is lost if the server does not hear this.
        Ok(mut connection) => drop(follower.stop(&mut connection)),
        Err(Error::Cancelled) => {}
        Err(error) => return Err(error),
    }
    Ok(report)
}

/// Streams over one connection after another. Gives the last, which is still in its copy.
fn keep_following(
    follower: &mut Follower<Feed<'_>>,
    first: Server,
    cluster: &Cluster,
    Feed { options, handover }: Feed<'_>,
    wire_context: &Context,
) -> Result<Connection> {
    let stop = options.context.cancel_token();
    let (mut server, mut pause, mut is_first) = (Ok(first), FIRST_PAUSE, true);
    loop {
        let before = follower.position();
        let error = match server.and_then(|server| follow(follower, server, cluster, options)) {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        stop.check()?;
        if follower.position() != before {
            (pause, is_first) = (FIRST_PAUSE, false);
        }
        if !options.reconnect || !is_worth_retrying(&error, is_first) {
            return Err(error);
        }
        handover.want_sync();
        let seconds = pause.as_secs_f64();
        options
            .context
            .warn(format_args!("{error}\ndisconnected; waiting {seconds} s to try again"));
        stop.sleep(pause)?;
        (pause, is_first) = ((pause * 2).min(LONGEST_PAUSE), false);
        server = Server::reach(options, wire_context);
    }
}

/// A refusal at the start means wrong settings. Later, it is part of a failover more often than
/// not: a standby lags, or lacks the slot as yet. Only WAL that is gone never comes back.
fn is_worth_retrying(error: &Error, is_first: bool) -> bool {
    match error.downcast_ref::<ClientError>() {
        None | Some(ClientError::Config(_)) => false,
        Some(ClientError::Server(error)) if error.code() == UNDEFINED_FILE => false,
        Some(error) => error.is_transient() || !is_first,
    }
}

fn follow(
    follower: &mut Follower<Feed<'_>>,
    mut server: Server,
    cluster: &Cluster,
    options: &ReceiveWal,
) -> Result<Connection> {
    if server.system_identifier != cluster.system_identifier {
        let (expected, found) = (cluster.system_identifier, server.system_identifier);
        let path = options.directory.clone();
        return Err(WalDirectoryError::OtherCluster { path, expected, actual: found }.into());
    }
    let ours = follower.position();
    if let Some(Position { timeline, lsn }) = fork_behind(&mut server, ours)? {
        options.context.warn(format_args!(
            "the server left timeline {} at {lsn}, but WAL up to {} was received on it; \
             keeping that, and going on with timeline {timeline}",
            ours.timeline, ours.lsn
        ));
        follower.switch_timeline(&server.connection, timeline, lsn)?;
    }
    follower.follow(&mut server.connection, options.slot.as_deref())?;
    Ok(server.connection)
}

/// The timeline that the server switched to, and where, if that was before `ours`. A standby that
/// had received less than we had does so when it is promoted.
fn fork_behind(server: &mut Server, ours: Position) -> Result<Option<Position>> {
    let newest = server.position.timeline;
    if newest <= ours.timeline {
        return Ok(None);
    }
    let history = TimelineHistory::parse(newest, &server.connection.timeline_history(newest)?);
    let history = history.map_err(ClientError::protocol)?;
    let mut from_ours = history.ancestors().iter().skip_while(|it| it.timeline != ours.timeline);
    let fork = from_ours.next().filter(|fork| fork.end < ours.lsn);
    let timeline = from_ours.next().map_or(newest, |child| child.timeline);
    Ok(fork.map(|fork| Position { timeline, lsn: fork.end }))
}

#[derive(Clone, Copy)]
struct Feed<'a> {
    options: &'a ReceiveWal,
    handover: &'a Handover,
}

impl Consumer for Feed<'_> {
    fn offer(&mut self, item: Item) -> Result<Option<Item>> {
        self.handover.offer(item)
    }

    fn progress(&self, next: Position) -> (Lsn, Lsn) {
        // What an earlier timeline holds past the switch says nothing about this one.
        let [written, synced] = self.handover.progress().map(|position| {
            position.filter(|it| it.timeline == next.timeline).map_or(Lsn(0), |it| it.lsn)
        });
        // A flush position lets the server choose this client as its synchronous standby.
        let is_wanted = self.options.slot.is_some() || self.options.sync == WalSync::Immediate;
        (written, if is_wanted { synced } else { Lsn(0) })
    }

    fn has_enough(&self, next: Position) -> bool {
        self.options.context.cancel_token().is_cancelled()
            || self.options.stop_after.is_some_and(|last| next.lsn > last)
    }

    fn began(&self, Position { timeline, lsn }: Position) {
        self.options.emit(WalEvent::Streaming { timeline, start: lsn });
    }

    fn want_sync(&self) {
        self.handover.want_sync();
    }

    fn caught_up(&self, next: Position) {
        if self.options.sync == WalSync::Immediate {
            self.handover.await_sync(next, SYNC_PATIENCE);
        }
    }
}
