#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod combine;
mod index;
mod member_limit;
mod stored;
mod verify;

#[cfg(any(fuzzing, clippy))]
#[doc(hidden)]
pub use combine::fuzzing;
pub use combine::{Combine, CombineError, CombineReport, CombinedBytes, CombinedFile, CopyMethod};
pub use index::ManifestError;
pub use pgbase_core::BackupFormat;
pub use stored::StoredBackup;
pub use verify::{Problem, Verify, VerifyError, VerifyReport};
