//! Makes an object of an upload without replacing one, and makes sure that it is there.

use astreamer::{Error, ErrorKind, Result};
use object_store::multipart::PartId;
use object_store::{Attribute, AttributeValue, Attributes, MultipartId, PutPayload};

use crate::client::Client;
use crate::listing::Pages;
use crate::{BucketError, random};

/// The metadata by which an upload knows its own object, when a repeated request finds the name taken.
const WRITER: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("pgbaseupload"));

/// The object that an upload is to become.
pub(crate) struct Destination {
    pub client: Client,
    pub name: String,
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
    pub fn new(client: &Client, name: &str, is_claimed: bool) -> Self {
        let writer = (!is_claimed).then(|| format!("{:016x}{:016x}", random(), random()).into());
        Self { client: client.clone(), name: name.into(), writer }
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
            Contents::Parts(id, parts) => {
                client.complete_upload(&self.name, &id, &parts, is_conditional).await
            }
        }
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
                Ok((object, attributes)) => {
                    let writer = attributes.get(&WRITER).cloned();
                    return Ok(Some(Found { bytes: object.size, writer }));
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
