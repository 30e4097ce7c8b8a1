//! Combines and verifies stored PostgreSQL physical backups.

mod index;
mod parallel;
mod stored;

pub use index::ManifestError;
pub use stored::{BackupFormat, StoredBackup};
