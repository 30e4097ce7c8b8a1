//! Converts between the digests that stages take and the checksums that manifests hold.

use astreamer::{Digest, DigestAlgorithm, Error, Result};
use pgbase_format::manifest::{Checksum, ChecksumAlgorithm};

const PAIRS: [(ChecksumAlgorithm, DigestAlgorithm); 5] = [
    (ChecksumAlgorithm::Crc32c, DigestAlgorithm::Crc32c),
    (ChecksumAlgorithm::Sha224, DigestAlgorithm::Sha224),
    (ChecksumAlgorithm::Sha256, DigestAlgorithm::Sha256),
    (ChecksumAlgorithm::Sha384, DigestAlgorithm::Sha384),
    (ChecksumAlgorithm::Sha512, DigestAlgorithm::Sha512),
];

/// The digest that gives a manifest's `algorithm`, or `None` if it asks for no checksum.
pub fn digest_algorithm(algorithm: ChecksumAlgorithm) -> Option<DigestAlgorithm> {
    PAIRS.iter().find(|pair| pair.0 == algorithm).map(|pair| pair.1)
}

/// `digest` as a manifest holds it. Fails for an algorithm that manifests do not have.
pub fn from_digest(digest: &Digest) -> Result<Checksum> {
    if let Some(crc) = digest.crc32c() {
        return Ok(Checksum::from_crc32c(crc));
    }
    let pair = PAIRS.iter().find(|pair| pair.1 == digest.algorithm());
    let pair = pair.ok_or_else(|| Error::other("manifests do not have this checksum algorithm"))?;
    Checksum::new(pair.0, digest.as_bytes()).map_err(Error::other)
}
