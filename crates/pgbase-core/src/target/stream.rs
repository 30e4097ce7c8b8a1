//! A whole backup as one tar stream.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use astreamer::{
    ByteSink, Compression, Error, FileWriter, Flush, Member, MemberSink, Result, TarParser,
    TarWriter, read_range,
};

use super::output::Output;
use super::{BackupFormat, Target};
use crate::disk::HeldControlFile;
use crate::{Archive, BackupInfo, Cipher, Context, Receipt, TargetError, WalDelivery, lock, names};

/// Writes the data directory, its WAL and its manifest as one tar archive. Promises no durability,
/// and refuses a cluster with tablespaces.
///
/// `global/pg_control`, the end of the archive and the end of its compression are written only at
/// commit, so what an unfinished run wrote neither verifies nor boots. Streamed WAL waits in a
/// nameless temporary file, and is appended at commit too.
#[must_use]
pub struct StreamTarget {
    writer: Mutex<Option<Box<dyn Write + Send>>>,
    /// What is being tried when the writer fails, for the message.
    action: &'static str,
    compression: Option<Compression>,
    cipher: Option<Box<dyn Cipher>>,
    spool_cipher: Option<Box<dyn Cipher>>,
    spool_directory: PathBuf,
    spool_was_chosen: bool,
    context: Context,
    stream: Option<SharedStream>,
    wal_spool: Option<File>,
    file_mode: u32,
}

type SharedStream = Arc<Mutex<Stream>>;

struct Stream {
    tar: Box<dyn MemberSink>,
    control_file: Option<HeldControlFile>,
}

impl StreamTarget {
    /// A target that writes to `writer`, from a thread of its own.
    pub fn new(writer: impl Write + Send + 'static) -> Self {
        Self {
            writer: Mutex::new(Some(Box::new(writer))),
            action: "write to the output stream",
            compression: None,
            cipher: None,
            spool_cipher: None,
            spool_directory: crate::spool::default_directory(),
            spool_was_chosen: false,
            context: Context::new(),
            stream: None,
            wal_spool: None,
            file_mode: 0o600,
        }
    }

    /// A target that writes to standard output, past its line buffer. Fails if its descriptor
    /// cannot be duplicated.
    pub fn stdout() -> Result<Self> {
        let descriptor = std::io::stdout().as_fd().try_clone_to_owned();
        let file = File::from(descriptor.map_err(|cause| Error::io("use standard output", cause))?);
        Ok(Self { action: "write to standard output", ..Self::new(file) })
    }

    /// Compresses the stream. Without this, it gets the codec that the source used, if any. A bad
    /// setting fails the backup, not this call.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Encrypts the stream, after any compression. The WAL that waits is encrypted too, with an
    /// [ephemeral](Cipher::ephemeral) key.
    pub fn encryption(self, cipher: impl Cipher + 'static) -> Self {
        Self { cipher: Some(Box::new(cipher)), ..self }
    }

    /// Sets where streamed WAL waits. The default is `$TMPDIR`, or `/var/tmp`.
    pub fn spool_directory(self, path: impl Into<PathBuf>) -> Self {
        Self { spool_directory: path.into(), spool_was_chosen: true, ..self }
    }

    fn appender(&self, archive: Archive) -> Result<Appender, TargetError> {
        let stream = Arc::clone(self.stream.as_ref().ok_or(TargetError::NotBegun)?);
        Ok(Appender { stream, prefix: archive.path_prefix(), holding: false })
    }

    fn new_spool(&self) -> Result<File> {
        crate::spool::create_in(&self.spool_directory).map_err(|cause| self.spool_failed(cause))
    }

    fn spool_failed(&self, cause: std::io::Error) -> Error {
        Error::file("spool WAL in", &self.spool_directory, cause)
    }
}

impl Target for StreamTarget {
    fn format(&self) -> BackupFormat {
        BackupFormat::Tar
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        self.context = context.clone();
        // The default may never be needed, but a mistyped path should not cost a checkpoint.
        if self.spool_was_chosen {
            self.new_spool()?;
        }
        self.compression.as_ref().map_or(Ok(()), Compression::validate)
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        if !info.tablespaces().is_empty() {
            return Err(TargetError::TablespacesInStream { count: info.tablespaces().len() }.into());
        }
        if info.wal() == WalDelivery::Stream {
            self.wal_spool = Some(self.new_spool()?);
            self.spool_cipher = self.cipher.as_deref().map(Cipher::ephemeral).transpose()?;
        }
        self.file_mode = info.file_mode();
        let cancel = self.context.cancel_token();
        let writer = lock(&self.writer).take().ok_or(TargetError::NotBegun)?;
        let mut bytes: Box<dyn ByteSink> = Box::new(Output::new(writer, self.action, cancel)?);
        if let Some(cipher) = &self.cipher {
            bytes = cipher.encrypt(bytes, cancel)?;
        }
        if let Some(compression) = self.compression.clone().or(info.recompression()) {
            bytes = astreamer::compress(&compression, cancel, bytes)?;
        }
        let stream = Stream { tar: Box::new(TarWriter::new(bytes)), control_file: None };
        self.stream = Some(Arc::new(Mutex::new(stream)));
        Ok(())
    }

    fn members(&self, archive: Archive) -> Result<Box<dyn MemberSink>> {
        if archive != Archive::Wal {
            return Ok(Box::new(self.appender(archive)?));
        }
        let spool = self.wal_spool.as_ref().ok_or(TargetError::NotBegun)?;
        let spool = spool.try_clone().map_err(|cause| self.spool_failed(cause))?;
        let mut bytes: Box<dyn ByteSink> = Box::new(FileWriter::new(spool, &self.spool_directory));
        if let Some(cipher) = &self.spool_cipher {
            bytes = cipher.encrypt(bytes, self.context.cancel_token())?;
        }
        Ok(Box::new(TarWriter::new(bytes)))
    }

    fn directories(&self) -> Vec<PathBuf> {
        self.spool_was_chosen.then(|| self.spool_directory.clone()).into_iter().collect()
    }

    fn manifest(&self, size: u64) -> Result<Box<dyn ByteSink>> {
        let mut appender = self.appender(Archive::Base)?;
        appender.begin(
            &Member::file(names::MANIFEST, size).with_mode(self.file_mode).with_current_mtime(),
        )?;
        Ok(Box::new(MemberContents(appender)))
    }

    fn commit(&mut self) -> Result<Receipt> {
        if let Some(mut spool) = self.wal_spool.take() {
            spool.rewind().map_err(|cause| self.spool_failed(cause))?;
            let mut spool: Box<dyn Read + Send> = Box::new(spool);
            if let Some(cipher) = self.spool_cipher.take() {
                spool = cipher.decrypt(spool, "the WAL spool", self.context.cancel_token())?;
            }
            let mut parser = Box::new(TarParser::new(Box::new(self.appender(Archive::Wal)?)));
            astreamer::pump(spool, &mut *parser, self.context.cancel_token())?;
            parser.finish()?;
        }
        let stream =
            self.stream.take().and_then(Arc::into_inner).and_then(|it| it.into_inner().ok());
        let Stream { mut tar, control_file } = stream.ok_or(TargetError::NotBegun)?;
        if let Some(control_file) = control_file {
            control_file.send_as(names::CONTROL_FILE, &mut *tar)?;
        }
        tar.finish()?;
        Ok(Receipt::not_durable())
    }

    fn abort(&mut self) -> Result<()> {
        (self.stream, self.wal_spool) = (None, None);
        Ok(())
    }
}

impl fmt::Debug for StreamTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamTarget")
            .field("compression", &self.compression)
            .field("encrypted", &self.cipher.is_some())
            .field("spool_directory", &self.spool_directory)
            .finish_non_exhaustive()
    }
}

/// Adds members to the stream without ending it, and sets the control file aside.
struct Appender {
    stream: SharedStream,
    prefix: String,
    holding: bool,
}

impl MemberSink for Appender {
    fn begin(&mut self, member: &Member) -> Result<()> {
        let member = member.clone().with_path([self.prefix.as_bytes(), member.path()].concat());
        self.holding = member.path() == names::CONTROL_FILE.as_bytes();
        if !self.holding {
            return lock(&self.stream).tar.begin(&member);
        }
        HeldControlFile::begin(&mut lock(&self.stream).control_file, &member)
    }

    fn data(&mut self, bytes: &[u8]) -> Result<()> {
        let Stream { tar, control_file } = &mut *lock(&self.stream);
        match control_file {
            Some(control_file) if self.holding => control_file.data(bytes),
            _ => tar.data(bytes),
        }
    }

    fn data_from(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        read_range(file, range, |bytes| self.data(bytes))
    }

    fn end(&mut self) -> Result<()> {
        if self.holding { Ok(()) } else { lock(&self.stream).tar.end() }
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// The contents of the member that the appender has begun.
struct MemberContents(Appender);

impl ByteSink for MemberContents {
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.data(bytes)
    }

    fn flush(&mut self, _: Flush) -> Result<()> {
        Ok(())
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.0.end()
    }
}
