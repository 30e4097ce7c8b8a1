//! `pgbase repo`: backups, and restores of them.

mod backups;
mod place;
mod restores;
mod stored;
