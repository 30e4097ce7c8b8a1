//! The objects under a prefix, a page at a time.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use object_store::ObjectMeta;
use pgbase_core::{CancelToken, Result};
use pgbase_storage::{Entry, Listing};

use crate::client::Client;
use crate::retry::Attempts;

const PAGE: usize = 1000;

pub(crate) struct Pages {
    client: Client,
    prefix: String,
    /// Gone at the end.
    objects: Option<BoxStream<'static, object_store::Result<ObjectMeta>>>,
    /// Not every service lists in order, so a broken listing starts over and skips these.
    seen: HashSet<String>,
}

impl Pages {
    pub fn new(client: &Client, prefix: &str) -> Self {
        let objects = Some(client.list(prefix));
        Self { client: client.clone(), prefix: prefix.into(), objects, seen: HashSet::new() }
    }

    /// The next objects. There are none only at the end.
    pub async fn next(&mut self) -> Result<Vec<Entry>> {
        let mut attempts = Attempts::new(&self.client, "list", self.prefix.trim_end_matches('/'));
        let mut page = Vec::new();
        while let Some(objects) = self.objects.as_mut().filter(|_| page.len() < PAGE) {
            match self.client.in_time(Duration::ZERO, objects.try_next()).await {
                Ok(Some(object)) => {
                    // This leaves out the empty object by which a web console marks a folder.
                    let name =
                        self.client.name_of(&object).filter(|it| it.starts_with(&self.prefix));
                    if let Some(name) = name.filter(|name| self.seen.insert((*name).into())) {
                        page.push(Entry::new(name, object.size, object.last_modified.into()));
                    }
                }
                Ok(None) => self.objects = None,
                Err(failure) => {
                    attempts.failed(failure).await?;
                    self.objects = Some(self.client.list(&self.prefix));
                }
            }
        }
        Ok(page)
    }

    /// Fetches the first page now, and each further one when it is needed.
    pub fn into_listing(self, cancel: &CancelToken) -> Result<Listing> {
        let (runtime, cancel) = (self.client.runtime.clone(), cancel.clone());
        let fetch = move |mut pages: Self| {
            let job = runtime.spawn(async move { Ok((pages.next().await?, pages)) });
            let (page, pages) = job.wait(&cancel)?;
            Result::Ok((page.into_iter(), pages.objects.is_some().then_some(pages)))
        };
        let (mut page, mut rest) = fetch(self)?;
        Ok(Box::new(std::iter::from_fn(move || {
            if page.len() == 0 {
                match fetch(rest.take()?) {
                    Ok(next) => (page, rest) = next,
                    Err(error) => return Some(Err(error)),
                }
            }
            page.next().map(Ok)
        })))
    }
}
