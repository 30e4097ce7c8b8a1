//! The checks that every backup, restore and verification makes: of files against a manifest, and
//! of the WAL that recovery needs.

mod files;

pub use files::{FileCheck, Mismatch};
