use std::fmt;
use std::str::FromStr;

use crate::error::quote;
use crate::{Error, Result};

/// How a file's checksum is computed. It displays as in a manifest, and parses in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ChecksumAlgorithm {
    /// No checksum.
    None,
    /// CRC-32C, the server's default.
    #[default]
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

impl ChecksumAlgorithm {
    /// The name that manifests and `BASE_BACKUP` use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::None => "NONE",
            Self::Crc32c => "CRC32C",
            Self::Sha224 => "SHA224",
            Self::Sha256 => "SHA256",
            Self::Sha384 => "SHA384",
            Self::Sha512 => "SHA512",
        }
    }

    /// The size of a checksum, in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::None => 0,
            Self::Crc32c => 4,
            Self::Sha224 => 28,
            Self::Sha256 => 32,
            Self::Sha384 => 48,
            Self::Sha512 => 64,
        }
    }
}

impl fmt::Display for ChecksumAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Fails on a name that a manifest cannot hold.
impl FromStr for ChecksumAlgorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all =
            [Self::None, Self::Crc32c, Self::Sha224, Self::Sha256, Self::Sha384, Self::Sha512];
        all.into_iter().find(|algorithm| algorithm.name().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let reason =
                    format!("{} is not one of {}", quote(name), all.map(Self::name).join(", "));
                Error::invalid("checksum algorithm", reason)
            },
        )
    }
}

/// A file's checksum and its algorithm. It displays as the hexadecimal digits that a manifest holds.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Checksum {
    algorithm: ChecksumAlgorithm,
    /// Zero past the algorithm's size.
    bytes: [u8; 64],
}

impl Checksum {
    /// The absence of a checksum.
    pub const NONE: Self = Self { algorithm: ChecksumAlgorithm::None, bytes: [0; 64] };

    /// A checksum from its bytes in a manifest's order, which for CRC-32C is the machine's own.
    ///
    /// Fails unless they are as many as `algorithm` gives.
    pub fn new(algorithm: ChecksumAlgorithm, bytes: &[u8]) -> Result<Self> {
        if bytes.len() != algorithm.size() {
            let reason =
                format!("{algorithm} takes {} bytes, not {}", algorithm.size(), bytes.len());
            return Err(Error::invalid("checksum", reason));
        }
        let mut checksum = Self { algorithm, ..Self::NONE };
        checksum.bytes[..bytes.len()].copy_from_slice(bytes);
        Ok(checksum)
    }

    /// A CRC-32C from its value.
    pub fn from_crc32c(crc: u32) -> Self {
        let mut checksum = Self { algorithm: ChecksumAlgorithm::Crc32c, ..Self::NONE };
        checksum.bytes[..4].copy_from_slice(&crc.to_ne_bytes());
        checksum
    }

    pub(super) fn from_hex(algorithm: ChecksumAlgorithm, text: &str) -> Option<Self> {
        let mut checksum = Self { algorithm, ..Self::NONE };
        hex::decode_to_slice(text, &mut checksum.bytes[..algorithm.size()]).ok()?;
        Some(checksum)
    }

    /// The algorithm.
    pub fn algorithm(&self) -> ChecksumAlgorithm {
        self.algorithm
    }

    /// The bytes, in a manifest's order.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.algorithm.size()]
    }

    /// The value, if this is a CRC-32C.
    pub fn crc32c(&self) -> Option<u32> {
        (self.algorithm == ChecksumAlgorithm::Crc32c).then(|| crate::native::u32_at(&self.bytes, 0))
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = &mut [0; 128][..2 * self.algorithm.size()];
        hex::encode_to_slice(self.as_bytes(), digits).map_err(|_| fmt::Error)?;
        f.pad(str::from_utf8(digits).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Debug for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({self})", self.algorithm)
    }
}
