//! `Combine` on chains that are built by hand. Those of real servers are in the command's tests.

mod archives;
#[cfg(not(pgbase_portable))]
mod chain_memory;
mod chains;
mod checksums;
mod damage;
mod failures;
mod frames;
mod framing;
mod in_place;
mod interruptions;
mod methods;
mod model;
mod owners;
mod packing;
mod source;
mod support;
mod tablespaces;
mod visibility;
mod wal;
