//! Makes an object of an upload without replacing one, and makes sure that it is there.
//!
//! Every service takes a condition on a single request. For parts, S3 and Azure take one too.
//! Google does not, but can copy on a condition.

use std::sync::Arc;

use astreamer::{Error, ErrorKind, Result};
use object_store::multipart::PartId;
use object_store::{Attribute, AttributeValue, Attributes, MultipartId};
use pgbase_storage::LEFTOVER_LIMIT;

use crate::body::Body;
use crate::client::Client;
use crate::listing::Pages;
use crate::protocol::Dialect;
use crate::upload::ABORT_PATIENCE;
use crate::{BucketError, BucketStorage, random};

/// The prefix of objects whose parts were joined, but which are not yet copied to their names.
pub(crate) const STAGING: &str = ".pgbase_upload_";

/// The metadata by which an upload knows its own object, when a repeated request finds the name taken.
pub(crate) const WRITER_KEY: &str = "pgbaseupload";
const WRITER: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed(WRITER_KEY));

/// The object that an upload is to become.
pub(crate) struct Destination {
    pub client: Client,
    pub name: String,
    /// The name that parts are sent to.
    pub parts_name: String,
    /// Set unless a backup's claim keeps other writers out. It makes the write conditional.
    pub writer: Option<AttributeValue>,
}

pub(crate) enum Contents {
    Whole(Arc<Body>),
    Parts(MultipartId, Vec<PartId>),
}

/// How the service answered a write.
#[derive(PartialEq)]
pub(crate) enum Answer {
    Stored,
    NameTaken,
    /// The parts were joined, or the upload is gone, as it is when an earlier reply was lost.
    Unconfirmed,
}

struct Found {
    bytes: u64,
    writer: Option<AttributeValue>,
}

impl Destination {
    pub fn new(storage: &BucketStorage, name: &str) -> Self {
        let writer = (!storage.is_claimed).then(|| format!("{:016x}{:016x}", random(), random()));
        let parts_name = match &writer {
            Some(writer) if storage.limits.needs_staging => format!("{STAGING}{writer}"),
            _ => name.into(),
        };
        let (client, writer) = (storage.client.clone(), writer.map(Into::into));
        Self { client, name: name.into(), parts_name, writer }
    }

    /// A name that no other run uses and no listing shows.
    pub fn for_trial(storage: &BucketStorage) -> Self {
        let name = format!("{STAGING}{:016x}{:016x}", random(), random());
        Self { client: storage.client.clone(), parts_name: name.clone(), name, writer: None }
    }

    /// Writes `body` twice on the condition that the name is free, and fails if both are stored.
    pub async fn require_condition(&self, body: Arc<Body>) -> Result<()> {
        let (client, name) = (&self.client, &self.name);
        client.put(name, Arc::clone(&body), self.attributes(), true).await?;
        let second = client.put(name, body, self.attributes(), true).await;
        self.remove_leftover(client.delete(name)).await;
        if second? != Answer::Stored {
            return Ok(());
        }
        let reason = "the service ignores conditional writes (If-None-Match), so one writer could \
                      replace the objects of another";
        let (url, kind) = (client.url(), ErrorKind::Unsupported);
        Err(BucketError::Request { action: "use", url, reason: reason.into(), kind }.into())
    }

    pub fn attributes(&self) -> Attributes {
        self.writer.iter().map(|writer| (WRITER, writer.clone())).collect()
    }

    /// Looks before writing, since some servers silently ignore a condition.
    pub async fn require_free(&self) -> Result<()> {
        if self.writer.is_some() && self.find().await?.is_some() {
            return Err(self.taken());
        }
        Ok(())
    }

    pub async fn write(&self, contents: Contents) -> Result<Answer> {
        let (client, is_conditional) = (&self.client, self.writer.is_some());
        match contents {
            Contents::Whole(body) => {
                let answer =
                    client.put(&self.name, body.clone(), self.attributes(), is_conditional).await?;
                let is_azure = matches!(client.dialect(), Some(Dialect::Azure(_)));
                if is_azure && answer == Answer::NameTaken && self.find().await?.is_none() {
                    return self.write_as_block(body).await;
                }
                Ok(answer)
            }
            Contents::Parts(id, parts) if self.parts_name == self.name => {
                client.complete_upload(&self.name, &id, parts, self.writer.as_deref()).await
            }
            Contents::Parts(id, parts) => {
                client.complete_upload(&self.parts_name, &id, parts, None).await?;
                let answer = client.copy_if_absent(&self.parts_name, &self.name).await?;
                self.remove_leftover(client.delete(&self.parts_name)).await;
                Ok(answer)
            }
        }
    }

    /// Azurite refuses a single request for a name that has only the blocks of an abandoned upload.
    async fn write_as_block(&self, body: Arc<Body>) -> Result<Answer> {
        let (client, name) = (&self.client, &self.name);
        let (id, mut parts) = (client.begin_upload(name, self.attributes()).await?, Vec::new());
        if body.len() > 0 {
            parts.push(client.put_part(name, &id, 0, body).await?);
        }
        client.complete_upload(name, &id, parts, self.writer.as_deref()).await
    }

    /// An object is no worse for what its upload left behind, and the role may not be able to delete.
    pub async fn remove_leftover(&self, removal: impl Future<Output = Result<()>>) {
        let cause = match tokio::time::timeout(LEFTOVER_LIMIT, removal).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the service does not answer".into(),
        };
        let url = self.client.url_of(&self.parts_name);
        self.client.context.warn(format_args!("the upload {url} is left over: {cause}"));
    }

    /// Removes the parts of an upload, and what they may have been joined into.
    pub async fn discard(&self, id: &MultipartId) -> Result<()> {
        let mut client = self.client.clone();
        client.patience = client.patience.min(ABORT_PATIENCE);
        client.abort_upload(&self.parts_name, id).await?;
        if self.parts_name != self.name {
            client.delete(&self.parts_name).await?;
        }
        Ok(())
    }

    /// Fails unless the object is there, with `bytes` bytes, and is this upload's.
    pub async fn confirm(&self, answer: Answer, bytes: u64) -> Result<()> {
        if answer == Answer::Stored {
            return Ok(());
        }
        let found = self.find().await?;
        let is_foreign = |found: &Found| match &found.writer {
            Some(writer) => Some(writer) != self.writer.as_ref(),
            None => answer == Answer::NameTaken,
        };
        match found {
            Some(found) if is_foreign(&found) => Err(self.taken()),
            Some(found) if found.bytes == bytes => Ok(()),
            _ => Err(BucketError::NotStored { url: self.client.url_of(&self.name), bytes }.into()),
        }
    }

    fn taken(&self) -> Error {
        BucketError::Exists { url: self.client.url_of(&self.name) }.into()
    }

    /// Writing needs no right to get objects, so a backup and a refused key look in the listing.
    async fn find(&self) -> Result<Option<Found>> {
        if self.writer.is_some() {
            match self.client.head(&self.name).await {
                Ok(reply) => {
                    let writer = reply.attributes.get(&WRITER).cloned();
                    return Ok(Some(Found { bytes: reply.meta.size, writer }));
                }
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Denied => {}
                Err(error) => return Err(error),
            }
        }
        let mut pages = Pages::new(&self.client, self.name.trim_end_matches(|it| it != '/'));
        loop {
            let page = pages.next().await?;
            let entry = page.iter().find(|entry| entry.name == self.name);
            if entry.is_some() || page.is_empty() {
                return Ok(entry.map(|entry| Found { bytes: entry.stored_size, writer: None }));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;
    use object_store::memory::InMemory;

    use super::*;
    use crate::body::BodyWriter;
    use crate::parts::Limits;

    /// Like Google, `InMemory` joins parts over whatever has the name.
    #[test]
    fn of_two_writers_that_found_a_name_free_on_google_only_the_first_succeeds() {
        let client = Client::new(Arc::new(InMemory::new()), "p".into(), "gs://b/p".into()).unwrap();
        let storage = BucketStorage::new(client.clone(), Limits::GOOGLE);
        let write = |text: &'static str| {
            let to = Destination::new(&storage, "a");
            let mut body = BodyWriter::new(&client.runtime.pool, None);
            body.push(text.as_bytes()).unwrap();
            let job = client.spawn(|client| async move {
                let id = client.begin_upload(&to.parts_name, to.attributes()).await?;
                let part = client.put_part(&to.parts_name, &id, 0, body.take().into()).await?;
                let answer = to.write(Contents::Parts(id, vec![part])).await?;
                assert_eq!(client.list("").count().await, 1);
                to.confirm(answer, 4).await
            });
            job.wait(&astreamer::CancelToken::new())
        };
        write("kept").unwrap();
        assert_eq!(write("late").unwrap_err().kind(), ErrorKind::AlreadyExists);
    }
}
