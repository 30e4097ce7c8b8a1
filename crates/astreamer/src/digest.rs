//! Checksum algorithms and their results.

use std::fmt;

use sha2::Digest as _;

use crate::crc32c::Crc32c;

/// A way to compute a checksum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DigestAlgorithm {
    /// CRC-32C (Castagnoli). By far the fastest; it finds accidents, not tampering.
    Crc32c,
    /// SHA-224.
    Sha224,
    /// SHA-256.
    Sha256,
    /// SHA-384.
    Sha384,
    /// SHA-512.
    Sha512,
}

impl DigestAlgorithm {
    const fn digest_length(self) -> usize {
        match self {
            Self::Crc32c => 4,
            Self::Sha224 => 28,
            Self::Sha256 => 32,
            Self::Sha384 => 48,
            Self::Sha512 => 64,
        }
    }
}

/// A finished checksum. It displays as [`as_bytes`](Self::as_bytes) in lowercase hexadecimal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest {
    algorithm: DigestAlgorithm,
    bytes: [u8; DigestAlgorithm::Sha512.digest_length()],
}

impl Digest {
    fn new(algorithm: DigestAlgorithm, value: &[u8]) -> Self {
        let mut bytes = [0; _];
        bytes[..value.len()].copy_from_slice(value);
        Self { algorithm, bytes }
    }

    /// What computed it.
    pub fn algorithm(&self) -> DigestAlgorithm {
        self.algorithm
    }

    /// The checksum itself. A CRC is big-endian.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.algorithm.digest_length()]
    }

    /// The checksum as a number, if it is a CRC-32C.
    pub fn crc32c(&self) -> Option<u32> {
        let [a, b, c, d, ..] = self.bytes;
        (self.algorithm == DigestAlgorithm::Crc32c).then_some(u32::from_be_bytes([a, b, c, d]))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}({self})", self.algorithm)
    }
}

/// Computes a checksum piece by piece, with the CPU's instructions for it where there are any.
#[derive(Debug, Clone)]
pub struct Hasher(State);

#[derive(Debug, Clone)]
enum State {
    Crc32c(Crc32c),
    Sha224(sha2::Sha224),
    Sha256(sha2::Sha256),
    Sha384(sha2::Sha384),
    Sha512(sha2::Sha512),
}

impl Hasher {
    /// A hasher that has seen no bytes.
    pub fn new(algorithm: DigestAlgorithm) -> Self {
        Self(match algorithm {
            DigestAlgorithm::Crc32c => State::Crc32c(Crc32c::new()),
            DigestAlgorithm::Sha224 => State::Sha224(sha2::Sha224::new()),
            DigestAlgorithm::Sha256 => State::Sha256(sha2::Sha256::new()),
            DigestAlgorithm::Sha384 => State::Sha384(sha2::Sha384::new()),
            DigestAlgorithm::Sha512 => State::Sha512(sha2::Sha512::new()),
        })
    }

    /// Takes the next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            State::Crc32c(state) => state.update(bytes),
            State::Sha224(state) => state.update(bytes),
            State::Sha256(state) => state.update(bytes),
            State::Sha384(state) => state.update(bytes),
            State::Sha512(state) => state.update(bytes),
        }
    }

    /// The checksum of all the bytes taken.
    pub fn finish(self) -> Digest {
        match self.0 {
            State::Crc32c(state) => {
                Digest::new(DigestAlgorithm::Crc32c, &state.finish().to_be_bytes())
            }
            State::Sha224(state) => Digest::new(DigestAlgorithm::Sha224, &state.finalize()),
            State::Sha256(state) => Digest::new(DigestAlgorithm::Sha256, &state.finalize()),
            State::Sha384(state) => Digest::new(DigestAlgorithm::Sha384, &state.finalize()),
            State::Sha512(state) => Digest::new(DigestAlgorithm::Sha512, &state.finalize()),
        }
    }
}
