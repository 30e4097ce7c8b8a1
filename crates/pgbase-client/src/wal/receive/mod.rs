//! Keeps a directory or another sink filled with a server's WAL, for point-in-time recovery.

mod directory;
mod feeder;
mod report;
mod session;
mod sink;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use astreamer::{Compression, ErrorKind, lock};
use pgbase_core::{CancelToken, Context, Event, Result, Task};
use pgbase_format::Lsn;

use crate::replication::quote_slot;
use crate::{ClientError, Config};
pub use directory::DirectoryWalSink;
pub use report::{WalDirectoryError, WalEvent, WalReport};
pub use sink::{WalResume, WalServer, WalSink, WalStart};

/// When received WAL is synced to stable storage.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum WalSync {
    /// At the end of each segment, at each status interval, when the server asks for a status, and
    /// when the connection or the run ends.
    #[default]
    Periodic,
    /// As soon as it is written, and the server is told at once, as a synchronous standby must.
    Immediate,
    /// Never. A slot is still advanced, so a crash of this machine can lose WAL for good.
    Never,
}

type WalObserver = dyn Fn(WalEvent<'_>) + Send + Sync;

/// Streams a server's WAL into a directory, under the names that `pg_receivewal` uses, or into any
/// [`WalSink`].
///
/// It starts where the sink's WAL ends, or else where the slot is, or else at the server's
/// current segment. It follows timeline switches, and connects again when the connection is lost.
/// Each connection must prove that it continues the sink's WAL, or the run fails.
/// A slow sink holds the stream back without losing the connection.
///
/// ```no_run
/// use pgbase_client::{ReceiveWal, WalSync};
///
/// let task = ReceiveWal::new("host=db user=replicator".parse()?, "/archive")
///     .slot("archive")
///     .sync(WalSync::Immediate)
///     .spawn();
/// // Later:
/// task.cancel_token().cancel();
/// println!("stored up to {:?}", task.join()?.end_lsn());
/// # Ok::<(), pgbase_core::Error>(())
/// ```
#[must_use = "nothing is received until this is run or spawned"]
pub struct ReceiveWal {
    destination: Destination,
    compression: Option<Compression>,
    options: Options,
}

enum Destination {
    Directory(PathBuf),
    /// The mutex only keeps a description shareable between threads.
    Sink(Mutex<Box<dyn WalSink>>),
}

/// What all threads of a run share.
struct Options {
    config: Config,
    context: Context,
    on_wal_event: Option<Box<WalObserver>>,
    slot: Option<String>,
    sync: WalSync,
    status_interval: Option<Duration>,
    start_at: Option<Lsn>,
    stop_after: Option<Lsn>,
    reconnect: bool,
    check: bool,
}

impl ReceiveWal {
    /// Describes a run into `directory`, which must exist. Nothing is opened yet.
    pub fn new(config: Config, directory: impl Into<PathBuf>) -> Self {
        Self::to(config, Destination::Directory(directory.into()))
    }

    /// Describes a run into `sink`.
    pub fn with_sink(config: Config, sink: impl WalSink + 'static) -> Self {
        Self::to(config, Destination::Sink(Mutex::new(Box::new(sink))))
    }

    fn to(config: Config, destination: Destination) -> Self {
        let options = Options {
            config,
            context: Context::new(),
            on_wal_event: None,
            slot: None,
            sync: WalSync::default(),
            status_interval: Some(Duration::from_secs(10)),
            start_at: None,
            stop_after: None,
            reconnect: true,
            check: true,
        };
        Self { destination, compression: None, options }
    }

    /// Streams through this existing [slot](crate::ReplicationSlot), so that the server keeps WAL
    /// until it is synced here.
    pub fn slot(mut self, name: impl Into<String>) -> Self {
        self.options.slot = Some(name.into());
        self
    }

    /// Compresses each segment of a directory. A bad setting fails the run, not this call.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Sets when WAL is synced.
    pub fn sync(mut self, sync: WalSync) -> Self {
        self.options.sync = sync;
        self
    }

    /// Sets the time between status messages, which is ten seconds by default. With `None`, they
    /// are sent only as needed.
    pub fn status_interval(mut self, status_interval: Option<Duration>) -> Self {
        self.options.status_interval = status_interval;
        self
    }

    /// Starts with the segment that holds `lsn`, whatever the sink or the slot has. WAL that the sink
    /// has already is compared and kept. If this leaves a gap, that is a warning.
    pub fn start_at(mut self, lsn: Lsn) -> Self {
        self.options.start_at = Some(lsn);
        self
    }

    /// Ends the run once the byte at `lsn` has arrived, which on an idle server may take a while.
    pub fn stop_after(mut self, lsn: Lsn) -> Self {
        self.options.stop_after = Some(lsn);
        self
    }

    /// Sets whether a lost connection is made again, as it is by default, to any of the settings'
    /// hosts. Each attempt that fails is a warning, and the pauses grow to five seconds.
    pub fn reconnect(mut self, reconnect: bool) -> Self {
        self.options.reconnect = reconnect;
        self
    }

    /// Stores WAL without checking it. By default a record that fails its CRC ends the run, and is
    /// neither stored nor acknowledged.
    pub fn skip_checks(mut self, skip: bool) -> Self {
        self.options.check = !skip;
        self
    }

    /// Sets the function that receives notices and warnings. It is called from several of the run's
    /// threads at once, which wait for it. It must not panic or wait for the run.
    pub fn observer(mut self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        self.options.context = self.options.context.with_observer(observer);
        self
    }

    /// Sets the function that is told of streams, positions and finished files. It is called as the
    /// observer is.
    pub fn on_wal_event(mut self, observer: impl Fn(WalEvent<'_>) + Send + Sync + 'static) -> Self {
        self.options.on_wal_event = Some(Box::new(observer));
        self
    }

    /// Makes `cancel` end the run. That is its usual end, and not an error.
    pub fn cancel_token(mut self, cancel: &CancelToken) -> Self {
        self.options.context = self.options.context.with_cancel_token(cancel);
        self
    }

    /// Receives WAL, blocking until the run is cancelled or has enough, and all is synced. Needs
    /// no runtime.
    ///
    /// Fails with a [`WalDirectoryError`], with [`Error::Io`](pgbase_core::Error::Io) if a write or sync does, at damaged
    /// WAL, or with a [`ClientError`]: if the first connection cannot be made or cannot stream, if the
    /// server has removed WAL that is needed, or if the connection is lost and is not to be made again.
    pub fn run(self) -> Result<WalReport> {
        self.options.slot.as_deref().map(quote_slot).transpose()?;
        let mut sink = match (self.destination, self.compression) {
            (Destination::Sink(sink), None) => {
                sink.into_inner().unwrap_or_else(PoisonError::into_inner)
            }
            (Destination::Sink(sink), Some(_)) => {
                let problem = format!("{:?} chooses its own compression", lock(&sink).location());
                return Err(ClientError::refused_as(ErrorKind::Unsupported, problem));
            }
            (Destination::Directory(path), None) => Box::new(DirectoryWalSink::new(path)),
            (Destination::Directory(path), Some(compression)) => {
                Box::new(DirectoryWalSink::new(path).compression(compression))
            }
        };
        session::run(&self.options, &mut *sink)
    }

    /// Starts [`run`](Self::run) on a thread of its own, and returns it as a future. Does not block.
    pub fn spawn(self) -> Task<WalReport> {
        Task::spawn(self.options.context.cancel_token().clone(), move || self.run())
    }
}

impl Options {
    fn emit(&self, event: WalEvent<'_>) {
        if let Some(observer) = &self.on_wal_event {
            observer(event);
        }
    }
}

impl fmt::Debug for ReceiveWal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = match &self.destination {
            Destination::Directory(path) => path.to_string_lossy().into_owned(),
            Destination::Sink(sink) => lock(sink).location(),
        };
        f.debug_struct("ReceiveWal")
            .field("location", &location)
            .field("slot", &self.options.slot)
            .field("compression", &self.compression)
            .field("sync", &self.options.sync)
            .finish_non_exhaustive()
    }
}
