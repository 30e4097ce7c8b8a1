use std::fmt;

use crate::event::split_string;
use crate::{Error, Result};

/// The fields of an error or a notice.
///
/// Values are bytes, because a server reports in its own encoding. `Display` gives the severity and the message, then
/// any detail and hint on lines of their own. Control characters, line breaks too, and bytes that are not UTF-8 are
/// escaped, so a name that the server quotes cannot pass for a line of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fields<'a> {
    body: &'a [u8],
}

impl<'a> Fields<'a> {
    /// Reads the body of an ErrorResponse or NoticeResponse. Fails unless each field, and the list, is terminated.
    pub fn parse(body: &'a [u8]) -> Result<Self> {
        let mut rest = body;
        while let Some((_, _, after)) = split_field(rest) {
            rest = after;
        }
        match rest {
            [0] => Ok(Self { body }),
            _ => Err(Error::malformed("error or notice", "its fields are not properly terminated")),
        }
    }

    /// The message's body. Copy it to keep the report, and give the copy to [`Fields::parse`].
    pub fn as_bytes(&self) -> &'a [u8] {
        self.body
    }

    /// Each field's type byte and value, in the order sent.
    pub fn iter(&self) -> impl Iterator<Item = (u8, &'a [u8])> + Clone + use<'a> {
        let mut rest = self.body;
        std::iter::from_fn(move || {
            let (kind, value, after) = split_field(rest)?;
            rest = after;
            Some((kind, value))
        })
    }

    /// The field with this type byte.
    pub fn get(&self, kind: u8) -> Option<&'a [u8]> {
        self.iter().find_map(|(found, value)| (found == kind).then_some(value))
    }

    /// `ERROR`, `FATAL`, `WARNING` and so on, untranslated where the server sends that form. Empty if absent.
    pub fn severity(&self) -> &'a [u8] {
        self.get(b'V').or_else(|| self.get(b'S')).unwrap_or_default()
    }

    /// The five-character SQLSTATE. Empty if absent.
    pub fn code(&self) -> &'a [u8] {
        self.get(b'C').unwrap_or_default()
    }

    /// The main message. Empty if absent.
    pub fn message(&self) -> &'a [u8] {
        self.get(b'M').unwrap_or_default()
    }

    /// More about the cause.
    pub fn detail(&self) -> Option<&'a [u8]> {
        self.get(b'D')
    }

    /// Advice on what to do.
    pub fn hint(&self) -> Option<&'a [u8]> {
        self.get(b'H')
    }
}

fn split_field(bytes: &[u8]) -> Option<(u8, &[u8], &[u8])> {
    let (&kind, rest) = bytes.split_first().filter(|(kind, _)| **kind != 0)?;
    let (value, rest) = split_string(rest)?;
    Some((kind, value, rest))
}

impl fmt::Display for Fields<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", Escaped(self.severity()), Escaped(self.message()))?;
        for (label, value) in [("DETAIL", self.detail()), ("HINT", self.hint())] {
            if let Some(value) = value {
                write!(f, "\n{label}: {}", Escaped(value))?;
            }
        }
        Ok(())
    }
}

struct Escaped<'a>(&'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for chunk in self.0.utf8_chunks() {
            for character in chunk.valid().chars() {
                match character.is_control() {
                    true => write!(f, "{}", character.escape_default())?,
                    false => write!(f, "{character}")?,
                }
            }
            write!(f, "{}", chunk.invalid().escape_ascii())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Fields<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries =
            self.iter().map(|(kind, value)| (char::from(kind), String::from_utf8_lossy(value)));
        f.debug_map().entries(entries).finish()
    }
}
