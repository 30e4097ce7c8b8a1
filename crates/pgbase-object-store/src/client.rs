//! The requests that we make of one prefix, each with its retries.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::{Path, PathPart};
use object_store::{MultipartId, ObjectMeta, ObjectStore, ObjectStoreExt, PutPayload};
use pgbase_core::{Context, Error, Result};

use crate::BucketError;
use crate::retry::{Attempts, Failure};
use crate::runtime::{Job, Runtime};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(300);
/// A service that has never answered is more likely misspelled than down.
const FIRST_CONTACT_PATIENCE: Duration = Duration::from_secs(10);
/// A part that goes up more slowly than this many bytes a second counts as stalled.
const SLOWEST_RATE: u64 = 16 << 10;
/// How many objects a listing may have.
pub(crate) const LISTING_LIMIT: usize = 100_000;

pub(crate) trait Backend: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Backend for T {}

/// An object below the prefix.
pub(crate) struct Entry {
    /// With slashes, if it lies deeper.
    pub name: String,
    pub bytes: u64,
}

#[derive(Clone)]
pub(crate) struct Client {
    pub backend: Arc<dyn Backend>,
    pub runtime: Arc<Runtime>,
    pub context: Context,
    pub patience: Duration,
    prefix: Path,
    url: String,
    has_answered: Arc<AtomicBool>,
}

impl Client {
    pub fn new(backend: Arc<dyn Backend>, prefix: Path, url: String) -> Result<Self> {
        Ok(Self {
            backend,
            runtime: Runtime::shared()?,
            context: Context::new(),
            patience: DEFAULT_PATIENCE,
            prefix,
            url,
            has_answered: Arc::default(),
        })
    }

    pub fn url(&self) -> String {
        self.url.clone()
    }

    pub fn url_of(&self, name: &str) -> String {
        if name.is_empty() { self.url() } else { format!("{}/{name}", self.url) }
    }

    /// A bare `join` would percent-encode the name, which a listing then gives back encoded.
    pub fn path_of(&self, name: &str) -> Path {
        self.prefix.clone().join(PathPart::parse(name).unwrap_or_else(|_| name.into()))
    }

    /// The client of the prefix one level up, unless this one is the whole bucket's.
    pub fn parent(&self) -> Option<Self> {
        let depth = self.prefix.parts().count().checked_sub(1)?;
        let prefix = self.prefix.parts().take(depth).collect();
        let (url, _) = self.url.rsplit_once('/')?;
        Some(Self { prefix, url: url.into(), ..self.clone() })
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Relaxed)
    }

    pub fn patience(&self) -> Duration {
        if self.has_answered() { self.patience } else { self.patience.min(FIRST_CONTACT_PATIENCE) }
    }

    pub fn spawn<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> F,
    ) -> Job<T> {
        self.runtime.spawn(work(self.clone()))
    }

    /// Fails a step that stays silent for too long. `extra` is what its work may take.
    pub async fn in_time<T>(
        &self,
        extra: Duration,
        step: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, Failure> {
        let limit = self.patience().clamp(Duration::from_secs(10), Duration::from_secs(60)) + extra;
        let silence = |_| Failure::Passing(format!("no answer in {} seconds", limit.as_secs()));
        let value = tokio::time::timeout(limit, step).await.map_err(silence)??;
        self.has_answered.store(true, Relaxed);
        Ok(value)
    }

    async fn retry<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        action: &'static str,
        name: &str,
        extra: Duration,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut attempts = Attempts::new(self, action, name);
        loop {
            match self.in_time(extra, attempt()).await {
                Ok(value) => return Ok(value),
                Err(failure) => attempts.failed(failure).await?,
            }
        }
    }

    /// Up to `limit` objects below the prefix, at any depth.
    pub async fn list_some(&self, limit: usize) -> Result<Vec<Entry>> {
        let attempt = || async {
            let (mut objects, mut entries) = (self.backend.list(Some(&self.prefix)), Vec::new());
            while entries.len() < limit {
                let Some(object) = objects.next().await.transpose()? else { break };
                entries.extend(self.entry(&object));
            }
            Ok(entries)
        };
        self.retry("list", "", Duration::ZERO, attempt).await
    }

    pub async fn list(&self) -> Result<Vec<Entry>> {
        let entries = self.list_some(LISTING_LIMIT + 1).await?;
        if entries.len() > LISTING_LIMIT {
            let cause = format!("it holds more than {LISTING_LIMIT} objects, so is not one backup");
            return Err(
                BucketError::Request { action: "list", url: self.url(), reason: cause }.into()
            );
        }
        Ok(entries)
    }

    /// Leaves out the empty object by which a web console marks the prefix itself as a folder.
    fn entry(&self, object: &ObjectMeta) -> Option<Entry> {
        let rest = object.location.as_ref().strip_prefix(self.prefix.as_ref())?;
        let name = if self.prefix.is_root() { rest } else { rest.strip_prefix('/')? };
        (!name.is_empty()).then(|| Entry { name: name.into(), bytes: object.size })
    }

    pub async fn head(&self, name: &str) -> Result<ObjectMeta> {
        let path = self.path_of(name);
        self.retry("open", name, Duration::ZERO, || self.backend.head(&path)).await
    }

    pub async fn put(&self, name: &str, payload: PutPayload) -> Result<()> {
        let path = self.path_of(name);
        let attempt = || self.backend.put(&path, payload.clone());
        self.retry("write", name, Duration::ZERO, attempt).await.map(drop)
    }

    /// Succeeds if the object is gone already.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let path = self.path_of(name);
        or_absent(self.retry("remove", name, Duration::ZERO, || self.backend.delete(&path)).await)
    }

    pub async fn begin_upload(&self, name: &str) -> Result<MultipartId> {
        let path = self.path_of(name);
        let attempt = || self.backend.create_multipart(&path);
        self.retry("begin to upload", name, Duration::ZERO, attempt).await
    }

    pub async fn put_part(
        &self,
        name: &str,
        id: &MultipartId,
        index: usize,
        payload: PutPayload,
    ) -> Result<PartId> {
        let path = self.path_of(name);
        let extra = Duration::from_secs(payload.content_length() as u64 / SLOWEST_RATE);
        let attempt = || self.backend.put_part(&path, id, index, payload.clone());
        self.retry("upload", name, extra, attempt).await
    }

    /// Succeeds if the upload is gone too, as it is when an earlier attempt's reply was lost. Only a
    /// listing tells whether the object is there.
    pub async fn complete_upload(
        &self,
        name: &str,
        id: &MultipartId,
        parts: &[PartId],
    ) -> Result<()> {
        let path = self.path_of(name);
        // Joining thousands of parts can take minutes.
        let extra = Duration::from_millis(200 * parts.len() as u64);
        let attempt = || self.backend.complete_multipart(&path, id, parts.to_vec());
        or_absent(self.retry("complete the upload of", name, extra, attempt).await.map(drop))
    }

    /// Succeeds if the upload is gone already.
    pub async fn abort_upload(&self, name: &str, id: &MultipartId) -> Result<()> {
        let path = self.path_of(name);
        let attempt = || self.backend.abort_multipart(&path, id);
        or_absent(self.retry("abort the upload of", name, Duration::ZERO, attempt).await)
    }
}

fn or_absent(outcome: Result<()>) -> Result<()> {
    match outcome {
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(()),
        // The object_store crate does not sort the errors of every request.
        Err(error) if error.to_string().contains(": NoSuchUpload: ") => Ok(()),
        outcome => outcome,
    }
}
