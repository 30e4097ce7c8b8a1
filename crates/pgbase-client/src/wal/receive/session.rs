//! One run of [`ReceiveWal`]: which server to use, and where each of its streams starts.

use std::time::{Duration, Instant};

use pgbase_core::{CancelToken, Context, Error, Result};
use pgbase_format::{Lsn, WalSegment, WalSegmentSize};

use super::directory::WalDirectory;
use super::resume::{ResumePlan, Start, require_timeline};
use super::sink::DirectorySink;
use super::stored::StoredFile;
use super::{ReceiveWal, WalDirectoryError, WalEvent, WalReport, WalSync};
use crate::wal::server::Server;
use crate::wal::slot;
use crate::wal::stream::{
    Backoff, Discontinuity, End, Position, Queue, Retries, Retry, Stopped, Stream, StreamOwner,
    StreamState,
};
use crate::wal::threads::{self, OnDrop};
use crate::{Connection, Mode};

const QUEUE_BYTES: usize = 8 << 20;
/// How long the server has, once the run is to end, to take the last status and let go of the slot.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn run(options: &ReceiveWal, mut directory: WalDirectory) -> Result<WalReport> {
    // The connection outlasts the order to stop, so it has a token of its own.
    let stop = options.context.cancel_token();
    let hang_up = CancelToken::new();
    let wire_context = options.context.clone().with_cancel_token(&hang_up);
    let hang_up_after_stop = || {
        let _until_stopped = stop.sleep(Duration::MAX);
        let _or_until_done = hang_up.sleep(CLOSE_TIMEOUT);
        hang_up.cancel();
        Ok(())
    };
    let mut report = WalReport::default();
    let outcome = threads::join("pgbase-wal-stop", stop, hang_up_after_stop, || {
        let _end_that_thread = OnDrop(|| {
            stop.cancel();
            hang_up.cancel();
        });
        receive(options, &mut directory, &wire_context, &mut report)
    });
    match outcome {
        Ok(()) | Err(Error::Cancelled) => Ok(report),
        Err(error) => Err(error),
    }
}

fn connect(options: &ReceiveWal, context: &Context) -> Result<Server> {
    let connection = Connection::open(&options.config, Mode::Replication, context)?;
    connection.require_supported_version()?;
    Server::identify(connection)
}

fn receive(
    options: &ReceiveWal,
    directory: &mut WalDirectory,
    wire_context: &Context,
    report: &mut WalReport,
) -> Result<()> {
    let context = &options.context;
    let mut server = connect(options, wire_context)?;
    let size = server.connection.wal_segment_size()?;
    if server.connection.has_group_access()? {
        directory.file_mode = 0o640;
    }
    let mut plan = match ResumePlan::find(directory, &server, size, context)? {
        Some(plan) => plan,
        None => {
            let held = match &options.slot {
                Some(slot) => slot::position(&mut server, slot, size)?,
                None => None,
            };
            let Position { timeline, lsn } = held.unwrap_or(server.end);
            ResumePlan::afresh(Position::segment_start(timeline, lsn, size), &server, size)
        }
    };
    let system_identifier = server.system_identifier;
    let mut session = Session { options, wire_context, system_identifier, segment_size: size };
    let mut retries =
        Retries::new(if options.reconnect { Backoff::Forever } else { Backoff::Never });
    while let Some(mut start) = plan.starts.pop_front() {
        let (began, defective) = (start.position, start.defective.take());
        let sink = DirectorySink::new(options, directory, report, size, began, plan.stored);
        let (stopped, reached) = session.stream(server, start, sink, &mut retries)?;
        let Some(obstacle) = stopped.obstacle else { break };
        server = stopped.server;

        let Some(discontinuity) = obstacle.downcast_ref::<Discontinuity>() else {
            // The server has removed the segment, but a later start may still leave no gap.
            if plan.starts.front().is_none_or(|next| next.position <= reached) {
                return Err(obstacle);
            }
            if let Some(path) = defective {
                context.warn(format_args!(
                    "the server no longer has the WAL that {path:?} lacks, so recovery cannot \
                     pass that file; take a new backup"
                ));
            }
            continue;
        };
        if let Discontinuity::Overlap(lsn) = *discontinuity
            && report.end.is_some_and(|end| end > (reached.timeline, lsn))
            && StoredFile::all(directory, WalSegment::containing(reached.timeline, lsn, size))?
                .is_empty()
        {
            // The WAL that differs was stored, and its file is no longer here to be compared.
            return Err(session.diverged(lsn));
        }
        // The files show whether the new connection continues what was acknowledged.
        let found = ResumePlan::find(directory, &server, size, context)?;
        // Finished files may have been moved away, and the stream must still leave no gap.
        plan = match (found, report.end, discontinuity) {
            (Some(plan), ..) => plan,
            (None, Some(_), Discontinuity::Overlap(lsn)) => return Err(session.diverged(*lsn)),
            (None, Some((timeline, lsn)), _) => {
                ResumePlan::afresh(Position::segment_start(timeline, lsn, size), &server, size)
            }
            (None, None, _) => ResumePlan::afresh(began, &server, size),
        };
    }
    Ok(())
}

struct Session<'a> {
    options: &'a ReceiveWal,
    wire_context: &'a Context,
    system_identifier: u64,
    segment_size: WalSegmentSize,
}

impl Session<'_> {
    /// Streams from `start` on. Returns once all that arrived is synced, with the position reached.
    fn stream(
        &mut self,
        server: Server,
        start: Start,
        sink: DirectorySink<'_>,
        retries: &mut Retries,
    ) -> Result<(Stopped, Position)> {
        let (options, size) = (self.options, self.segment_size);
        let (interval, stall_timeout) =
            (options.status_interval, server.connection.stall_timeout());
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
        WalDirectoryError::Diverged { path: self.options.directory.clone(), lsn }.into()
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
            let path = self.options.directory.clone();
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
