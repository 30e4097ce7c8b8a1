//! Converts between the digests that stages take and the checksums that manifests hold.

use astreamer::{Digest, DigestAlgorithm, Error, Hasher, Result};
use pgbase_format::manifest::{Checksum, ChecksumAlgorithm};

const PAIRS: [(ChecksumAlgorithm, DigestAlgorithm); 5] = [
    (ChecksumAlgorithm::Crc32c, DigestAlgorithm::Crc32c),
    (ChecksumAlgorithm::Sha224, DigestAlgorithm::Sha224),
    (ChecksumAlgorithm::Sha256, DigestAlgorithm::Sha256),
    (ChecksumAlgorithm::Sha384, DigestAlgorithm::Sha384),
    (ChecksumAlgorithm::Sha512, DigestAlgorithm::Sha512),
];

/// Takes a checksum of the kind that a manifest holds, which may be none.
#[derive(Debug)]
pub struct Checksummer(Option<Hasher>);

impl Checksummer {
    /// One that has seen no bytes.
    pub fn new(algorithm: ChecksumAlgorithm) -> Self {
        Self(digest_algorithm(algorithm).map(Hasher::new))
    }

    /// The checksum of `bytes`.
    pub fn of(algorithm: ChecksumAlgorithm, bytes: impl AsRef<[u8]>) -> Checksum {
        let mut checksummer = Self::new(algorithm);
        checksummer.update(bytes.as_ref());
        checksummer.finish()
    }

    /// Takes the next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        if let Some(hasher) = &mut self.0 {
            hasher.update(bytes);
        }
    }

    /// The checksum of all the bytes.
    pub fn finish(self) -> Checksum {
        let Some(hasher) = self.0 else { return Checksum::NONE };
        from_digest(&hasher.finish()).expect("the algorithm is a manifest's")
    }
}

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
