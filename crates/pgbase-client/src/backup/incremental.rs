//! Gives the server the manifest of the backup that an incremental one builds on.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use pgbase_core::{Error, Result};
use pgbase_format::manifest;
use pgwire_copy::encode;

use crate::connection::Reply;
use crate::{ClientError, Connection};

pub(super) enum PriorManifest {
    File(PathBuf),
    Reader(Box<dyn Read + Send>),
}

impl PriorManifest {
    /// The manifest's bytes, and what to call it in messages.
    fn open(self) -> Result<(Box<dyn Read + Send>, String)> {
        match self {
            Self::Reader(reader) => Ok((reader, "the prior manifest".into())),
            Self::File(path) if path.is_dir() => Err(ClientError::refused(format_args!(
                "the prior manifest {path:?} is a directory; give the backup_manifest file in it"
            ))),
            Self::File(path) => match File::open(&path) {
                Ok(file) => Ok((Box::new(file), format!("the manifest {path:?}"))),
                Err(cause) => Err(Error::file("open the prior manifest", path, cause)),
            },
        }
    }

    /// Parses the manifest as it goes up, to explain a misfit better than the server would.
    pub fn upload(self, connection: &mut Connection, system_identifier: u64) -> Result<()> {
        connection.require_version(17, "an incremental backup", "take a full backup")?;
        if connection.show("summarize_wal")? != "on" {
            return Err(ClientError::refused(
                "an incremental backup needs WAL summaries, but summarize_wal is off; \
                 set summarize_wal = on, reload the server, and take a new full backup",
            ));
        }
        let (manifest, name) = self.open()?;
        connection.send_command(b"UPLOAD_MANIFEST")?;
        match connection.wire.reply()? {
            Reply::CopyIn => {}
            reply => return Err(reply.unexpected("a request for the manifest")),
        }
        let mut uploader = Uploader { manifest, connection, message: Vec::new(), failure: None };
        let summary = manifest::read(&mut uploader, |_| Ok::<(), pgbase_format::Error>(()));
        uploader.failure.map_or(Ok(()), Err)?;
        let summary = summary.map_err(|cause| {
            ClientError::refused(format_args!("{name} cannot be used: {cause}"))
        })?;
        if summary.system_identifier() != Some(system_identifier) {
            let origin = summary.system_identifier().map_or_else(
                || "a server older than PostgreSQL 17".into(),
                |other| format!("another cluster (system identifier {other}; the server's is {system_identifier})"),
            );
            return Err(ClientError::refused(format_args!(
                "{name} is from {origin}; give the manifest of a backup of this cluster, or take a full backup"
            )));
        }
        let mut done = Vec::new();
        encode::done(&mut done);
        connection.wire.send(&done)?;
        connection.rows_until(b'Z').map(drop)
    }
}

/// Adds what to do to the server's complaint that it cannot tell what has changed.
pub(super) fn explain_missing_summaries(error: Error) -> Error {
    match error.downcast_ref() {
        // Its SQLSTATE is shared with unrelated errors.
        Some(ClientError::Server(cause)) if cause.message().starts_with("WAL summaries are") => {
            let advice = "Take a new full backup. summarize_wal must stay on from one backup to \
                          the next, and wal_summary_keep_time must cover the time between them.";
            ClientError::Server(cause.with_advice(advice)).into()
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
