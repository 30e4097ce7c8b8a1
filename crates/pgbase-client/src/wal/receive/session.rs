//! One run of [`ReceiveWal`](super::ReceiveWal): which server to use, and where each of its streams starts.

use std::time::{Duration, Instant};

use pgbase_core::{CancelToken, Context, Error, ErrorKind, Result};
use pgbase_format::{Lsn, WalSegment, WalSegmentSize};

use super::feeder::Feeder;
use super::{
    Options, WalDirectoryError, WalEvent, WalReport, WalResume, WalServer, WalSink, WalStart,
    WalSync,
};
use crate::wal::server::Server;
use crate::wal::slot;
use crate::wal::stream::{
    Backoff, Discontinuity, End, Position, Queue, Retries, Retry, Stopped, Stream, StreamOwner,
    StreamState,
};
use crate::wal::threads::{self, OnDrop};
use crate::{ClientError, Connection, Mode};

const QUEUE_BYTES: usize = 8 << 20;
/// How long the server has, once the run is to end, to take the last status and let go of the slot.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the sink has, from then on, to store what it holds.
const SINK_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn run(options: &Options, sink: &mut dyn WalSink) -> Result<WalReport> {
    // The connection and the sink outlast the order to stop, so they have tokens of their own.
    let stop = options.context.cancel_token();
    let (hang_up, give_up) = (CancelToken::new(), CancelToken::new());
    let wire_context = options.context.clone().with_cancel_token(&hang_up);
    sink.open(&options.context.clone().with_cancel_token(&give_up), options.sync)?;
    let mut is_sink_overdue = false;
    let end_after_stop = || {
        let _until_stopped = stop.sleep(Duration::MAX);
        let _or_until_done = hang_up.sleep(CLOSE_TIMEOUT);
        hang_up.cancel();
        is_sink_overdue = give_up.sleep(SINK_TIMEOUT - CLOSE_TIMEOUT).is_ok();
        give_up.cancel();
        Ok(())
    };
    let mut report = WalReport::default();
    let outcome = threads::join("pgbase-wal-stop", stop, end_after_stop, || {
        let _end_that_thread = OnDrop(|| {
            stop.cancel();
            hang_up.cancel();
            give_up.cancel();
        });
        receive(options, sink, &wire_context, &mut report)
    });
    match outcome {
        Err(Error::Cancelled) if is_sink_overdue => {
            let problem = format!(
                "{:?} did not take the last WAL within {SINK_TIMEOUT:?} of the stop, so that WAL \
                 was not acknowledged",
                sink.location()
            );
            Err(Error::new(ErrorKind::Transient, problem))
        }
        Ok(()) | Err(Error::Cancelled) => Ok(report),
        Err(error) => Err(error),
    }
}

fn connect(options: &Options, context: &Context) -> Result<Server> {
    let connection = Connection::open(&options.config, Mode::Replication, context)?;
    connection.require_supported_version()?;
    Server::identify(connection)
}

fn receive(
    options: &Options,
    sink: &mut dyn WalSink,
    wire_context: &Context,
    report: &mut WalReport,
) -> Result<()> {
    let mut server = connect(options, wire_context)?;
    let size = server.connection.wal_segment_size()?;
    let intervals = [options.status_interval, sink.max_sync_interval()];
    let mut session = Session {
        options,
        wire_context,
        location: sink.location(),
        status_interval: intervals.into_iter().flatten().min(),
        system_identifier: server.system_identifier,
        segment_size: size,
        has_group_access: server.connection.has_group_access()?,
    };
    let mut plan = session.first_plan(sink, &mut server)?;
    let mut retries =
        Retries::new(if options.reconnect { Backoff::Forever } else { Backoff::Never });
    while let Some(start) = plan.starts.pop_front() {
        let mut start = follow_fork(start, &server, size)?;
        let (began, warning) = (start.position, start.warning.take());
        let feeder = Feeder::new(options, sink, report, size, began, plan.stored);
        let (stopped, reached) = session.stream(server, start, feeder, &mut retries)?;
        let Some(obstacle) = stopped.obstacle else { break };
        server = stopped.server;

        let Some(discontinuity) = obstacle.downcast_ref::<Discontinuity>() else {
            // The server has removed the segment, but a later start may still leave no gap.
            if plan.starts.front().is_none_or(|next| next.position <= reached) {
                return Err(obstacle);
            }
            if let Some(warning) = warning {
                options.context.warn(warning);
            }
            continue;
        };
        // What the sink has shows whether the new connection continues what was acknowledged.
        let found = session.resume(sink, &server)?;
        if let Discontinuity::Overlap(lsn) = *discontinuity {
            let differing = Position::segment_start(reached.timeline, lsn, size);
            let mut starts = found.iter().flat_map(|plan| &plan.starts);
            let is_compared = starts.any(|start| start.is_compared && start.position == differing);
            let was_stored = report.end.is_some_and(|end| end > (differing.timeline, lsn));
            if !is_compared && (was_stored || (found.is_none() && report.end.is_some())) {
                return Err(session.diverged(lsn));
            }
        }
        // Finished files may have been moved away, and the stream must still leave no gap.
        let end = report.end.map_or(began, |(timeline, lsn)| Position { timeline, lsn });
        plan = found.unwrap_or_else(|| WalResume::afresh(end, size));
    }
    Ok(())
}

/// Fails unless `timeline` is the server's or leads to it.
pub(super) fn require_timeline(server: &Server, timeline: u32) -> Result<()> {
    if timeline == server.end.timeline || server.fork_from(timeline).is_some() {
        return Ok(());
    }
    Err(ClientError::refused(format_args!(
        "the WAL received so far is on timeline {timeline}, which is not in the history of the \
         server's timeline {}",
        server.end.timeline
    )))
}

/// Moves a start that lies beyond the end of its timeline to where the next one begins.
fn follow_fork(start: WalStart, server: &Server, size: WalSegmentSize) -> Result<WalStart> {
    require_timeline(server, start.position.timeline)?;
    Ok(match server.fork_from(start.position.timeline) {
        Some(fork) if fork.lsn < start.position.lsn => {
            WalStart::at(WalSegment::containing(fork.timeline, fork.lsn, size))
        }
        _ => start,
    })
}

struct Session<'a> {
    options: &'a Options,
    wire_context: &'a Context,
    /// The sink's.
    location: String,
    status_interval: Option<Duration>,
    system_identifier: u64,
    segment_size: WalSegmentSize,
    has_group_access: bool,
}

impl Session<'_> {
    fn resume(&self, sink: &mut dyn WalSink, server: &Server) -> Result<Option<WalResume>> {
        let Self { segment_size, has_group_access, .. } = *self;
        let cancel = self.options.context.cancel_token();
        sink.resume(&WalServer { server, segment_size, has_group_access, cancel })
    }

    /// Starts where the user says, or the sink, or the slot, or else where the server is.
    fn first_plan(&self, sink: &mut dyn WalSink, server: &mut Server) -> Result<WalResume> {
        let (options, size) = (self.options, self.segment_size);
        let found = self.resume(sink, server)?;
        if let Some(lsn) = options.start_at {
            let start = server.segment_start(lsn, size);
            let stored = found.and_then(|plan| plan.stored);
            if let Some(stored) = stored.filter(|stored| stored.lsn < start.lsn) {
                options.context.warn(format_args!(
                    "{:?} has whole segments only up to {}, so starting at {} leaves a gap that \
                     recovery cannot pass; take a new backup",
                    self.location, stored.lsn, start.lsn
                ));
            }
            return Ok(WalResume { stored, ..WalResume::afresh(start, size) });
        }
        let held = match (found, &options.slot) {
            (Some(plan), _) => return Ok(plan),
            (None, Some(slot)) => slot::position(server, slot, size)?,
            (None, None) => None,
        };
        Ok(WalResume::afresh(held.unwrap_or(server.end), size))
    }

    /// Streams from `start` on. Returns once all that arrived is synced, with the position reached.
    fn stream(
        &mut self,
        server: Server,
        start: WalStart,
        sink: Feeder<'_>,
        retries: &mut Retries,
    ) -> Result<(Stopped, Position)> {
        let (options, size) = (self.options, self.segment_size);
        let (interval, stall_timeout) = (self.status_interval, server.connection.stall_timeout());
        let mut state =
            StreamState::new(start.position, size, interval, stall_timeout, Instant::now());
        state.prove_continuity(start.boundary);
        if options.check {
            state.validate_records(self.system_identifier);
        }
        let queue = &Queue::new(QUEUE_BYTES);
        let mut stream = Stream { state, retries, queue, owner: self };
        let outcome =
            queue.with_sink(sink, options.context.cancel_token(), || stream.run(Ok(server)));
        let mut stopped = outcome.map_err(|error| match error.downcast_ref() {
            Some(Discontinuity::Boundary(lsn)) => stream.owner.diverged(*lsn),
            _ => error,
        })?;
        if stopped.obstacle.is_none() {
            // All is stored, so nothing is lost if the server does not hear this.
            drop(stream.close(&mut stopped.server.connection));
        }
        Ok((stopped, stream.state.position()))
    }

    fn diverged(&self, lsn: Lsn) -> Error {
        WalDirectoryError::Diverged { path: self.location.clone().into(), lsn }.into()
    }
}

impl StreamOwner for Session<'_> {
    fn slot(&self) -> Option<&str> {
        self.options.slot.as_deref()
    }

    fn end(&self) -> End {
        if self.options.context.cancel_token().is_cancelled() {
            return End::Now;
        }
        self.options.stop_after.map_or(End::Unknown, End::After)
    }

    fn reconnect(&mut self, cause: &Error, retry: Retry, position: Position) -> Result<Server> {
        let (context, seconds) = (&self.options.context, retry.pause.as_secs_f64());
        context.warn(format_args!("{cause}\ndisconnected; waiting {seconds} s to try again"));
        context.cancel_token().sleep(retry.pause)?;
        let server = connect(self.options, self.wire_context)?;
        let (expected, actual) = (self.system_identifier, server.system_identifier);
        if actual != expected {
            let path = self.location.clone().into();
            return Err(WalDirectoryError::OtherCluster { path, expected, actual }.into());
        }
        require_timeline(&server, position.timeline)?;
        Ok(server)
    }

    fn on_start(&self, Position { timeline, lsn }: Position) {
        self.options.emit(WalEvent::Streaming { timeline, start: lsn });
    }

    fn is_synchronous(&self) -> bool {
        self.options.sync == WalSync::Immediate
    }
}
