//! What one run has put into the bucket, and how that is committed or taken back.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pgbase_core::{CancelToken, Error, Result};

use crate::client::Client;
use crate::parts::Parts;
use crate::runtime::GRACE;
use crate::upload::{Pending, Slots, Upload};
use crate::{BucketError, claim, lock};

/// A clean-up cannot be cancelled, so it has less patience, and a deadline.
const ABORT_PATIENCE: Duration = Duration::from_secs(10);
const ABORT_LIMIT: Duration = Duration::from_secs(30);

pub(crate) struct Run {
    client: Client,
    claim: String,
    /// In the order of their creation.
    uploads: Mutex<Vec<Arc<Pending>>>,
    /// How many of them, from the first, may have become objects.
    attempted: usize,
    /// And how many are known to be uploads no longer.
    completed: usize,
}

impl Run {
    pub fn new(client: Client) -> Self {
        let claim = claim::new_name();
        Self { client, claim, uploads: Mutex::default(), attempted: 0, completed: 0 }
    }

    fn cancel(&self) -> &CancelToken {
        self.client.context.cancel_token()
    }

    pub fn claim(&self) -> Result<()> {
        let (client, name) = (&self.client, || self.claim.clone());
        client.spawn(|client| claim::write(client, name())).settle(self.cancel())?;
        client.spawn(|client| claim::confirm(client, name())).wait(self.cancel())
    }

    pub fn create(&self, name: &str, slots: Slots, parts: Parts) -> Result<Upload> {
        self.cancel().check()?;
        let owned = name.to_owned();
        let begun = self.client.spawn(|client| async move { client.begin_upload(&owned).await });
        let pending = Arc::new(Pending {
            name: name.into(),
            id: begun.settle(self.cancel())?,
            sent: Mutex::default(),
            strays: Mutex::default(),
        });
        lock(&self.uploads).push(Arc::clone(&pending));
        Ok(Upload::new(self.client.clone(), pending, slots, parts))
    }

    /// The last object, which is the manifest, appears only once the service lists all the others.
    pub fn commit(&mut self) -> Result<()> {
        let claim = self.claim.clone();
        self.client.spawn(|client| claim::reconfirm(client, claim)).wait(self.cancel())?;
        let uploads = lock(&self.uploads).clone();
        let (archives, last) = uploads.split_at(uploads.len().saturating_sub(1));
        self.complete(archives, &self.cancel().clone())?;
        // Once the last object exists the backup does, and cancelling must not take it back.
        let too_late = CancelToken::new();
        self.complete(last, &too_late)?;

        let claim = self.claim.clone();
        let released = self.client.spawn(|client| async move { client.delete(&claim).await });
        // The manifest says that the backup is whole. Without one, only the claim's absence does.
        let has_manifest = last.iter().any(|last| claim::is_manifest(&last.name));
        match released.settle(if has_manifest { self.cancel() } else { &too_late }) {
            Err(error) if has_manifest => {
                let claim = self.client.url_of(&self.claim);
                let message = format!("the backup is complete, but {claim} is left over: {error}");
                self.client.context.warn(message);
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Makes objects of `uploads`. Only `cancel_check` stops the check that they are listed.
    fn complete(&mut self, uploads: &[Arc<Pending>], cancel_check: &CancelToken) -> Result<()> {
        let mut expected = Vec::new();
        for upload in uploads {
            self.cancel().check()?;
            let url = self.client.url_of(&upload.name);
            let unfinished = || Error::other(format!("{url} was not finished"));
            let (parts, bytes) = lock(&upload.sent).take().ok_or_else(unfinished)?;
            expected.push((&upload.name, bytes));
            self.attempted += 1;
            let upload = Arc::clone(upload);
            let job = self.client.spawn(|client| async move {
                client.complete_upload(&upload.name, &upload.id, &parts).await
            });
            job.settle(self.cancel())?;
        }
        let listing = self.client.spawn(|client| async move { client.list().await });
        let listing = listing.wait(cancel_check)?;
        for (name, bytes) in expected {
            if !listing.iter().any(|entry| entry.name == *name && entry.bytes == bytes) {
                return Err(BucketError::NotStored { url: self.client.url_of(name), bytes }.into());
            }
        }
        self.completed = self.attempted;
        Ok(())
    }

    /// The claim goes last and only if all else went, so that leftovers always show as unfinished.
    pub fn abort(self) -> Result<()> {
        let Self { mut client, claim, uploads, attempted, completed } = self;
        let uploads = std::mem::take(&mut *lock(&uploads));
        let deadline = Instant::now() + GRACE;
        for stray in uploads.iter().flat_map(|upload| std::mem::take(&mut *lock(&upload.strays))) {
            stray.wait_until(deadline);
        }
        client.patience = client.patience.min(ABORT_PATIENCE);
        let job = client.spawn(|client| async move {
            let open = uploads[completed..].iter();
            let aborted = join_all(open.map(|it| client.abort_upload(&it.name, &it.id))).await;
            for upload in uploads[..attempted].iter().rev() {
                client.delete(&upload.name).await?;
            }
            aborted.into_iter().collect::<Result<()>>()?;
            let Err(error) = client.delete(&claim).await else { return Ok(()) };
            // Credentials that may not remove the claim may not have been able to write it either.
            match client.list().await {
                Ok(entries) if entries.iter().all(|entry| entry.name != claim) => Ok(()),
                _ => Err(error),
            }
        });
        let outcome = job.wait_until(Instant::now() + ABORT_LIMIT);
        outcome.unwrap_or_else(|| Err(Error::other("the service does not answer"))).map_err(|why| {
            let url = client.url();
            Error::other(format!("{why}; remove any objects and multipart uploads under {url}"))
        })
    }
}
