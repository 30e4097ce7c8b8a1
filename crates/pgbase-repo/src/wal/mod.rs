//! The WAL archive.

mod archive_command;
mod batch;
mod decode;
mod delete;
mod encode;
mod ending;
mod error;
mod file;
mod frames;
mod gap;
mod get;
mod history;
mod index;
mod lazy;
mod listing;
mod origin;
mod push;
mod receipt;
mod restore_command;
mod sink;
mod stale;
mod verify;

pub use archive_command::ArchiveCommand;
pub use error::WalArchiveError;
pub use file::WalFile;
pub use get::Fetched;
pub use lazy::LazyRepository;
pub use listing::{ArchivedFile, WalListing};
pub use push::Pushed;
pub use restore_command::RestoreCommand;
pub use sink::RepositoryWalSink;
pub use verify::{WalArchiveProblem, WalVerification};

use std::sync::Mutex;
use std::thread;

use astreamer::lock;
use pgbase_core::{CancelToken, Error, ErrorKind, Result};
use pgbase_storage::{RangeReader, Storage};

/// The prefix of all the archive's objects.
const WAL: &str = "wal/";

/// Opens an object, or gives `None` if it is surely absent.
fn open(
    storage: &dyn Storage,
    name: &str,
    length: u64,
    cancel: &CancelToken,
) -> Result<Option<RangeReader>> {
    match storage.read(name, 0..length, cancel) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        reader => reader.map(Some),
    }
}

/// Makes an empty object, whose name says all, unless it is there.
fn mark(storage: &dyn Storage, name: &str, cancel: &CancelToken) -> Result<()> {
    match crate::object::write(storage, name, &[], cancel) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}

/// Runs `request` on a thread of its own beside `work`, so that a storage's delay passes meanwhile.
fn beside<A: Send, B>(
    request: impl FnOnce() -> Result<A> + Send,
    work: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    let request = Mutex::new(Some(request));
    let ask = || lock(&request).take().map_or(Err(Error::AlreadyFailed), |request| request());
    thread::scope(|scope| {
        let thread = thread::Builder::new().name("pgbase-request".into()).spawn_scoped(scope, ask);
        let result = work();
        let answer = match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            // A recovery must not stop for want of a thread that only saves time.
            Err(_) => ask(),
        };
        result.and_then(|result| Ok((answer?, result)))
    })
}
