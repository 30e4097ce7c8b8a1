//! The ways of writing, and the record of which one a file system got.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::{Error, Result};

/// How full buffers reach the disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Engine {
    /// Direct writes, submitted in batches through io_uring. Linux only.
    Uring,
    /// Direct writes from a few threads, for where io_uring is refused. Linux only.
    Threads,
    /// Writes through the page cache, which on Linux is written out and dropped close behind them.
    Buffered,
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Uring => "uring",
            Self::Threads => "threads",
            Self::Buffered => "buffered",
        })
    }
}

/// Fails, naming the engines, for anything but `uring`, `threads` and `buffered`.
impl FromStr for Engine {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "uring" => Ok(Self::Uring),
            "threads" => Ok(Self::Threads),
            "buffered" => Ok(Self::Buffered),
            _ => Err(Error::setting(format!(
                "unknown I/O engine {name:?}: expected uring, threads or buffered"
            ))),
        }
    }
}

/// The engine used on one file system, and why. Displays as `engine (reason)`.
///
/// Small files go through the page cache whatever the engine.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EngineChoice {
    pub(crate) engine: Engine,
    pub(crate) reason: String,
    pub(crate) path: PathBuf,
}

impl EngineChoice {
    /// The engine in use.
    pub fn engine(&self) -> Engine {
        self.engine
    }

    /// Why it was chosen, in words for a person.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// The name of the first file written on this file system.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl fmt::Display for EngineChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.engine, self.reason)
    }
}
