//! The store itself.

use std::fmt;
use std::io::{ErrorKind, Read};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use astreamer::ByteSink;
use object_store::path::PathPart;
use pgbase_core::{
    Archive, BackupInfo, CancelToken, Context, Error, NewObject, Receipt, Result, Store,
    TargetError,
};

use crate::client::Client;
use crate::download::Download;
use crate::parts::{self, Limits, Parts, SMALLEST_PART};
use crate::run::Run;
use crate::upload::Slots;
use crate::{BucketError, MIB, claim, service};

/// Keeps the files of one tar backup as objects under a prefix, which must be empty to be written to.
///
/// A run claims the prefix with a small object, uploads in parts, and completes the uploads only at
/// commit, the manifest's last. `abort` works after cancellation too, and takes at most about half
/// a minute. The service's listings must be consistent, as those of the three clouds are.
///
/// Every call blocks, and may be made from any thread. Requests run on up to eight threads that all
/// stores share. Its failures are [`BucketError`]s.
#[must_use]
pub struct BucketStore {
    client: Client,
    limits: Limits,
    part_size: Option<u64>,
    concurrency: Option<NonZeroUsize>,
    run: Option<Run>,
    plan: Option<Plan>,
}

struct Plan {
    slots: Slots,
    wal_estimate: u64,
}

impl BucketStore {
    /// The store at `s3://bucket/prefix`, `gs://bucket/prefix` or `az://container/prefix`, set up
    /// from the `AWS_*`, `GOOGLE_*` or `AZURE_*` variables of the environment.
    ///
    /// Opens no connection yet. If the variables hold no credentials, the first request asks the
    /// cloud's metadata service for some. This may install a default TLS provider for the process, so
    /// install your own first. Fails if the URL or a variable is malformed.
    pub fn from_env(url: &str) -> Result<Self> {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        Self::from_variables(url, std::env::vars_os().filter_map(text))
    }

    /// Does as [`from_env`](Self::from_env), with these variables in place of the environment's.
    pub fn from_variables(
        url: &str,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        service::connect(url, variables).map(|(client, limits)| Self::new(client, limits))
    }

    /// The store under `prefix` in a client of your own, which is held to S3's limits. Give it a
    /// time limit that suits large parts. Fails if the prefix is malformed.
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
        let prefix = service::parse_prefix(prefix)
            .map_err(|reason| BucketError::InvalidUrl { url: url.clone(), reason })?;
        Ok(Self::new(Client::new(store, prefix, url)?, Limits::S3))
    }

    fn new(client: Client, limits: Limits) -> Self {
        Self { client, limits, part_size: None, concurrency: None, run: None, plan: None }
    }

    /// Gives all parts this many bytes: at least 5 MiB, and at most what the service allows. A bad
    /// size fails the backup, not this call.
    ///
    /// By default they have 1/6000 of the object's estimate (1/30000 on Azure) and at least 8 MiB,
    /// and grow if the object outgrows that by half.
    pub fn part_size(self, bytes: u64) -> Self {
        Self { part_size: Some(bytes), ..self }
    }

    /// Sets how many parts are in flight at once. Each is held in memory, as is the one that each
    /// open object is filling. The default is 2 to 8: as many as fit into 96 MiB with one more.
    pub fn concurrency(self, parts: NonZeroUsize) -> Self {
        Self { concurrency: Some(parts), ..self }
    }

    /// Sets how long a request is retried after broken connections and replies such as 503. The
    /// default is five minutes. Until the service has answered once, it is at most ten seconds.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.client.patience = patience;
        self
    }

    fn parts_for(&self, estimate: Option<u64>) -> Parts {
        match self.part_size {
            Some(size) => Parts::fixed(size, self.limits),
            None => Parts::planned(estimate, self.limits),
        }
    }

    /// Refuses an archive that cannot fit, and warns of one that only may.
    fn check_fit(&self, info: &BackupInfo, archive: Archive) -> Result<()> {
        let Some(bytes) = info.estimated_bytes_of(archive) else { return Ok(()) };
        let limit = self.parts_for(Some(bytes)).capacity();
        if bytes <= limit {
            return Ok(());
        }
        let url = self.client.url_of(&archive.file_name(info.codec()));
        if info.codec().is_none() && !info.is_incremental() {
            return Err(BucketError::TooLarge { url, bytes, limit }.into());
        }
        self.client.context.warn(format_args!(
            "{url} can hold {limit} bytes; the backup fails unless its {bytes} shrink to that"
        ));
        Ok(())
    }
}

fn require_plain_name(name: &str) -> Result<()> {
    if name.is_empty() || PathPart::parse(name).is_err() {
        return Err(Error::file("use the object name", name, ErrorKind::InvalidFilename));
    }
    Ok(())
}

impl Store for BucketStore {
    fn location(&self) -> String {
        self.client.url()
    }

    fn prepare(&mut self, context: &Context) -> Result<()> {
        let allowed = SMALLEST_PART..=self.limits.part_bytes;
        if self.part_size.is_some_and(|size| !allowed.contains(&size)) {
            let reason = format!("a part must have 5 to {} MiB", allowed.end() / MIB);
            return Err(BucketError::InvalidSettings { url: self.client.url(), reason }.into());
        }
        self.client.context = context.clone();
        self.client.spawn(claim::require_empty).wait(context.cancel_token())?;
        self.client.spawn(claim::require_outside_backups).wait(context.cancel_token())?;
        self.run.insert(Run::new(self.client.clone())).claim()
    }

    fn begin(&mut self, info: &BackupInfo) -> Result<()> {
        let archives = || info.archives().filter(|archive| *archive != Archive::Wal);
        archives().try_for_each(|archive| self.check_fit(info, archive))?;
        let largest = self.parts_for(archives().filter_map(|it| info.estimated_bytes_of(it)).max());
        let clamped = |count: NonZeroUsize| u16::try_from(count.get()).unwrap_or(u16::MAX).into();
        let count = self.concurrency.map_or(largest.concurrency(), clamped);
        self.plan = Some(Plan {
            slots: Slots::new(count, largest.first()),
            wal_estimate: parts::wal_estimate(info.estimated_bytes()),
        });
        Ok(())
    }

    fn create(&self, object: &NewObject<'_>) -> Result<Box<dyn ByteSink>> {
        require_plain_name(object.name())?;
        let (run, plan) = self.run.as_ref().zip(self.plan.as_ref()).ok_or(TargetError::NotBegun)?;
        let is_wal = object.name().starts_with(&Archive::Wal.file_name(None));
        let parts =
            self.parts_for(object.estimated_bytes().or(is_wal.then_some(plan.wal_estimate)));
        Ok(Box::new(run.create(object.name(), plan.slots.clone(), parts)?))
    }

    fn commit(&mut self) -> Result<Receipt> {
        self.run.as_mut().ok_or(TargetError::NotBegun)?.commit()?;
        (self.run, self.plan) = (None, None);
        Ok(Receipt::durable())
    }

    fn abort(&mut self) -> Result<()> {
        self.plan = None;
        self.run.take().map_or(Ok(()), Run::abort)
    }

    fn directories(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// What lies deeper is listed by its first segment, as a directory would be. A claim is listed
    /// unless there is a manifest.
    fn list(&self, cancel: &CancelToken) -> Result<Vec<String>> {
        let entries =
            self.client.spawn(|client| async move { client.list().await }).wait(cancel)?;
        let is_whole = entries.iter().any(|entry| claim::is_manifest(&entry.name));
        let mut names: Vec<String> = entries
            .iter()
            .filter(|entry| !(is_whole && claim::is_claim(&entry.name)))
            .filter_map(|entry| entry.name.split('/').next().map(String::from))
            .collect();
        names.sort();
        names.dedup();
        Ok(names)
    }

    fn open(&self, name: &str, cancel: &CancelToken) -> Result<Box<dyn Read + Send>> {
        require_plain_name(name)?;
        Ok(Box::new(Download::open(&self.client, name, cancel)?))
    }
}

impl fmt::Debug for BucketStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BucketStore")
            .field("url", &self.client.url())
            .field("part_size", &self.part_size)
            .field("concurrency", &self.concurrency)
            .field("patience", &self.client.patience)
            .finish_non_exhaustive()
    }
}
