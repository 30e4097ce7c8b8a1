//! The one spelling of a member's path.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The path of a member that stands for the archive's root.
pub(crate) const ROOT: &[u8] = b".";

/// Drops `.` and empty components. A leading `/` and any `..` stay, for the extractor to refuse.
pub(crate) fn normalize(path: &[u8]) -> Vec<u8> {
    let mut normal = Vec::with_capacity(path.len());
    if path.starts_with(b"/") {
        normal.push(b'/');
    }
    for component in components(path).filter(|component| *component != b".") {
        if normal.last().is_some_and(|&last| last != b'/') {
            normal.push(b'/');
        }
        normal.extend_from_slice(component);
    }
    if normal.is_empty() {
        normal.extend_from_slice(ROOT);
    }
    normal
}

/// The non-empty parts between slashes.
pub(crate) fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|component| !component.is_empty())
}

pub(crate) fn as_path(path: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(path))
}
