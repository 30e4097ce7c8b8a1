//! Keywords with their values, which need not be UTF-8: passwords and paths often are not.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{invalid, keywords};
use crate::ClientError;

#[derive(Clone, Default)]
pub(crate) struct Values(BTreeMap<&'static str, Vec<u8>>);

impl Values {
    /// Replaces a value. An empty one unsets it.
    pub(super) fn set(&mut self, keyword: &[u8], value: Vec<u8>) -> Result<(), ClientError> {
        if keyword == b"requiressl" {
            let mode = if value.starts_with(b"1") { "require" } else { "prefer" };
            return self.set(b"sslmode", mode.into());
        }
        let unknown = || invalid(format_args!("unknown option \"{}\"", keyword.escape_ascii()));
        let name = keywords::find(keyword).ok_or_else(unknown)?.name;
        if value.contains(&0) {
            return Err(invalid(format_args!("{name} holds a zero byte")));
        }
        if value.is_empty() {
            self.0.remove(name);
        } else {
            self.0.insert(name, value);
        }
        Ok(())
    }

    /// Supplies a value that nothing of higher rank has.
    pub(super) fn fill(&mut self, keyword: &'static str, value: impl Into<Vec<u8>>) {
        self.0.entry(keyword).or_insert_with(|| value.into());
    }

    /// The value that was given, unless it is empty.
    pub fn bytes(&self, keyword: &str) -> Option<&[u8]> {
        debug_assert!(keywords::find(keyword.as_bytes()).is_some(), "{keyword}");
        self.0.get(keyword).map(Vec::as_slice).filter(|value| !value.is_empty())
    }

    pub fn path(&self, keyword: &str) -> Option<PathBuf> {
        self.bytes(keyword).map(|bytes| OsStr::from_bytes(bytes).into())
    }

    /// The value that was given, or else the default, which may be empty.
    pub fn text(&self, keyword: &str) -> Result<&str, ClientError> {
        match self.bytes(keyword) {
            Some(bytes) => {
                str::from_utf8(bytes).map_err(|_| invalid(format_args!("{keyword} is not UTF-8")))
            }
            None => Ok(keywords::find(keyword.as_bytes()).map_or("", |keyword| keyword.default)),
        }
    }

    pub(super) fn integer(&self, keyword: &str) -> Result<Option<i32>, ClientError> {
        let text = self.text(keyword)?;
        let malformed = |_| invalid(format_args!("{keyword} must be an integer, not {text:?}"));
        (!text.is_empty()).then(|| text.trim_ascii().parse().map_err(malformed)).transpose()
    }

    pub(super) fn choice<T: Copy>(
        &self,
        keyword: &str,
        choices: &[(&str, T)],
    ) -> Result<T, ClientError> {
        let text = self.text(keyword)?;
        choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|it| it.0).filter(|it| !it.is_empty()).collect();
            invalid(format_args!("{keyword} must be one of {}, not {text:?}", names.join(", ")))
        })
    }
}

impl fmt::Debug for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.0.iter().map(|(keyword, value)| {
            let secret = keywords::is_secret(keyword.as_bytes());
            (keyword, String::from_utf8_lossy(if secret { b"(hidden)" } else { value }))
        });
        f.debug_map().entries(entries).finish()
    }
}
