#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod combine;
mod failure;
mod index;
mod members;
mod plan;
mod reader;
mod seekable;
mod spool;
mod stored;
mod table;
mod verify;

use astreamer::lock;
#[cfg(any(fuzzing, clippy))]
pub use combine::fuzzing;
pub use combine::{
    ChainPlan, ChainSource, Combine, CombineError, CombineReport, CombinedBytes, CombinedFile,
    CopyMethod,
};
pub use index::{ManifestError, ManifestIndex};
pub use pgbase_core::BackupFormat;
pub use reader::BackupReader;
pub use seekable::{Frame, FrameRun, Piece, SeekableBackup};
pub use stored::StoredBackup;
pub use verify::{Problem, Verify, VerifyError, VerifyReport};

/// The time in seconds since 1970, as tar headers and manifests have it.
fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as i64)
}
