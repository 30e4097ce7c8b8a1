//! The archives that make up a backup.

use std::fmt;
use std::path::{Path, PathBuf};

use astreamer::Codec;

use crate::names;

/// One of the archives that make up a backup.
///
/// A target stores one that it does not know under its [`file_name`](Self::file_name).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Archive {
    /// The data directory.
    Base,
    /// The tablespace with this OID. Its members' paths start at the tablespace's location.
    Tablespace(u32),
    /// WAL that arrives beside the data. Its members' paths start inside `pg_wal`.
    Wal,
}

impl Archive {
    /// The name of the archive in a tar backup, such as `base.tar.zst`.
    pub fn file_name(self, codec: Option<Codec>) -> String {
        match codec {
            Some(codec) => format!("{self}.tar.{}", codec.extension()),
            None => format!("{self}.tar"),
        }
    }

    /// The archive and codec that a file of a tar backup holds, going by its name.
    pub fn from_file_name(name: &str) -> Option<(Self, Option<Codec>)> {
        let (stem, suffix) = name.split_once('.')?;
        let codec = match suffix {
            "tar" => None,
            "tar.gz" | "tgz" => Some(Codec::Gzip),
            "tar.lz4" => Some(Codec::Lz4),
            "tar.zst" => Some(Codec::Zstd),
            _ => return None,
        };
        let archive = match stem {
            "base" => Self::Base,
            names::WAL_DIRECTORY => Self::Wal,
            oid if oid.bytes().all(|byte| byte.is_ascii_digit()) => {
                Self::Tablespace(oid.parse().ok()?)
            }
            _ => return None,
        };
        Some((archive, codec))
    }

    /// The name of the WAL segment at `path` in this archive, if it is named and placed as one.
    pub fn segment_name(self, path: &[u8]) -> Option<&[u8]> {
        let name = match self {
            Self::Base => names::below(names::WAL_DIRECTORY, path)?,
            Self::Wal => path,
            Self::Tablespace(_) => return None,
        };
        (name.len() == 24 && name.iter().all(u8::is_ascii_hexdigit)).then_some(name)
    }

    /// What to put before a member's path to get its path in the data directory and the manifest.
    pub fn path_prefix(self) -> String {
        match self {
            Self::Base => String::new(),
            Self::Tablespace(oid) => format!("{}/{oid}/", names::TABLESPACE_DIRECTORY),
            Self::Wal => format!("{}/", names::WAL_DIRECTORY),
        }
    }
}

/// Writes `base`, the OID or `pg_wal`.
impl fmt::Display for Archive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Base => f.write_str("base"),
            Self::Tablespace(oid) => oid.fmt(f),
            Self::Wal => f.write_str(names::WAL_DIRECTORY),
        }
    }
}

/// A tablespace that has an archive of its own.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use]
pub struct Tablespace {
    oid: u32,
    location: PathBuf,
    estimated_bytes: Option<u64>,
}

impl Tablespace {
    /// A tablespace that lives at `location` on the source.
    pub fn new(oid: u32, location: impl Into<PathBuf>) -> Self {
        Self { oid, location: location.into(), estimated_bytes: None }
    }

    /// Sets the expected size of its archive, before compression.
    pub fn with_estimated_bytes(self, estimated_bytes: Option<u64>) -> Self {
        Self { estimated_bytes, ..self }
    }

    /// The OID, which names its link in `pg_tblspc`.
    pub fn oid(&self) -> u32 {
        self.oid
    }

    /// Where it lives on the source.
    pub fn location(&self) -> &Path {
        &self.location
    }

    /// The expected size of its archive before compression, if the source made an estimate.
    pub fn estimated_bytes(&self) -> Option<u64> {
        self.estimated_bytes
    }

    /// Whether it is a real directory in `pg_tblspc`, and not a link.
    pub fn is_in_place(&self) -> bool {
        self.location == Path::new(&Archive::Tablespace(self.oid).path_prefix())
    }
}
