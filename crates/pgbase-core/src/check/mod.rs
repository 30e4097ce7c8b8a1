//! The checks that every backup, restore and verification makes: of files against a manifest, and
//! of the WAL that recovery needs.

mod files;
mod recorded;
mod segment;
mod wal;

pub use files::{Checklist, FileCheck, Mismatch, is_exempt};
pub(crate) use recorded::{RecordedFiles, Recorder};
pub use segment::SegmentCheck;
pub use wal::{RecoveryCheck, WalProblem};
