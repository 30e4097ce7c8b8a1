//! Takes the checksums that manifests hold.

use astreamer::{DigestAlgorithm, Hasher};
use pgbase_format::manifest::{Checksum, ChecksumAlgorithm};

/// Takes a checksum of the kind that a manifest holds, which may be none.
#[derive(Debug)]
pub struct Checksummer(ChecksumAlgorithm, Option<Hasher>);

impl Checksummer {
    /// One that has seen no bytes.
    pub fn new(algorithm: ChecksumAlgorithm) -> Self {
        let digest = match algorithm {
            ChecksumAlgorithm::Crc32c => Some(DigestAlgorithm::Crc32c),
            ChecksumAlgorithm::Sha224 => Some(DigestAlgorithm::Sha224),
            ChecksumAlgorithm::Sha256 => Some(DigestAlgorithm::Sha256),
            ChecksumAlgorithm::Sha384 => Some(DigestAlgorithm::Sha384),
            ChecksumAlgorithm::Sha512 => Some(DigestAlgorithm::Sha512),
            _ => None,
        };
        Self(algorithm, digest.map(Hasher::new))
    }

    /// The checksum of `bytes`.
    pub fn of(algorithm: ChecksumAlgorithm, bytes: impl AsRef<[u8]>) -> Checksum {
        let mut checksummer = Self::new(algorithm);
        checksummer.update(bytes.as_ref());
        checksummer.finish()
    }

    /// Takes the next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        if let Some(hasher) = &mut self.1 {
            hasher.update(bytes);
        }
    }

    /// The checksum of all the bytes.
    pub fn finish(self) -> Checksum {
        let Some(digest) = self.1.map(Hasher::finish) else { return Checksum::NONE };
        match digest.crc32c() {
            Some(crc) => Checksum::from_crc32c(crc),
            None => Checksum::new(self.0, digest.as_bytes()).expect("the size is the algorithm's"),
        }
    }
}
