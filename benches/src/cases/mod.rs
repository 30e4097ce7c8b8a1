//! The cases. To add one, write a file like [`plain`] and list it in [`ALL`].

mod backup;
mod blackhole;
mod combine;
mod local;
mod plain;
mod receivewal;
mod tar;
mod tls;
mod verify;

use crate::case::Case;

pub const ALL: &[Case] = &[
    plain::CASE,
    tar::CASE,
    blackhole::CASE,
    tls::DISCARDED,
    tls::PLAIN,
    combine::XFS,
    combine::EXT4,
    combine::XFS_TENFOLD,
    combine::restore::CASE,
    combine::in_place::CASE,
    verify::PLAIN,
    verify::TAR,
    receivewal::CASE,
    local::HOT,
    local::COLD,
    local::SWEEP,
    local::INCREMENTAL,
    local::PGBACKREST,
    local::CLONE,
    local::CLONE_UNCHECKED,
];
