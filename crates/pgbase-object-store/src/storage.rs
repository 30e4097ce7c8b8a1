//! A bucket, or a prefix in one, as a storage.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use pgbase_core::{CancelToken, Context, Result};
use pgbase_storage::{Listing, RangeReader, Storage, Upload, check_name, check_prefix};

use crate::body::{BodyWriter, Spool};
use crate::client::Client;
use crate::download::Download;
use crate::listing::Pages;
use crate::parts::{Limits, Parts};
use crate::publish::Destination;
use crate::upload::{BucketUpload, Slots};
use crate::{MIB, service};

/// An object that is announced as no larger goes up in one request.
/// A WAL segment of the usual size is one.
const SMALL_OBJECT: u64 = 32 * MIB;
/// Of a backup's objects, only the claim needs to be visible before commit.
const SMALL_CLAIMED_OBJECT: u64 = 1 << 10;

/// The objects under a prefix of a bucket. Clones share connections and the limit on parts in flight.
///
/// Publishing looks whether the name is free, and then writes on the condition that it still is.
/// On Google, an object that goes up in parts is joined as `.pgbase_upload_…`, which is never listed,
/// and then copied within the bucket.
///
/// Every call blocks, and may be made from any thread. Requests run on up to eight threads that the
/// whole process shares. Its failures are [`BucketError`](crate::BucketError)s.
#[derive(Clone)]
#[must_use]
pub struct BucketStorage {
    pub(crate) client: Client,
    pub(crate) limits: Limits,
    pub(crate) part_size: Option<u64>,
    pub(crate) slots: Slots,
    /// Set for a tar backup, whose parts grow with its size.
    pub(crate) spool: Option<Spool>,
    /// Whether a backup's claim keeps other writers out, so that publishing needs no condition.
    pub(crate) is_claimed: bool,
}

impl BucketStorage {
    /// The storage at `s3://bucket/prefix`, `gs://bucket/prefix` or `az://container/prefix`, set up
    /// from the `AWS_*`, `GOOGLE_*` or `AZURE_*` variables of the environment. With the feature
    /// `aws-config`, AWS's profiles are read too.
    ///
    /// Opens no connection yet. If the variables hold no credentials, the first request asks the
    /// cloud's metadata service for some. This may install a default TLS provider for the process, so
    /// install your own first. Fails if the URL, a variable or a profile is malformed.
    pub fn from_env(url: &str) -> Result<Self> {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.into_string().ok().zip(value.into_string().ok())
        };
        Self::from_variables(url, std::env::vars_os().filter_map(text))
    }

    /// Does as [`from_env`](Self::from_env), with these variables in place of the environment's.
    ///
    /// AWS's profiles are found only through these, as by `HOME`. What a profile leads to, such as an
    /// SSO login or a `credential_process`, still sees the environment.
    pub fn from_variables(
        url: &str,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
        service::connect(url, variables).map(|(client, limits)| Self::new(client, limits))
    }

    pub(crate) fn new(client: Client, limits: Limits) -> Self {
        let parts = Parts::planned(Some(0), limits);
        let slots = Slots::new(parts.concurrency(), parts.first());
        Self { client, limits, part_size: None, slots, spool: None, is_claimed: false }
    }

    /// Sets how long a request is retried after broken connections and replies such as 503. The
    /// default is five minutes. Until the service has answered once, it is at most ten seconds.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.client.patience = patience;
        self
    }

    /// Gives the observer of `context` a warning when a request has been failing for a while.
    pub fn warn_through(mut self, context: &Context) -> Self {
        self.client.context = context.clone();
        self
    }

    pub(crate) fn parts_for(&self, estimate: Option<u64>) -> Parts {
        match self.part_size {
            Some(size) => Parts::fixed(size, self.limits),
            None => Parts::planned(estimate, self.limits),
        }
    }
}

impl Storage for BucketStorage {
    fn location(&self) -> String {
        self.client.url()
    }

    fn list(&self, prefix: &str, cancel: &CancelToken) -> Result<Listing> {
        check_prefix(prefix)?;
        Pages::new(&self.client, prefix).into_listing(cancel)
    }

    fn read(&self, name: &str, range: Range<u64>, cancel: &CancelToken) -> Result<RangeReader> {
        check_name(name)?;
        Download::open(&self.client, name, range, cancel)
    }

    fn create(
        &self,
        name: &str,
        size_hint: Option<u64>,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Upload>> {
        check_name(name)?;
        let small = if self.is_claimed { SMALL_CLAIMED_OBJECT } else { SMALL_OBJECT };
        let parts = self.parts_for(size_hint);
        if let Some(bytes) = size_hint.filter(|bytes| *bytes <= small) {
            return Ok(Box::new(BucketUpload::new(self, name, parts.holding(bytes), cancel)));
        }
        let mut upload = BucketUpload::new(self, name, parts, cancel);
        upload.multipart_id()?;
        Ok(Box::new(upload))
    }

    fn delete(&self, name: &str, cancel: &CancelToken) -> Result<()> {
        check_name(name)?;
        let name = name.to_owned();
        self.client.spawn(|client| async move { client.delete(&name).await }).settle(cancel)
    }

    fn check_write_once(&self, cancel: &CancelToken) -> Result<()> {
        let mut body = BodyWriter::new(&self.client.runtime.pool, None);
        body.push(b"trial")?;
        let (to, body) = (Destination::for_trial(self), Arc::new(body.take()));
        self.client.runtime.spawn(async move { to.require_condition(body).await }).settle(cancel)
    }
}

impl fmt::Debug for BucketStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BucketStorage")
            .field("url", &self.client.url())
            .field("part_size", &self.part_size)
            .field("patience", &self.client.patience)
            .finish_non_exhaustive()
    }
}
