//! The cases. To add one, write a file like [`plain`] and list it in [`ALL`].

mod backup;
mod blackhole;
mod plain;
mod tar;
mod verify;

use crate::case::Case;

pub const ALL: &[Case] = &[plain::CASE, tar::CASE, blackhole::CASE, verify::PLAIN, verify::TAR];
