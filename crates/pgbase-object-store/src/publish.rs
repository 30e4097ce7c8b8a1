//! Makes an object of an upload without replacing one, and makes sure that it is there.
//!
//! Every service takes a condition on a single request. For parts, S3 takes one too. Azure discards
//! all other blocks of a name when it makes an object, so of two writers that have sent theirs and
//! found the name free, only one can join them. Google has neither, but can copy on a condition.

use astreamer::{Error, ErrorKind, Result};
use object_store::multipart::PartId;
use object_store::{Attribute, AttributeValue, Attributes, MultipartId, PutPayload};

use crate::client::Client;
use crate::listing::Pages;
use crate::upload::ABORT_PATIENCE;
use crate::{BucketError, BucketStorage, random};

/// The prefix of objects whose parts were joined, but which are not yet copied to their names.
pub(crate) const STAGING: &str = ".pgbase_upload_";

/// The metadata by which an upload knows its own object, when a repeated request finds the name taken.
const WRITER: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("pgbaseupload"));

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
    Whole(PutPayload),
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
            Contents::Whole(payload) => {
                client.put(&self.name, payload, self.attributes(), is_conditional).await
            }
            Contents::Parts(id, parts) if self.parts_name == self.name => {
                client.complete_upload(&self.name, &id, &parts, is_conditional).await
            }
            Contents::Parts(id, parts) => {
                client.complete_upload(&self.parts_name, &id, &parts, false).await?;
                let answer = client.copy_if_absent(&self.parts_name, &self.name).await?;
                client.delete(&self.parts_name).await.map(|()| answer)
            }
        }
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
    use std::sync::Arc;

    use futures_util::StreamExt;
    use object_store::memory::InMemory;

    use super::*;
    use crate::parts::Limits;

    /// Like Google, `InMemory` joins parts over whatever has the name.
    #[test]
    fn of_two_writers_that_found_a_name_free_on_google_only_the_first_succeeds() {
        let client = Client::new(Arc::new(InMemory::new()), "p".into(), "gs://b/p".into()).unwrap();
        let storage = BucketStorage::new(client.clone(), Limits::GOOGLE);
        let write = |text: &'static str| {
            let to = Destination::new(&storage, "a");
            let job = client.spawn(|client| async move {
                let id = client.begin_upload(&to.parts_name, to.attributes()).await?;
                let part = client.put_part(&to.parts_name, &id, 0, text.into()).await?;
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
