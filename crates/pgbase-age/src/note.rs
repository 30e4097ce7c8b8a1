//! A short note in a file's header, which can be read without a key.
//!
//! It is a stanza of its own. Every age implementation passes over stanzas that it does not know,
//! and the header's MAC covers them.

use std::collections::HashSet;
use std::io::{BufReader, Read};

use age::{EncryptError, Encryptor};
use age_core::format::{FileKey, Stanza};
use astreamer::ByteSink;
use pgbase_core::{Error, Result};

use crate::AgeKeys;
use crate::encrypt::Encrypt;
use crate::header::Header;

const TAG: &str = "pgbase-note";
const MAX_LENGTH: usize = 256;

/// A recipient that adds the note after its own stanza.
struct Noting<'a> {
    recipient: &'a dyn age::Recipient,
    note: Option<&'a str>,
}

impl age::Recipient for Noting<'_> {
    fn wrap_file_key(&self, key: &FileKey) -> Result<(Vec<Stanza>, HashSet<String>), EncryptError> {
        let (mut stanzas, labels) = self.recipient.wrap_file_key(key)?;
        let stanza =
            |note: &str| Stanza { tag: TAG.into(), args: vec![note.into()], body: Vec::new() };
        stanzas.extend(self.note.map(stanza));
        Ok((stanzas, labels))
    }
}

impl AgeKeys {
    /// A stage that encrypts on its caller's thread, and leaves `note` for anyone to
    /// [read](Self::read_note). A note is 1 to 256 visible ASCII characters.
    pub fn encrypt_with_note(
        &self,
        note: &str,
        next: Box<dyn ByteSink>,
    ) -> Result<Box<dyn ByteSink>> {
        if !(1..=MAX_LENGTH).contains(&note.len()) || !note.bytes().all(|it| it.is_ascii_graphic())
        {
            return Err(Error::other("a note must be 1 to 256 visible ASCII characters"));
        }
        let mut note = Some(note);
        let recipients = self.recipients().iter();
        let noting: Vec<_> =
            recipients.map(|it| Noting { recipient: it.key(), note: note.take() }).collect();
        match Encryptor::with_recipients(noting.iter().map(|it| it as _)) {
            Ok(encryptor) => Ok(Box::new(Encrypt::with(encryptor, next)?)),
            Err(cause) => self.check_recipients().and(Err(Error::other(cause.to_string()))),
        }
    }

    /// The note in the header of `input`, which messages call `name`. Only decrypting the file
    /// shows that the note is authentic.
    pub fn read_note(input: impl Read, name: &str) -> Result<Option<String>> {
        let header = Header::read(&mut BufReader::new(input), name)?.bytes;
        let start = format!("-> {TAG} ");
        let header = String::from_utf8_lossy(&header);
        Ok(header.lines().find_map(|line| line.strip_prefix(&start)).map(String::from))
    }
}
