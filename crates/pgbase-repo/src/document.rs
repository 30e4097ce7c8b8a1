//! The JSON objects of a repository. Each states its format version, and ends in a checksum.

use pgbase_core::{CancelToken, Error, Result};
use pgbase_storage::Storage;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{RepositoryError, object};

/// The only format version so far.
pub(crate) const VERSION: u64 = 1;
/// A record of a backup of 20 TB lists some 20,000 volumes, in under 4 MiB.
const MAX_SIZE: u64 = 64 << 20;

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u64,
    #[serde(flatten)]
    contents: &'a T,
}

#[derive(Deserialize)]
struct Header {
    version: u64,
}

/// The last two lines of a document, which cover the `body` before them.
fn trailer(body: &[u8]) -> String {
    format!("  \"blake3\": \"{}\"\n}}\n", blake3::hash(body))
}

pub(crate) fn encode(contents: &impl Serialize) -> Result<Vec<u8>> {
    let text = serde_json::to_string_pretty(&Versioned { version: VERSION, contents });
    let body = format!("{},\n", text.map_err(Error::other)?.trim_end_matches('}').trim_end());
    Ok([body.as_bytes(), trailer(body.as_bytes()).as_bytes()].concat())
}

/// Parses a document, which messages call `name`.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], name: &str) -> Result<T> {
    let damaged = |cause| RepositoryError::damaged(name, cause);
    let Header { version } = serde_json::from_slice(bytes).map_err(damaged)?;
    // A later version may be checked in another way, so this comes first.
    if version > VERSION {
        let object = name.into();
        return Err(
            RepositoryError::NewerFormat { object, expected: VERSION, actual: version }.into()
        );
    }
    let (body, last_lines) = bytes.split_at(bytes.len().saturating_sub(trailer(&[]).len()));
    if last_lines != trailer(body).as_bytes() {
        return Err(RepositoryError::damaged(name, "it does not match its checksum"));
    }
    serde_json::from_slice(bytes).map_err(damaged)
}

/// The document `name`, or `None` if it is surely absent.
pub(crate) fn read<T: DeserializeOwned>(
    storage: &dyn Storage,
    name: &str,
    cancel: &CancelToken,
) -> Result<Option<T>> {
    let bytes = object::read(storage, name, MAX_SIZE, cancel)?;
    bytes.map(|bytes| decode(&bytes, &object::describe(storage, name))).transpose()
}

/// Makes a durable document. Fails with the kind `AlreadyExists` if the name is taken.
pub(crate) fn write(
    storage: &dyn Storage,
    name: &str,
    contents: &impl Serialize,
    cancel: &CancelToken,
) -> Result<()> {
    object::write(storage, name, &encode(contents)?, cancel)
}

/// For `#[serde(with)]`: a value that is stored as its text. Many readers of JSON would round a
/// 64-bit number.
pub(crate) mod text {
    use std::fmt::Display;
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(value: &impl Display, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(value)
    }

    pub fn deserialize<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(
        input: D,
    ) -> Result<T, D::Error> {
        String::deserialize(input)?.parse().map_err(de::Error::custom)
    }
}

/// As [`text`], for a value that may be `null`.
pub(crate) mod optional_text {
    use std::fmt::Display;
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    pub fn serialize<S: Serializer>(
        value: &Option<impl Display>,
        output: S,
    ) -> Result<S::Ok, S::Error> {
        value.as_ref().map(ToString::to_string).serialize(output)
    }

    pub fn deserialize<'de, T: FromStr<Err: Display>, D: Deserializer<'de>>(
        input: D,
    ) -> Result<Option<T>, D::Error> {
        let text = Option::<String>::deserialize(input)?;
        text.map(|text| text.parse().map_err(de::Error::custom)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use pgbase_core::ErrorKind;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note {
        text: String,
    }

    #[test]
    fn no_changed_or_missing_byte_passes() {
        let note = Note { text: "a \"brace\" }".into() };
        let bytes = encode(&note).unwrap();
        assert_eq!(decode::<Note>(&bytes, "note").unwrap(), note);
        for position in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[position] ^= 1;
            for bad in [&changed[..], &bytes[..position]] {
                assert_eq!(decode::<Note>(bad, "note").unwrap_err().kind(), ErrorKind::Corrupt);
            }
        }
    }

    #[test]
    fn a_newer_version_is_named() {
        let error = decode::<Note>(br#"{"version": 7, "words": []}"#, "note").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("format version 7"), "{error}");
    }
}
