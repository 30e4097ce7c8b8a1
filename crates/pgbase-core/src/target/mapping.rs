//! Where tablespaces go.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use crate::TargetError;

/// Sends the tablespace at one absolute path to another.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TablespaceMapping {
    old: PathBuf,
    new: PathBuf,
}

impl TablespaceMapping {
    /// Maps `old` to `new`. Fails unless both are absolute.
    pub fn new(old: impl AsRef<Path>, new: impl AsRef<Path>) -> Result<Self, TargetError> {
        let (old, new) = (old.as_ref(), new.as_ref());
        let reason = match (old.is_absolute(), new.is_absolute()) {
            (true, true) => return Ok(Self { old: normalize(old), new: normalize(new) }),
            (false, _) => "the old directory is not an absolute path",
            (_, false) => "the new directory is not an absolute path",
        };
        let mapping = [old.as_os_str(), new.as_os_str()].join(OsStr::new("="));
        Err(TargetError::InvalidMapping { mapping, reason })
    }

    /// Reads `OLD=NEW`, in which `\=` stands for a `=` that is part of a path. Fails with
    /// [`TargetError::InvalidMapping`] unless it is two absolute paths.
    pub fn parse(text: impl AsRef<OsStr>) -> Result<Self, TargetError> {
        let text = text.as_ref();
        let mut sides = Vec::new();
        let mut side = Vec::new();
        for &byte in text.as_bytes() {
            match (byte, side.last_mut()) {
                (b'=', Some(escape @ b'\\')) => *escape = b'=',
                (b'=', _) => sides.push(OsString::from_vec(std::mem::take(&mut side))),
                _ => side.push(byte),
            }
        }
        sides.push(OsString::from_vec(side));
        let reason = match &sides[..] {
            [old, new] if !old.is_empty() && !new.is_empty() => return Self::new(old, new),
            [_] | [_, _] => "it must be OLDDIR=NEWDIR",
            _ => "it has several \"=\" signs; write \"\\=\" for one that is part of a path",
        };
        Err(TargetError::InvalidMapping { mapping: text.into(), reason })
    }

    /// The location on the source.
    pub fn old_location(&self) -> &Path {
        &self.old
    }

    /// The location in the output.
    pub fn new_location(&self) -> &Path {
        &self.new
    }

    /// Whether this mapping is for a tablespace at `location`. Links are not resolved, since the
    /// location is often on another host.
    pub fn matches(&self, location: &Path) -> bool {
        self.old == normalize(location)
    }
}

fn normalize(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir if path.is_absolute() => _ = normal.pop(),
            component => normal.push(component),
        }
    }
    normal
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_and_spelling_are_understood() {
        let mapping = TablespaceMapping::parse(r"/a\=b//x/../c/=/new\=dir/.").unwrap();
        assert!(mapping.matches(Path::new("/a=b/c")));
        assert!(!mapping.matches(Path::new("/a=b")));
        assert_eq!(mapping.new_location().as_os_str(), "/new=dir");
    }

    #[test]
    fn malformed_mappings_name_their_fault() {
        for (text, fault) in [
            ("/a", "OLDDIR=NEWDIR"),
            ("=/b", "OLDDIR=NEWDIR"),
            ("/a=", "OLDDIR=NEWDIR"),
            ("/a=/b=/c", "several"),
            ("a=/b", "old directory"),
            ("/a=b", "new directory"),
        ] {
            let message = TablespaceMapping::parse(text).unwrap_err().to_string();
            assert!(message.contains(fault), "{text}: {message}");
        }
    }
}
