//! What encryption does to the name and the size of an object.

use pgbase_core::names;

/// A tag follows each chunk of plain bytes, and a nonce comes before the first.
pub(crate) const CHUNK: u64 = 64 << 10;
const TAG: u64 = 16;
const NONCE: u64 = 16;

pub(crate) fn encrypted_name(name: &str) -> String {
    format!("{name}{}", names::ENCRYPTED_SUFFIX)
}

/// The name under which a stored object is shown. A manifest's outline is not shown.
pub(crate) fn plain_name(stored: &str) -> Option<&str> {
    let is_outline = stored.rsplit('/').next() == Some(names::MANIFEST_OUTLINE);
    (!is_outline).then(|| stored.strip_suffix(names::ENCRYPTED_SUFFIX).unwrap_or(stored))
}

/// About how large `plain` bytes become.
pub(crate) fn encrypted_size(plain: u64) -> u64 {
    plain.saturating_add(plain / CHUNK * TAG)
}

/// The plain bytes in a sound file that has `after_header` bytes after its header.
pub(crate) fn plain_size(after_header: u64) -> u64 {
    let chunks = after_header.saturating_sub(NONCE);
    chunks.saturating_sub(chunks.div_ceil(CHUNK + TAG) * TAG)
}
