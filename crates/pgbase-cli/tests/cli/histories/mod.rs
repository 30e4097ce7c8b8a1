//! Seeded random histories of real servers, backed up and restored by the command.

mod chains;
