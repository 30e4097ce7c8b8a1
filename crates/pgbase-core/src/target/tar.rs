//! A tar backup, in any store.

use std::path::PathBuf;

use astreamer::{ByteSink, Codec, Compression, MemberSink, Result, TarWriter};

use super::{BackupFormat, Target};
use crate::{Archive, BackupInfo, Context, NewObject, Receipt, Store, TargetError, names};

/// Writes each archive as a tar file, and the manifest beside them, to a [`Store`].
///
/// Archives that the source compressed stay as they came, unless a stage or another
/// [`compression`](Self::compression) makes it necessary to pack them again.
#[derive(Debug)]
#[must_use]
pub struct TarTarget<S> {
    store: S,
    compression: Option<Compression>,
    compress_wal: bool,
    context: Context,
    info: Option<BackupInfo>,
}

impl<S: Store> TarTarget<S> {
    /// A target that writes to `store`.
    pub fn new(store: S) -> Self {
        Self { store, compression: None, compress_wal: true, context: Context::new(), info: None }
    }

    /// Compresses the archives here, on the client. A bad setting fails the backup, not this call.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Says whether that compression covers streamed WAL, as it does by default. `pg_basebackup`
    /// compresses that only with gzip.
    pub fn compress_wal(self, compress_wal: bool) -> Self {
        Self { compress_wal, ..self }
    }

    fn info(&self) -> Result<&BackupInfo, TargetError> {
        self.info.as_ref().ok_or(TargetError::NotBegun)
    }

    fn compression_for(&self, archive: Archive) -> Result<Option<Compression>> {
        let own = self.compression.clone();
        Ok(match archive {
            Archive::Wal => own.filter(|_| self.compress_wal),
            _ => own.or(self.info()?.recompression()),
        })
    }

    fn create(&self, archive: Archive, codec: Option<Codec>) -> Result<Box<dyn ByteSink>> {
        let estimate = self.info()?.estimated_bytes_of(archive);
        self.store.create(&NewObject::new(&archive.file_name(codec)).with_estimated_bytes(estimate))
    }

    /// A sink for an uncompressed tar stream.
    fn pack(&self, archive: Archive) -> Result<Box<dyn ByteSink>> {
        let Some(compression) = self.compression_for(archive)? else {
            return self.create(archive, None);
        };
        let object = self.create(archive, Some(compression.codec()))?;
        astreamer::compress(&compression, self.context.cancel_token(), object)
    }
}

impl<S: Store> Target for TarTarget<S> {
    fn format(&self) -> BackupFormat {
        BackupFormat::Tar
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        self.compression.as_ref().map_or(Ok(()), Compression::validate)?;
        self.context = context.clone();
        self.store.prepare(context)
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        self.info = Some(info.clone());
        let stored = self.compression.clone().or(info.recompression());
        self.store.begin(&info.clone().with_compression(stored))
    }

    fn members(&self, archive: Archive) -> Result<Box<dyn MemberSink>> {
        Ok(Box::new(TarWriter::new(self.pack(archive)?)))
    }

    fn directories(&self) -> Vec<PathBuf> {
        self.store.directories()
    }

    fn tar(&self, archive: Archive, codec: Option<Codec>) -> Result<Option<Box<dyn ByteSink>>> {
        match (codec, &self.compression) {
            (None, _) => self.pack(archive).map(Some),
            (Some(_), None) => self.create(archive, codec).map(Some),
            (Some(_), Some(_)) => Ok(None),
        }
    }

    fn manifest(&self, size: u64) -> Result<Box<dyn ByteSink>> {
        self.store.create(&NewObject::new(names::MANIFEST).with_estimated_bytes(Some(size)))
    }

    fn commit(&mut self) -> Result<Receipt> {
        self.store.commit()
    }

    fn abort(&mut self) -> Result<()> {
        self.store.abort()
    }
}
