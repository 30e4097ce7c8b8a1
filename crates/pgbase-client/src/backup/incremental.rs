//! Gives the server the manifest of the backup that an incremental one builds on.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Instant;

use pgbase_core::{CancelToken, DirectoryStore, Error, Result, Store, names};
use pgbase_format::WalRange;
use pgbase_format::manifest::{self, FileEntry, Summary};
use pgwire_copy::encode;

use crate::connection::Reply;
use crate::{ClientError, Connection, summaries};

/// How many stall timeouts the answer to an upload may take.
const DRAINING_TIMEOUTS: u32 = 15;

/// The manifest of the backup that an incremental one builds on.
///
/// The path of a manifest, or of a backup's directory, converts into one. Making one opens nothing.
pub struct PriorManifest(Origin);

enum Origin {
    Path(PathBuf),
    Store(Box<dyn Store>),
    Reader(Box<dyn Read + Send>),
}

impl PriorManifest {
    /// The manifest of the backup in `store`. For an encrypted backup, give the store **without** its
    /// `AgeStore`: the manifest's readable outline is used, so that no secret key is needed.
    pub fn in_store(store: impl Store + 'static) -> Self {
        Self(Origin::Store(Box::new(store)))
    }

    /// The manifest that `reader` yields.
    pub fn from_reader(reader: impl Read + Send + 'static) -> Self {
        Self(Origin::Reader(Box::new(reader)))
    }

    /// Shows `on_file` each file, and returns the WAL that the backup needed. Blocks.
    ///
    /// Fails with a [`ClientError`] if the manifest is damaged or of another cluster than
    /// `system_identifier`, or if the server behind `connection` makes no WAL summaries.
    #[doc(hidden)]
    pub fn read(
        self,
        connection: &mut Connection,
        system_identifier: u64,
        on_file: impl FnMut(&FileEntry) -> pgbase_format::Result<()>,
    ) -> Result<Vec<WalRange>> {
        let (manifest, name) = self.open(connection)?;
        accept(manifest::read(manifest, on_file), &name, system_identifier)
    }

    /// The manifest's bytes, and what to call it in messages.
    fn open(self, connection: &mut Connection) -> Result<(Box<dyn Read + Send>, String)> {
        connection.require_version(17, "an incremental backup", "take a full backup")?;
        if connection.show("summarize_wal")? != "on" {
            return Err(ClientError::refused(
                "an incremental backup needs WAL summaries, but summarize_wal is off; \
                 set summarize_wal = on, reload the server, and take a new full backup",
            ));
        }
        let cancel = connection.wire.context().cancel_token();
        match self.0 {
            Origin::Reader(reader) => Ok((reader, "the prior manifest".into())),
            Origin::Store(store) => open_in(&*store, cancel),
            Origin::Path(path) if path.is_dir() => open_in(&DirectoryStore::new(path), cancel),
            Origin::Path(path) => match File::open(&path) {
                Ok(file) => Ok((Box::new(file), format!("the manifest {path:?}"))),
                Err(cause) => Err(Error::file("open the prior manifest", path, cause)),
            },
        }
    }

    /// Parses the manifest as it goes up, to explain a misfit better than the server would.
    pub(super) fn upload(
        self,
        connection: &mut Connection,
        system_identifier: u64,
    ) -> Result<Vec<WalRange>> {
        let (manifest, name) = self.open(connection)?;
        connection.send_command(b"UPLOAD_MANIFEST")?;
        match connection.wire.reply()? {
            Reply::CopyIn => {}
            reply => return Err(reply.unexpected("a request for the manifest")),
        }
        let mut uploader = Uploader { manifest, connection, message: Vec::new(), failure: None };
        let summary = manifest::read(&mut uploader, |_| Ok::<(), pgbase_format::Error>(()));
        uploader.failure.map_or(Ok(()), Err)?;
        let ranges = accept(summary, &name, system_identifier)?;
        let mut done = Vec::new();
        encode::done(&mut done);
        connection.wire.send(&done)?;
        // Megabytes may still be on their way over a slow link, which would look like a stall.
        let patience = connection.stall_timeout().and_then(|it| it.checked_mul(DRAINING_TIMEOUTS));
        connection.wire.set_deadline(patience.and_then(|it| Instant::now().checked_add(it)));
        connection.rows_until(b'Z')?;
        connection.wire.set_deadline(None);
        Ok(ranges)
    }
}

impl From<PathBuf> for PriorManifest {
    fn from(path: PathBuf) -> Self {
        Self(Origin::Path(path))
    }
}

impl From<String> for PriorManifest {
    fn from(path: String) -> Self {
        PathBuf::from(path).into()
    }
}

impl<P: AsRef<Path> + ?Sized> From<&P> for PriorManifest {
    fn from(path: &P) -> Self {
        path.as_ref().to_owned().into()
    }
}

impl fmt::Debug for PriorManifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Origin::Path(path) => f.debug_tuple("PriorManifest").field(path).finish(),
            Origin::Store(store) => {
                f.debug_tuple("PriorManifest").field(&store.location()).finish()
            }
            Origin::Reader(_) => f.debug_tuple("PriorManifest").finish_non_exhaustive(),
        }
    }
}

/// The manifest in `store`, or its outline if it is encrypted, and what to call it in messages.
fn open_in(store: &dyn Store, cancel: &CancelToken) -> Result<(Box<dyn Read + Send>, String)> {
    let (stored, location) = (store.list(cancel)?, store.location());
    let has = |suffix| stored.contains(&format!("{}{suffix}", names::MANIFEST));
    let name = if has("") {
        names::MANIFEST
    } else if has(names::ENCRYPTED_SUFFIX) {
        names::MANIFEST_OUTLINE
    } else {
        return Err(ClientError::refused(format_args!(
            "{location:?} holds no {}: it is not a finished backup with a manifest",
            names::MANIFEST
        )));
    };
    Ok((store.open(name, cancel)?, format!("the manifest {:?}", Path::new(&location).join(name))))
}

fn accept(
    summary: pgbase_format::Result<Summary>,
    name: &str,
    system_identifier: u64,
) -> Result<Vec<WalRange>> {
    let summary = summary
        .map_err(|cause| ClientError::refused(format_args!("{name} cannot be used: {cause}")))?;
    if summary.system_identifier() != Some(system_identifier) {
        let origin = summary.system_identifier().map_or_else(
            || "a server older than PostgreSQL 17".into(),
            |other| format!("another cluster (system identifier {other}; the server's is {system_identifier})"),
        );
        return Err(ClientError::refused(format_args!(
            "{name} is from {origin}; give the manifest of a backup of this cluster, or take a full backup"
        )));
    }
    Ok(summary.wal_ranges().to_vec())
}

/// Adds what to do to the server's complaint that it cannot tell what has changed.
pub(super) fn explain_missing_summaries(error: Error) -> Error {
    match error.downcast_ref() {
        // Its SQLSTATE is shared with unrelated errors.
        Some(ClientError::Server(cause)) if cause.message().starts_with("WAL summaries are") => {
            ClientError::Server(cause.with_advice(summaries::ADVICE)).into()
        }
        _ => error,
    }
}

/// Sends the server whatever is read through it.
struct Uploader<'a> {
    manifest: Box<dyn Read + Send>,
    connection: &'a mut Connection,
    message: Vec<u8>,
    failure: Option<Error>,
}

impl Read for Uploader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.manifest.read(buffer)?;
        if length > 0 {
            self.message.clear();
            encode::data(&mut self.message, &buffer[..length]);
            if let Err(error) = self.connection.wire.send(&self.message) {
                self.failure = Some(error);
                return Err(io::ErrorKind::BrokenPipe.into());
            }
        }
        Ok(length)
    }
}
