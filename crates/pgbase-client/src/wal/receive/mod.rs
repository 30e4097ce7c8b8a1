//! Keeps a directory filled with a server's WAL, for point-in-time recovery.

mod directory;
mod existing;
mod partial;
mod report;
mod resume;
mod session;
mod sink;
mod stored;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use astreamer::{Codec, Compression, ErrorKind};
use pgbase_core::{CancelToken, Context, Event, Result, Task};
use pgbase_format::Lsn;

use crate::replication::quote_slot;
use crate::{ClientError, Config};
use directory::WalDirectory;
pub use report::{WalDirectoryError, WalEvent, WalReport};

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

/// Streams a server's WAL into a directory, under the names that `pg_receivewal` uses.
///
/// It starts where the directory's WAL ends, or else where the slot is, or else at the server's
/// current segment. It follows timeline switches, and connects again when the connection is lost.
/// Each connection must prove that it continues the directory's WAL, or the run fails.
/// A slow disk holds the stream back without losing the connection.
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
    config: Config,
    directory: PathBuf,
    context: Context,
    on_wal_event: Option<Box<WalObserver>>,
    slot: Option<String>,
    compression: Option<Compression>,
    sync: WalSync,
    status_interval: Option<Duration>,
    stop_after: Option<Lsn>,
    reconnect: bool,
    check: bool,
}

impl ReceiveWal {
    /// Describes a run into `directory`, which must exist. Nothing is opened yet.
    pub fn new(config: Config, directory: impl Into<PathBuf>) -> Self {
        Self {
            config,
            directory: directory.into(),
            context: Context::new(),
            on_wal_event: None,
            slot: None,
            compression: None,
            sync: WalSync::default(),
            status_interval: Some(Duration::from_secs(10)),
            stop_after: None,
            reconnect: true,
            check: true,
        }
    }

    /// Streams through this existing [slot](crate::ReplicationSlot), so that the server keeps WAL
    /// until it is synced here.
    pub fn slot(self, name: impl Into<String>) -> Self {
        Self { slot: Some(name.into()), ..self }
    }

    /// Compresses each segment, with gzip or lz4. A bad setting fails the run, not this call.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Sets when WAL is synced.
    pub fn sync(self, sync: WalSync) -> Self {
        Self { sync, ..self }
    }

    /// Sets the time between status messages, which is ten seconds by default. With `None`, they
    /// are sent only as needed.
    pub fn status_interval(self, status_interval: Option<Duration>) -> Self {
        Self { status_interval, ..self }
    }

    /// Ends the run once the byte at `lsn` has arrived, which on an idle server may take a while.
    pub fn stop_after(self, lsn: Lsn) -> Self {
        Self { stop_after: Some(lsn), ..self }
    }

    /// Sets whether a lost connection is made again, as it is by default, to any of the settings'
    /// hosts. Each attempt that fails is a warning, and the pauses grow to five seconds.
    pub fn reconnect(self, reconnect: bool) -> Self {
        Self { reconnect, ..self }
    }

    /// Stores WAL without checking it. By default a record that fails its CRC ends the run, and is
    /// neither stored nor acknowledged.
    pub fn skip_checks(self, skip: bool) -> Self {
        Self { check: !skip, ..self }
    }

    /// Sets the function that receives notices and warnings. It is called from several of the run's
    /// threads at once, which wait for it. It must not panic or wait for the run.
    pub fn observer(self, observer: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        Self { context: self.context.with_observer(observer), ..self }
    }

    /// Sets the function that is told of streams and finished files. It is called as the
    /// observer is.
    pub fn on_wal_event(self, observer: impl Fn(WalEvent<'_>) + Send + Sync + 'static) -> Self {
        Self { on_wal_event: Some(Box::new(observer)), ..self }
    }

    /// Makes `cancel` end the run. That is its usual end, and not an error.
    pub fn cancel_token(self, cancel: &CancelToken) -> Self {
        Self { context: self.context.with_cancel_token(cancel), ..self }
    }

    /// Receives WAL, blocking until the run is cancelled or has enough, and all is synced. Needs
    /// no runtime.
    ///
    /// Fails with a [`WalDirectoryError`], with [`Error::Io`](pgbase_core::Error::Io) if a write or sync does, at damaged
    /// WAL, or with a [`ClientError`]: if the first connection cannot be made or cannot stream, if the
    /// server has removed WAL that is needed, or if the connection is lost and is not to be made again.
    pub fn run(self) -> Result<WalReport> {
        self.slot.as_deref().map(quote_slot).transpose()?;
        if let Some(compression) = &self.compression {
            if !matches!(compression.codec(), Codec::Gzip | Codec::Lz4) {
                return Err(ClientError::refused_as(
                    ErrorKind::Unsupported,
                    format_args!(
                        "WAL cannot be compressed with {}; use gzip or lz4",
                        compression.codec()
                    ),
                ));
            }
            compression.validate()?;
        }
        let directory = WalDirectory::claim(&self.directory, self.sync, &self.context)?;
        session::run(&self, directory)
    }

    /// Starts [`run`](Self::run) on a thread of its own, and returns it as a future. Does not block.
    pub fn spawn(self) -> Task<WalReport> {
        Task::spawn(self.context.cancel_token().clone(), move || self.run())
    }

    fn emit(&self, event: WalEvent<'_>) {
        if let Some(observer) = &self.on_wal_event {
            observer(event);
        }
    }
}

impl fmt::Debug for ReceiveWal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveWal")
            .field("directory", &self.directory)
            .field("slot", &self.slot)
            .field("compression", &self.compression)
            .field("sync", &self.sync)
            .finish_non_exhaustive()
    }
}
