//! Seeded random histories of real servers, backed up and restored by the command.
//!
//! `PGBASE_HISTORY_SEEDS=0..500 cargo test --workspace --test cli every_backup -- --nocapture`

#[cfg(target_os = "linux")]
mod branching;
mod chains;
