//! What encryption does to the name and the size of an object.

use pgbase_core::names;

/// A tag follows each chunk of plain bytes, and a nonce comes before the first.
pub(crate) const CHUNK: u64 = 64 << 10;
const TAG: u64 = 16;
pub(crate) const NONCE: u64 = 16;

pub(crate) fn encrypted_name(name: &str) -> String {
    format!("{name}{}", names::ENCRYPTED_SUFFIX)
}

/// About how large `plain` bytes become.
pub(crate) fn encrypted_size(plain: u64) -> u64 {
    plain.saturating_add(plain / CHUNK * TAG)
}

/// How far after the header the chunk of this number starts.
pub(crate) fn chunk_offset(number: u64) -> u64 {
    number.saturating_mul(CHUNK + TAG)
}

/// The plain bytes in a sound file whose chunks take `stored` bytes.
pub(crate) fn plain_size(stored: u64) -> u64 {
    stored.saturating_sub(stored.div_ceil(CHUNK + TAG) * TAG)
}
