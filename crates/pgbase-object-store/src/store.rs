//! One backup in a bucket: the shared transaction, with parts that are planned for the backup's size.

use std::io::Read;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use astreamer::ByteSink;
use pgbase_core::{
    Archive, BackupInfo, CancelToken, Context, NewObject, Receipt, Result, StorageStore, Store,
};
use pgbase_storage::ReadSeek;

use crate::body::{MEMORY_LIMIT, Spool};
use crate::parts::{self, SMALLEST_PART};
use crate::upload::{ABORT_PATIENCE, Slots};
use crate::{BucketError, BucketStorage, MIB};

/// Keeps the files of one tar backup as objects under a prefix, which must be empty to be written to.
///
/// It is a [`StorageStore`] in a [`BucketStorage`] that fits its parts to the backup. It needs
/// consistent listings, as the three clouds have, but no conditional writes.
#[derive(Debug)]
#[must_use]
pub struct BucketStore {
    store: StorageStore<BucketStorage>,
    concurrency: Option<NonZeroUsize>,
    wal_estimate: Option<u64>,
    memory_limit: u64,
    spool_directory: PathBuf,
}

impl BucketStore {
    /// The store at `s3://bucket/prefix`, `gs://bucket/prefix` or `az://container/prefix`, set up
    /// from the environment as by [`BucketStorage::from_env`].
    pub fn from_env(url: &str) -> Result<Self> {
        BucketStorage::from_env(url).map(Self::new)
    }

    /// Does as [`from_env`](Self::from_env), with these variables in place of the environment's.
    pub fn from_variables(
        url: &str,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        BucketStorage::from_variables(url, variables).map(Self::new)
    }

    /// The store under `prefix` in a client of your own, which is held to S3's limits. Give it a
    /// time limit that suits large parts. Checksums are that client's to add, and since it takes
    /// only memory, no part is spooled. Fails if the prefix is malformed.
    ///
    /// Needs the feature `object-store-0-14`.
    #[cfg(feature = "object-store-0-14")]
    pub fn from_object_store_0_14(
        store: std::sync::Arc<
            impl object_store::ObjectStore + object_store::multipart::MultipartStore,
        >,
        prefix: &str,
    ) -> Result<Self> {
        let url = format!("{store}/{prefix}").trim_end_matches('/').to_owned();
        let prefix = crate::service::parse_prefix(prefix)
            .map_err(|reason| BucketError::InvalidUrl { url: url.clone(), reason })?;
        let client = crate::client::Client::new(store, prefix, url)?;
        Ok(Self::new(BucketStorage::new(client, parts::Limits::S3)))
    }

    /// The store gets the whole bucket, so that it can look for a backup above its prefix.
    fn new(mut storage: BucketStorage) -> Self {
        storage.is_claimed = true;
        let prefix = storage.client.take_prefix();
        let store = StorageStore::new(storage, prefix.as_ref());
        Self {
            store,
            concurrency: None,
            wal_estimate: None,
            memory_limit: MEMORY_LIMIT,
            spool_directory: pgbase_core::spool::default_directory(),
        }
    }

    /// Gives all parts this many bytes: at least 5 MiB, and at most what the service allows. A bad
    /// size fails the backup, not this call.
    ///
    /// By default they have 1/6000 of the object's estimate (1/30000 on Azure) and at least 8 MiB,
    /// and grow if the object outgrows that by half.
    pub fn part_size(mut self, bytes: u64) -> Self {
        self.store.storage_mut().part_size = Some(bytes);
        self
    }

    /// Sets how many parts are in flight at once. The default is 2 to 8: as many as fit into 96 MiB
    /// with one more.
    pub fn concurrency(self, parts: NonZeroUsize) -> Self {
        Self { concurrency: Some(parts), ..self }
    }

    /// Sets how many bytes the parts in flight, and those that open objects are filling, may hold in
    /// memory together. The rest waits in the [spool directory](Self::spool_directory). The default
    /// is 448 MiB, which does for a backup of 800 GB.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Sets where parts that do not fit in memory wait, in nameless files. The default is `$TMPDIR`,
    /// or `/var/tmp`.
    pub fn spool_directory(self, path: impl Into<PathBuf>) -> Self {
        Self { spool_directory: path.into(), ..self }
    }

    /// Does as [`BucketStorage::patience`].
    pub fn patience(mut self, patience: Duration) -> Self {
        self.store.storage_mut().client.patience = patience;
        self
    }

    /// Refuses an archive that cannot fit, and warns of one that only may.
    fn check_fit(&self, info: &BackupInfo, archive: Archive) -> Result<()> {
        let Some(bytes) = info.estimated_bytes_of(archive) else { return Ok(()) };
        let limit = self.store.storage().parts_for(Some(bytes)).capacity();
        if bytes <= limit {
            return Ok(());
        }
        let url = format!("{}/{}", self.location(), archive.file_name(info.codec()));
        if info.codec().is_none() && !info.is_incremental() {
            return Err(BucketError::TooLarge { url, bytes, limit }.into());
        }
        self.store.storage().client.context.warn(format_args!(
            "{url} can hold {limit} bytes; the backup fails unless its {bytes} shrink to that"
        ));
        Ok(())
    }
}

impl Store for BucketStore {
    fn location(&self) -> String {
        self.store.location()
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        let storage = self.store.storage_mut();
        let allowed = SMALLEST_PART..=storage.limits.part_bytes;
        if storage.part_size.is_some_and(|size| !allowed.contains(&size)) {
            let reason = format!("a part must have 5 to {} MiB", allowed.end() / MIB);
            return Err(BucketError::InvalidSettings { url: self.location(), reason }.into());
        }
        storage.client.context = context.clone();
        self.store.prepare(context)
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        let archives = || info.archives().filter(|archive| *archive != Archive::Wal);
        archives().try_for_each(|archive| self.check_fit(info, archive))?;
        let storage = self.store.storage_mut();
        let largest =
            storage.parts_for(archives().filter_map(|it| info.estimated_bytes_of(it)).max());
        let clamped = |count: NonZeroUsize| u16::try_from(count.get()).unwrap_or(u16::MAX).into();
        let count = self.concurrency.map_or(largest.concurrency(), clamped);
        storage.slots = Slots::new(count, largest.first());
        storage.spool = storage.client.upload_protocol().map(|protocol| {
            Spool::new(self.memory_limit, self.spool_directory.clone(), protocol.checksum)
        });
        self.wal_estimate = Some(parts::wal_estimate(info.estimated_bytes()));
        self.store.begin(info)
    }

    fn create(&self, object: &NewObject<'_>) -> Result<Box<dyn ByteSink>> {
        let is_wal = object.name().starts_with(&Archive::Wal.file_name(None));
        let estimate = object.estimated_bytes().or(self.wal_estimate.filter(|_| is_wal));
        self.store.create(&object.with_estimated_bytes(estimate))
    }

    fn commit(&mut self) -> Result<Receipt> {
        self.store.commit()
    }

    fn abort(&mut self) -> Result<()> {
        let patience = self.store.storage().client.patience;
        self.store.storage_mut().client.patience = patience.min(ABORT_PATIENCE);
        let outcome = self.store.abort();
        self.store.storage_mut().client.patience = patience;
        outcome
    }

    fn directories(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn list(&self, cancel: &CancelToken) -> Result<Vec<String>> {
        self.store.list(cancel)
    }

    fn open(&self, name: &str, cancel: &CancelToken) -> Result<Box<dyn Read + Send>> {
        self.store.open(name, cancel)
    }

    fn open_seekable(&self, name: &str, cancel: &CancelToken) -> Result<Option<Box<dyn ReadSeek>>> {
        self.store.open_seekable(name, cancel)
    }
}
